"""Runs the checks and words their results."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from pardec.core.contracts import StrategyError, is_eager
from pardec.core.strategy import Strategy
from pardec.errors import UsageError, unknown
from pardec.evaluation.checker import checks
from pardec.evaluation.checker.cases import Failed, Skipped
from pardec.evaluation.checker.subjects import real_subject, tiny_subjects
from pardec.evaluation.untrained import suitable_masking
from pardec.models.tiny import TINY
from pardec.runtime.language_model import LanguageModel, require_model
from pardec.runtime.registry import parse_strategy
from pardec.runtime.resources import required_drafts
from pardec.system.folders import compilation_cache

CHECK_NAMES = tuple(function.__name__ for function in checks.CHECKS)


class CheckResult(NamedTuple):
    """What one check found."""

    name: str
    status: Literal["ok", "FAILED", "skipped"]
    detail: str

    def __str__(self) -> str:
        first, _, rest = self.detail.partition("\n")
        return f"{self.status:8}{self.name:21}{first}\n{textwrap.indent(rest, ' ' * 29)}".rstrip()


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The checker's results. It is true if no check failed, and prints as a line or more for each check.

    Attributes:
        results: Each check's `name`, its `status`, which is ok, FAILED or skipped, and the `detail` that explains it.

    Example:
        >>> report = pardec.check_strategy("lookup", only=["kept_logits"])
        >>> assert report.passed == ["kept_logits"], report
    """

    results: tuple[CheckResult, ...]

    @property
    def passed(self) -> list[str]:
        """The names of the checks that passed."""
        return self._with_status("ok")

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return self._with_status("FAILED")

    @property
    def skipped(self) -> list[str]:
        """The names of the checks that did not apply, or could not run."""
        return self._with_status("skipped")

    def summary(self) -> str:
        """Returns the number of checks with each status."""
        return f"{len(self.passed)} ok, {len(self.failed)} failed, {len(self.skipped)} skipped"

    def __bool__(self) -> bool:
        return not self.failed

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.results), self.summary()])

    def _with_status(self, status: str) -> list[str]:
        return [result.name for result in self.results if result.status == status]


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
    """Checks that a strategy keeps its guarantee and gains something, on `model` or on tiny built-in models.

    Args:
        strategy: A strategy or its spelling.
        model: What `load` or `wrap` returns, with the drafts that the strategy needs. The tiny models have stand-ins.
        only: The names of the checks to run; by default all.
        kernels: The kernels of the tiny models, as in `load`. A `model` has its own, as it has the next three.
        attention: The attention kernel of the tiny models.
        dtype: The type in which the tiny models compute.
        mesh: The devices over which the tiny models are split.

    Returns:
        The report. A check that fails is named there, and raises nothing.

    Example:
        >>> assert pardec.check_strategy("lookup:verifier=top_k:3")
    """
    backend: dict[str, Any] = {"kernels": kernels, "attention": attention, "dtype": dtype, "mesh": mesh}
    if model is not None and tuple(backend.values()) != ("auto", "auto", "float32", None):
        raise UsageError("A model has its own back end. Give kernels, attention, dtype and mesh to pardec.load.")
    return Report(tuple(run_checks(parse_strategy(strategy), model, only, **backend)))


def run_checks(
    strategy: Strategy, model: LanguageModel | None, only: Sequence[str], **backend: Any
) -> Iterator[CheckResult]:
    """Yields each check's result as soon as it is known."""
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
    broken_in = None
    for name, function in zip(CHECK_NAMES, checks.CHECKS, strict=True):
        if only and name not in only:
            continue
        try:
            if broken_in:
                raise Skipped(f"it would meet the error of {broken_in}")
            if is_eager() and function is checks.no_recompilation:
                raise Skipped("this run is uncompiled")
            yield CheckResult(name, "ok", function(strategy, subjects))
        except Skipped as reason:
            yield CheckResult(name, "skipped", str(reason))
        except Failed as failure:
            yield CheckResult(name, "FAILED", str(failure))
        except StrategyError as error:
            broken_in = name
            yield CheckResult(name, "FAILED", str(error))
