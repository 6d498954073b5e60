"""A strategy's options: dataclass fields with help, a range, and a default that suits the device."""

import contextvars
import dataclasses
import math
import types
import typing
from collections.abc import Collection
from typing import Any, Literal

import jax

from pardec.errors import UsageError, check_range, unknown
from pardec.kernels.target import platform

MAX_NODES = 256  # the widest pass that takes a dense mask
SWEPT: contextvars.ContextVar[Collection[str]] = contextvars.ContextVar("swept", default=())  # see runtime/swept.py


def option(
    default: Any,
    help: str,
    *,
    accelerator: Any = None,
    low: float = -math.inf,
    high: float = math.inf,
    quiet: bool = False,
) -> Any:
    """Makes a dataclass field with help and a range.

    Args:
        default: The value on a CPU.
        help: A sentence for `--list`.
        accelerator: The value on a GPU or TPU, if it differs.
        low: The least value of a number.
        high: The greatest value of a number.
        quiet: Whether the option is a keyword only, which the strategy's spelling names only if it was changed.

    Returns:
        The field.

    Example:
        >>> depth: int = pardec.option(3, "Draft tokens in a row.", accelerator=7, low=1)
    """
    metadata = {"help": help, "range": (low, high), "defaults": (default, accelerator), "quiet": quiet}
    keywords: dict[str, Any] = {"metadata": metadata, "kw_only": quiet or dataclasses.MISSING}
    if accelerator is None:
        return dataclasses.field(default=default, **keywords)
    return dataclasses.field(default_factory=lambda: default if platform() == "cpu" else accelerator, **keywords)


def is_traced(value: Any) -> bool:
    """Returns whether an option's value is swept. It was then checked before, and is not 0."""
    return isinstance(value, jax.core.Tracer)


def is_quiet_default(owner: Any, field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("quiet")) and getattr(owner, field.name) == field.default


def option_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}


def _split_optional(kind: Any) -> tuple[Any, bool]:
    parts = typing.get_args(kind) if typing.get_origin(kind) in (types.UnionType, typing.Union) else (kind,)
    return next(part for part in parts if part is not types.NoneType), types.NoneType in parts


def spelled(value: Any) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def parse_option(name: str, text: str, kind: Any) -> Any:
    """Returns the value that `text` on a command line stands for."""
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
        name = f"{strategy.name}'s {field.name}"
        value = getattr(strategy, field.name)
        if (value is None and optional) or is_traced(value):
            continue
        if typing.get_origin(kind) is Literal and value not in typing.get_args(kind):
            raise unknown(f"{strategy.name} {field.name}", str(value), map(str, typing.get_args(kind)))
        if kind is bool and value not in (True, False):
            raise UsageError(f"{name} must be true or false, not {value!r}.")
        if kind in (int, float) and "range" in field.metadata:
            check_range(name, value, *field.metadata["range"], whole=kind is int)
