"""A strategy's options: dataclass fields with help, a range, and a default that suits the device."""

import dataclasses
import math
import types
import typing
from typing import Any, Literal

import jax

from pardec.errors import UsageError, check_range, unknown

MAX_NODES = 256  # the widest pass that takes a dense mask


def option(default: Any, help: str, *, accelerator: Any = None, low: float = -math.inf, high: float = math.inf) -> Any:
    """A dataclass field with help and a range. `accelerator` replaces the default on a GPU or TPU."""
    metadata = {"help": help, "range": (low, high), "defaults": (default, accelerator)}
    if accelerator is None:
        return dataclasses.field(default=default, metadata=metadata)
    return dataclasses.field(
        default_factory=lambda: default if jax.default_backend() == "cpu" else accelerator, metadata=metadata
    )


def nodes_option(accelerator: int, default: int = 8) -> Any:
    return option(default, "Positions in a pass at most.", accelerator=accelerator, low=1, high=MAX_NODES)


def min_score_option() -> Any:
    return option(0.06, "Guesses less likely than this are not fed.", accelerator=0.0, low=0, high=1)


def option_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def _split_optional(kind: Any) -> tuple[Any, bool]:
    parts = typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)
    return next(part for part in parts if part is not types.NoneType), types.NoneType in parts


def spelled(value: Any) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def parse_option(name: str, text: str, kind: Any) -> Any:
    """The value that `text` on a command line stands for."""
    kind, optional = _split_optional(kind)
    if optional and text.lower() == "none":
        return None
    if kind is bool:
        if text.lower() not in ("true", "false", "1", "0"):
            raise UsageError(f"{name} must be true or false, not {text!r}.")
        return text.lower() in ("true", "1")
    if kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            raise UsageError(f"{name} must be a {'whole ' if kind is int else ''}number, not {text!r}.") from None
    if kind is str or typing.get_origin(kind) is Literal:
        return next((choice for choice in typing.get_args(kind) if str(choice) == text), text)
    raise UsageError(f"{name} cannot be set from text. Build this strategy in Python.")


def check_options(strategy: Any) -> None:
    kinds = option_types(type(strategy))
    for field in dataclasses.fields(strategy):
        if not field.init:
            continue
        kind, optional = _split_optional(kinds[field.name])
        name, value = f"{strategy.name}'s {field.name}", getattr(strategy, field.name)
        if value is None and optional:
            continue
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            raise unknown(f"{strategy.name} {field.name}", str(value), map(str, typing.get_args(kind)))
        if kind is bool and value not in (True, False):
            raise UsageError(f"{name} must be true or false, not {value!r}.")
        if kind in (int, float) and "range" in field.metadata:
            check_range(name, value, *field.metadata["range"], whole=kind is int)
