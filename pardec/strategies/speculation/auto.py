import copy
import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from pardec.engine.costs import Machine
from pardec.engine.drafting import Drafter
from pardec.engine.options import option
from pardec.engine.strategy import Strategy
from pardec.models.draft import DRAFT_MODEL, TARGET
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.heads import HeadDrafter
from pardec.strategies.lookup import CORPUS_HELP, Lookup
from pardec.strategies.merged import Merged
from pardec.strategies.recycling import WARM_HELP, Recycling
from pardec.strategies.speculation.calibration import Calibrated
from pardec.strategies.speculation.paced import Paced

CPU_WIDTHS, OTHER_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12), (1, 2, 4, 8, 16, 32)
BEAM, ROUNDS = 4, 6
SMALLEST_MODEL = 32 << 20  # bytes, below which the drafters' own work outweighs any pass
SKILL = {TARGET: 0.92, DRAFT_MODEL: 0.7}  # how often a draft is right, until a row knows better
GUESSED = 0.25  # tokens that lookup and recycling add for each doubling of the width, on usual text
WIDEST = 2.2  # plain passes, the cost of the widest one
MARGIN = 1.08  # a gain that is expected must outweigh the drafters' own work


@dataclasses.dataclass(frozen=True)
class Plain(Autoregressive):
    name = "auto"
    reason: str

    def describe_plan(self) -> str:
        return f"plain decoding, since {self.reason}"


@dataclasses.dataclass(frozen=True)
class Auto(Autoregressive):
    """Merges the drafters at hand into one tree, whose width and depth follow this machine's costs and the text."""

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

    def planned(self, machine: Machine) -> Strategy:
        heads = [cls() for name in machine.heads if (cls := _drafter_of(name))]
        has_model = DRAFT_MODEL in machine.heads and self.draft == "auto"
        is_asked = heads or has_model or self != Auto()
        if machine.weight_bytes < SMALLEST_MODEL and not is_asked:
            return Plain("the model is too small for drafts to pay")
        widths = CPU_WIDTHS if machine.skips_padding else OTHER_WIDTHS
        seconds = machine.seconds(widths)
        costs = np.interp(np.arange(1, widths[-1] + 1), widths, seconds) / seconds[0]
        rates = (1 + GUESSED * (1 + 2 * bool(heads)) * np.log2(np.arange(1, len(costs) + 1))) / costs

        plan = Paced(Merged(self.parts), (), skips_padding=machine.skips_padding)
        # A draft need not beat the guesses, since each step asks it only where they are weak.
        guessed, best = rates, max(0.8 * rates.max(), MARGIN)
        for name in self._drafts(machine):
            skill = SKILL[name.partition(":")[0]]
            if _chain_rates(costs, skill, 0).max() > MARGIN * best:  # or it is not even worth measuring
                one, beam = np.array(machine.seconds((1, BEAM), name)) / seconds[0]
                draft_costs = np.linspace(one if machine.skips_padding else beam, beam, BEAM)
                if (drafted := _chain_rates(costs, skill, draft_costs[0])).max() > best:
                    best, rates = drafted.max(), np.maximum(guessed, drafted + guessed - 1 / costs)
                    plan = dataclasses.replace(plan, drafter=name, draft_costs=_rounded(draft_costs), usual_skill=skill)
        if rates.max() < MARGIN:
            return Plain(f"a second position in each of {machine.batch_size} rows costs {costs[1]:.2f} passes")

        if machine.skips_padding:  # each step chooses its own width
            costs = costs[: max(2, (costs <= WIDEST).sum())]
        else:  # each step is plain, or has the one width
            costs = np.append(1, np.full(rates.argmax(), costs[rates.argmax()]))
        parts = [copy.copy(part) for part in self.parts]  # which keep their files' marks
        for part in parts:
            vars(part)["nodes"] = len(costs)
        seeds = Merged(tuple(map(Calibrated, (*parts, *heads))), len(costs), min_score=0.02)
        rounds = min(ROUNDS, len(costs) - 1) * bool(plan.drafter)
        return dataclasses.replace(plan, seeds=seeds, costs=_rounded(costs), rounds=rounds)

    def _drafts(self, machine: Machine) -> Iterator[str]:
        if self.draft == "auto" and DRAFT_MODEL in machine.heads:
            yield f"{DRAFT_MODEL}:8" if machine.skips_padding else DRAFT_MODEL
        if self.draft == "self" or (self.draft == "auto" and machine.skips_padding):
            yield f"{TARGET}:4"


def _chain_rates(costs: np.ndarray, skill: float, draft_cost: float) -> np.ndarray:
    """Tokens in the time of a plain pass, by the width of a drafted chain."""
    guesses = np.arange(len(costs))
    return (skill**guesses).cumsum() / (costs + guesses * draft_cost)


def _rounded(costs: np.ndarray) -> tuple[float, ...]:
    return tuple(costs.round(3).tolist())


def _drafter_of(head: str) -> type[HeadDrafter] | None:
    from pardec.strategies.registry import STRATEGIES  # which lists this class too

    cls = STRATEGIES.get(head)
    return cls if cls and issubclass(cls, HeadDrafter) else None
