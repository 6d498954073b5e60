"""Runs the checks and words their results."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pardec.core.contracts import StrategyError, is_eager
from pardec.core.strategy import Strategy
from pardec.errors import UsageError, unknown
from pardec.evaluation.checker import checks
from pardec.evaluation.checker.subjects import real_subject, tiny_subjects
from pardec.evaluation.untrained import suitable_masking
from pardec.models.tiny import TINY
from pardec.runtime.language_model import LanguageModel, require_model
from pardec.runtime.registry import parse_strategy
from pardec.runtime.resources import required_drafts
from pardec.system.folders import compilation_cache

CHECK_NAMES = tuple(function.__name__ for function in checks.CHECKS)


class CheckResult(NamedTuple):
    name: str
    status: Literal["ok", "FAILED", "skipped"]
    detail: str

    def __str__(self) -> str:
        first, _, rest = self.detail.partition("\n")
        return f"{self.status:8}{self.name:21}{first}\n{textwrap.indent(rest, ' ' * 29)}".rstrip()


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if no check failed. `failed` names those that did, and `results` has each one's name, status and detail."""

    results: tuple[CheckResult, ...]

    @property
    def failed(self) -> list[str]:
        return [result.name for result in self.results if result.status == "FAILED"]

    def __bool__(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        return "\n".join(map(str, self.results))


@compilation_cache()
def check_strategy(
    strategy: Strategy | str,
    model: LanguageModel | None = None,
    *,
    only: Sequence[str] = (),
    kernels: str = "auto",
    attention: str = "auto",
    dtype: str = "float32",
    mesh: str | None = None,
) -> Report:
    """Checks a strategy on `model`, or on tiny built-in models. `only` names some checks.

    The other keywords are `load`'s, for the tiny models.
    """
    backend: dict[str, Any] = {"kernels": kernels, "attention": attention, "dtype": dtype, "mesh": mesh}
    if model is not None and tuple(backend.values()) != ("auto", "auto", "float32", None):
        raise UsageError("A model has its own back end. Give kernels, attention, dtype and mesh to pardec.load.")
    return Report(tuple(run_checks(parse_strategy(strategy), model, only, **backend)))


def run_checks(
    strategy: Strategy, model: LanguageModel | None, only: Sequence[str], **backend: Any
) -> Iterator[CheckResult]:
    only = [only] if isinstance(only, str) else only
    for name in only:
        if name not in CHECK_NAMES:
            raise unknown("check", name, CHECK_NAMES)
    if model is None:
        subjects = tiny_subjects(tuple(required_drafts(strategy)), suitable_masking(strategy, TINY), **backend)
    else:
        require_model(model)
        model.strategy(strategy)
        subjects = (real_subject(model),)
    for name, function in zip(CHECK_NAMES, checks.CHECKS, strict=True):
        if only and name not in only:
            continue
        try:
            if is_eager() and function is checks.no_recompilation:
                raise checks.Skipped("this run is uncompiled")
            yield CheckResult(name, "ok", function(strategy, subjects))
        except checks.Skipped as reason:
            yield CheckResult(name, "skipped", str(reason))
        except checks.Failed as failure:
            yield CheckResult(name, "FAILED", str(failure))
        except StrategyError as error:  # which every later check would meet too
            yield CheckResult(name, "FAILED", str(error))
            return
