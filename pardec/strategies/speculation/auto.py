import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from pardec.core.options import option
from pardec.core.strategy import Strategy
from pardec.drafting.drafter import Drafter
from pardec.models.draft import DRAFT_MODEL, TARGET
from pardec.runtime.costs import Machine
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.heads import HeadDrafter
from pardec.strategies.lookup import CORPUS_HELP, Lookup
from pardec.strategies.merged import Merged, check_mergeable
from pardec.strategies.recycling import WARM_HELP, Recycling
from pardec.strategies.speculation.calibration import Calibrated
from pardec.strategies.speculation.paced import Paced, PricedDraft

CPU_WIDTHS, OTHER_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12), (1, 2, 4, 8, 16, 32)
BEAM, ROUNDS, TURNS = 4, 6, 3  # TURNS more rounds are allowed for a second draft
SMALLEST_MODEL = 32 << 20  # bytes, below which the drafters' own work outweighs any pass
SKILL = {TARGET: 0.92, DRAFT_MODEL: 0.7}  # how often a draft is right, until a row knows better
CASCADE = 0.4  # of the copy's cost, below which the draft model guesses for it
GUESSED = 0.25  # tokens that lookup and recycling add for each doubling of the width, on usual text
# The dearest pass, in plain ones. Once positions stop being free, a new step serves a draft better than a deeper tree.
WIDEST, WIDEST_WITH_DRAFT = 2.2, 1.42
DRAFT_SHARE = 0.8  # of the guesses' rate, which a draft must reach
SEED_SCORE = 0.02  # below which a guess does not enter the pool
MARGIN = 1.08  # a gain that is expected must outweigh the drafters' own work


@dataclasses.dataclass(frozen=True)
class Plain(Autoregressive):
    name = "auto"
    reason: str

    def describe_plan(self) -> str:
        return f"plain decoding, since {self.reason}"


@dataclasses.dataclass(frozen=True)
class Auto(Strategy):
    """Merges the drafters at hand into one tree, whose width and depth follow this machine's costs and the text."""

    guarantee = "exact"

    draft: Literal["auto", "self", "none"] = option(
        "auto", "Models that may draft: auto is that of --draft and on a CPU a 4-bit copy; self only the copy; or none."
    )
    corpus: str | None = option(None, CORPUS_HELP)
    warm: str | None = option(None, WARM_HELP)
    # With the files' marks, so that a file that has changed is read again.
    parts: tuple[Drafter, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parts", (Lookup(corpus=self.corpus), Recycling(warm=self.warm)))

    def head_names(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.head_names())

    def uses(self, head: str) -> bool:
        return self.draft == "auto" if head == DRAFT_MODEL else _drafter_of(head) is not None

    def step(self, *_: Any) -> Any:
        raise TypeError("auto only plans. What `planned` returns takes the steps.")

    def planned(self, machine: Machine) -> Strategy:
        heads = [cls() for name in machine.heads if (cls := _drafter_of(name))]
        has_model = DRAFT_MODEL in machine.heads and self.draft == "auto"
        is_asked = heads or has_model or self != Auto()
        if machine.weight_bytes < SMALLEST_MODEL and not is_asked:
            return Plain("the model is too small for drafts to pay")
        widths = CPU_WIDTHS if machine.skips_padding else OTHER_WIDTHS
        costs = np.interp(np.arange(1, widths[-1] + 1), widths, machine.costs(widths)).clip(1)
        rates = (1 + GUESSED * (1 + 2 * bool(heads)) * np.log2(np.arange(1, len(costs) + 1))) / costs

        # A draft need not beat the guesses, since each step asks it only where they are weak.
        narrow = _up_to(WIDEST_WITH_DRAFT, costs) if machine.skips_padding else costs
        drafts = self._paying_drafts(machine, narrow, max(DRAFT_SHARE * rates.max(), MARGIN))
        if drafts:
            rates = np.maximum(rates, rates + _draft_rates(costs, drafts[-1]) - 1 / costs)
        if rates.max() < MARGIN:
            return Plain(f"a second position in each of {machine.batch_size} rows costs {costs[1]:.2f} passes")

        if machine.skips_padding:  # each step chooses its own width
            costs = narrow if drafts else _up_to(WIDEST, costs)
        else:  # each step is plain, or has the one width
            costs = np.append(1, np.full(rates.argmax(), costs[rates.argmax()]))
        rounds = min(ROUNDS, len(costs) - 1) + TURNS * (len(drafts) - 1) if drafts else 0
        return Paced(self._seeds(heads, len(costs)), _rounded(costs), drafts, rounds, machine.skips_padding)

    def _seeds(self, heads: Sequence[Drafter], nodes: int) -> Merged:
        for head in heads:
            check_mergeable(head)
        parts = [copy.copy(part) for part in self.parts]  # which keep their files' marks
        for part in parts:
            vars(part)["nodes"] = nodes
        return Merged(tuple(map(Calibrated, (*parts, *heads))), nodes, min_score=SEED_SCORE)

    def _paying_drafts(self, machine: Machine, costs: np.ndarray, rate: float) -> tuple[PricedDraft, ...]:
        """The best of those that reach `rate`; or both, if the draft model is cheap enough to guess for the copy."""
        drafts = []
        for name in self._drafts(machine):
            free = PricedDraft(name, (0,), SKILL[name.partition(":")[0]])
            if _draft_rates(costs, free).max() > MARGIN * rate:  # or it is not even worth measuring
                one, beam = machine.costs((1, BEAM), name)
                drafts.append(
                    free._replace(costs=_rounded(np.linspace(one if machine.skips_padding else beam, beam, BEAM)))
                )
        drafts = [draft for draft in drafts if _draft_rates(costs, draft).max() > rate]
        if len(drafts) < 2 or drafts[0].costs[0] < CASCADE * drafts[1].costs[0]:
            return tuple(drafts)
        return (max(drafts, key=lambda draft: _draft_rates(costs, draft).max()),)

    def _drafts(self, machine: Machine) -> Iterator[str]:
        if self.draft == "auto" and DRAFT_MODEL in machine.heads:
            yield f"{DRAFT_MODEL}:8" if machine.skips_padding else DRAFT_MODEL
        if self.draft == "self" or (self.draft == "auto" and machine.skips_padding):
            yield f"{TARGET}:4"


def _draft_rates(costs: np.ndarray, draft: PricedDraft) -> np.ndarray:
    """Tokens in the time of a plain pass, by the width of a drafted chain."""
    guesses = np.arange(len(costs))
    return (draft.usual_skill**guesses).cumsum() / (costs + guesses * draft.costs[0])


def _up_to(widest: float, costs: np.ndarray) -> np.ndarray:
    return costs[: max(2, (costs <= widest).sum())]


def _rounded(costs: np.ndarray) -> tuple[float, ...]:
    return tuple(costs.round(3).tolist())


def _drafter_of(head: str) -> type[HeadDrafter] | None:
    from pardec.runtime.registry import STRATEGIES  # which lists this class too

    cls = STRATEGIES.get(head)
    return cls if cls and issubclass(cls, HeadDrafter) else None
