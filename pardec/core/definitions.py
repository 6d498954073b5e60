"""Names a method's class, and catches the slips in it that Python lets pass."""

import dataclasses
import difflib
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from pardec.errors import UsageError

HOOKS = ("init", "observe", "absorb", "propose", "verify", "update", "start", "read", "step")
BATCH_HOOKS = {"init": "start", "observe": "read"}  # what takes their place outside a `Drafter`
GUARANTEES = {
    "exact": "the same tokens as autoregressive decoding",
    "distribution": "the same distribution as autoregressive decoding, with other tokens",
    "lossy": "trades quality for speed",
}


def default_name(cls: type, suffix: str = "") -> str:
    """Returns `my_method` for the class `MyMethod`, whose name may end in `suffix`."""
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__.removesuffix(suffix)).lower()


def check_definition(cls: Any) -> None:
    if missing := sorted(cls.__abstractmethods__):
        raise UsageError(f"{cls.__name__} lacks the method {missing[0]}. Define it.")
    _check_fields(cls)
    _check_method_names(cls)
    _check_hooks(cls)
    if getattr(cls, "guarantee", None) not in GUARANTEES:
        raise UsageError(f"{cls.__name__} must set guarantee to one of {', '.join(map(repr, GUARANTEES))}.")


def _check_fields(cls: Any) -> None:
    fields = {field.name for field in dataclasses.fields(cls)}
    annotated = [name for name, kind in inspect.get_annotations(cls).items() if "ClassVar" not in str(kind)]
    if annotated and "__dataclass_fields__" not in vars(cls):
        raise UsageError(f"{cls.__name__}'s fields are not options yet. Decorate it with @dataclass(frozen=True).")
    if taken := fields & {"name", "guarantee"}:
        raise UsageError(f"{cls.__name__}'s {taken.pop()} is not an option. Set it without a type annotation.")
    inherited = (item for base in cls.__mro__[1:] for item in vars(base).items())
    if taken := fields & {name for name, value in inherited if inspect.isroutine(value) or type(value) is property}:
        raise UsageError(f"{cls.__name__}'s option {taken.pop()} would hide a method of that name. Rename it.")


def _check_method_names(cls: Any) -> None:
    """A method that is spelled nearly like a hook, and that no other method calls, would never run."""
    methods = {name: value for name, value in vars(cls).items() if inspect.isfunction(value)}
    called = {name for method in methods.values() for name in _names_in(method.__code__)}
    undefined = set(HOOKS) - methods.keys()
    for name in sorted(methods.keys() - called - set(HOOKS)):
        if not name.startswith("_") and (meant := difflib.get_close_matches(name, undefined, cutoff=0.85)):
            raise UsageError(f"{cls.__name__}.{name} is never called. Did you mean {meant[0]}? Otherwise, rename it.")


def _check_hooks(cls: Any) -> None:
    """A hook that is written for another base class would never run, or would get other arguments."""
    for name in HOOKS:
        if not inspect.isfunction(own := vars(cls).get(name)):
            continue
        base = next(base for base in reversed(cls.__mro__) if name in vars(base))
        if base is cls and name in BATCH_HOOKS and BATCH_HOOKS[name] not in vars(cls) and not _is_called(name, cls):
            raise UsageError(
                f"{cls.__name__}.{name} is never called, since only a Drafter has it. Define {BATCH_HOOKS[name]}."
            )
        passed = list(inspect.signature(getattr(base, name)).parameters)
        try:
            inspect.signature(own).bind(*passed)
        except TypeError:
            if base.__module__.startswith("pardec."):
                raise UsageError(
                    f"{cls.__name__}.{name} must take ({', '.join(passed)}), as {base.__name__}'s does. "
                    "A Drafter sees one row, and a BatchDrafter sees all rows and may run models."
                ) from None


def _is_called(name: str, cls: type) -> bool:
    own_classes = (base for base in cls.__mro__ if base is cls or not base.__module__.startswith("pardec."))
    members = (value for base in own_classes for value in vars(base).values())
    return any(name in _names_in(each.__code__) for each in members if inspect.isfunction(each))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
