"""Compares a strategy's output with what it should be, and shrinks a difference to its smallest case."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pardec.evaluation.checker.subjects import Subject
from pardec.evaluation.margins import Parting, parting

NEAR_TIE = 1e-3


@dataclasses.dataclass(frozen=True)
class Case:
    """One row, with all that is needed to run it again."""

    subject: Subject
    prompt: list[int]
    options: Mapping[str, Any]  # of `Subject.decode`

    def but(self, **options: Any) -> "Case":
        return dataclasses.replace(self, options={**self.options, **options})


@dataclasses.dataclass(frozen=True)
class Difference:
    case: Case
    expected: list[int]
    actual: list[int]

    @functools.cached_property
    def parting(self) -> Parting:
        return parting(self.case.subject.model, self.case.prompt, self.expected, self.actual)

    def __str__(self) -> str:
        case, (position, *tokens, margin) = self.case, self.parting
        options = ", ".join(f"{name}={value}" for name, value in {"seed": 0, **case.options}.items())
        expected, actual = ("the end of the output" if token is None else f"token {token}" for token in tokens)
        lines = [
            f"on {case.subject.name}, with {options}",
            f"prompt {case.prompt}",
            f"first difference at output position {position}: expected {expected}, got {actual}",
        ]
        if margin is not None:
            cause = ", a near tie that rounding may explain" if abs(margin) < NEAR_TIE else ""
            cause = (
                ", before penalty and noise" if case.options.keys() & {"temperature", "repetition_penalty"} else cause
            )
            lines.append(f"logit margin {margin:+.4g}{cause}")
        return "\n".join(lines)


Compare = Callable[[Case], Difference | None]


def smallest(difference: Difference, compare: Compare) -> Difference:
    """The shortest piece of the prompt, and then the lowest limit, at which the outputs still differ."""

    def first(cases: Iterator[Case]) -> Difference:
        return next(filter(None, map(compare, cases)), difference)

    case = difference.case
    sizes = [size for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if size < len(case.prompt)]
    pieces = (piece for size in sizes for piece in (case.prompt[-size:], case.prompt[:size]))
    difference = first(dataclasses.replace(case, prompt=piece) for piece in pieces)

    case = difference.case
    limits = range(difference.parting.position + 1, case.options.get("max_new_tokens", case.subject.new_tokens) + 1)
    return first(case.but(max_new_tokens=limit) for limit in limits)
