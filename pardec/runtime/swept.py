"""Passes the swept fractions of a strategy to its programs as arguments, so that one program serves every point."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from pardec.core.options import SWEPT
from pardec.core.specs import TracedSpec


@contextlib.contextmanager
def sweeping(names: Collection[str]) -> Iterator[None]:
    """Within this, the options of these names are traced where their strategy allows it."""
    token = SWEPT.set(names)
    try:
        yield
    finally:
        SWEPT.reset(token)


def split(strategy: Any) -> tuple[Hashable, list[float]]:
    """Returns what all points of the sweep have in common, and this point's fractions."""
    if not SWEPT.get():
        return strategy, []
    fractions: list[float] = []

    def form_of(part: Any, fields: dict[str, Any]) -> Hashable:
        return type(part), *((name, x.parts if isinstance(x, TracedSpec) else x) for name, x in fields.items())

    return _mapped(strategy, fractions.append, form_of), fractions


def joined(strategy: Any, fractions: list[Any]) -> Any:
    """Returns the strategy with these values in place of its fractions."""
    waiting = iter(fractions)

    def rebuilt(part: Any, fields: dict[str, Any]) -> Any:
        return dataclasses.replace(part, **fields) if split(part)[1] else part

    return _mapped(strategy, lambda _: next(waiting), rebuilt)


def _mapped(value: Any, change: Callable[[float], Any], build: Callable[..., Any], is_swept: bool = False) -> Any:
    """Changes each swept fraction in a strategy and its parts. A zero stays, since it turns a feature off."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return build(value, {name: _mapped(x, change, build, name in SWEPT.get()) for name, x in fields.items()})
    if type(value) is tuple:
        return tuple(_mapped(part, change, build) for part in value)
    if is_swept and isinstance(value, str):
        return _spec(value, change)
    return change(value) if is_swept and isinstance(value, float) and value else value


def _spec(text: str, change: Callable[[float], Any]) -> str:
    """In NAME:A:B, a number with a point is a fraction."""
    parts = text.split(":")
    changed = tuple(change(float(part)) if re.fullmatch(r"\d*\.\d+", part) else part for part in parts)
    return text if all(isinstance(part, str) for part in changed) else TracedSpec(changed)
