"""The cases that checks decode, how a check ends, and how a difference shrinks to its smallest case."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pardec.core.strategy import Strategy
from pardec.evaluation.checker.subjects import Subject, Subjects
from pardec.evaluation.margins import Parting, parting
from pardec.runtime.results import Generation
from pardec.strategies.autoregressive import Autoregressive

BASELINE = Autoregressive()
NEAR_TIE = 1e-3
CHANGING_LOGITS = {"temperature", "repetition_penalty", "checksum_penalty"}


class Failed(Exception):
    """The strategy broke a rule, and the message shows where."""


class Skipped(Exception):
    """The check does not apply, and the message says why."""


@dataclasses.dataclass(frozen=True)
class Case:
    """One row to decode, with all that is needed to run it again."""

    subject: Subject
    prompt: list[int]
    options: Mapping[str, Any]  # of `Subject.decode`

    def but(self, **options: Any) -> "Case":
        """Returns the same case with other options."""
        return dataclasses.replace(self, options={**self.options, **options})

    def decode(self, strategy: Strategy) -> Generation:
        return self.subject.decode(strategy, [self.prompt], **self.options)[0]

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in {"seed": 0, **self.options}.items())
        return f"on {self.subject.name}, with {options}\nprompt {self.prompt}"


def cases_of(subjects: Subjects, seeds: Sequence[int | None]) -> Iterator[Case]:
    """Yields every prompt with every seed. A seed of None is greedy."""
    for subject in subjects:
        for seed in seeds:
            for index, prompt in enumerate(subject.prompts):
                yield Case(subject, prompt, {} if seed is None else {**subject.sampling(seed), "index": index})


@dataclasses.dataclass(frozen=True)
class Difference:
    """Two outputs for one case that should be equal."""

    case: Case
    expected: list[int]
    actual: list[int]

    @functools.cached_property
    def parting(self) -> Parting:
        return parting(self.case.subject.model, self.case.subject.request(self.case.prompt), self.expected, self.actual)

    def __str__(self) -> str:
        position, expected, actual, margin = self.parting
        lines = [
            str(self.case),
            f"first difference at output position {position}: expected {_named(expected)}, got {_named(actual)}",
        ]
        if margin is not None:
            lines.append(f"logit margin {margin:+.4g}")
            if self.case.options.keys() & CHANGING_LOGITS:
                lines[-1] += ", before processors and noise"
            elif abs(margin) < NEAR_TIE:
                lines[-1] += ", a near tie that rounding may explain"
        return "\n".join(lines)


def _named(token: int | None) -> str:
    return "the end of the output" if token is None else f"token {token}"


Compare = Callable[[Case], Difference | None]


def smallest(difference: Difference, compare: Compare) -> Difference:
    """Finds the shortest piece of the prompt, and then the lowest limit, at which the outputs still differ."""

    def first(cases: Iterator[Case]) -> Difference:
        return next(filter(None, map(compare, cases)), difference)

    case = difference.case
    sizes = [size for size in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if size < len(case.prompt)]
    pieces = (piece for size in sizes for piece in (case.prompt[-size:], case.prompt[:size]))
    difference = first(dataclasses.replace(case, prompt=piece) for piece in pieces)

    case = difference.case
    limits = range(difference.parting.position + 1, case.options.get("max_new_tokens", case.subject.new_tokens) + 1)
    return first(case.but(max_new_tokens=limit) for limit in limits)
