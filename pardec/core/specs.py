"""Specs of the form NAME:A:B, which name a policy or a verifier and give its numbers."""

import inspect
from collections.abc import Callable
from typing import Any, Self

from pardec.core.options import is_traced, parse_option
from pardec.errors import UsageError, check_range


class TracedSpec(str):
    """NAME:A:B with traced numbers. Its text hides them, so that no program can be compiled with stale ones."""

    parts: tuple[Any, ...]

    def __new__(cls, parts: tuple[Any, ...]) -> Self:
        spec = super().__new__(cls, ":".join(part if isinstance(part, str) else "?" for part in parts))
        spec.parts = parts
        return spec


def check_numbers(kind: str, function: Callable[..., Any], inputs: str) -> None:
    """Refuses a function that does not take the named `inputs` and then only numbers with defaults."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) - len(_numbers_of(function)) != len(inputs.split(",")):
        raise UsageError(
            f"Write the {kind} as `def {function.__name__}({inputs}, level=0.5)`, with a number as each default."
        )


def parse_numbers(kind: str, spec: str, function: Callable[..., Any], positive: bool = False) -> tuple[float, ...]:
    """Returns the numbers of a spec of the form NAME:A:B, as arguments for `function`."""
    name, *texts = spec.parts if isinstance(spec, TracedSpec) else spec.split(":")
    parameters = _numbers_of(function)
    if len(texts) > len(parameters):
        raise UsageError(f"The {kind} {spec} has too many numbers. Write it like {spell_numbers(function)}.")
    numbers: list[Any] = []
    for text, parameter in zip(texts, parameters, strict=False):
        what = f"The {parameter.name} of the {kind} {name}"
        numbers.append(text if is_traced(text) else parse_option(what, text, type(parameter.default)))
        if positive and not is_traced(text):
            check_range(what, numbers[-1], 0, above=True, whole=isinstance(numbers[-1], int))
    return tuple(numbers)


def spell_numbers(function: Callable[..., Any]) -> str:
    """Spells a function's name and its default numbers as NAME:A:B."""
    return ":".join([function.__name__, *(str(parameter.default) for parameter in _numbers_of(function))])


def _numbers_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if type(parameter.default) in (int, float)]
