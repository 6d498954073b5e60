"""What `auto` decides before it is compiled."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from pardec.api import (
    BatchDrafter,
    Calibrated,
    Chunk,
    Drafting,
    DraftLevel,
    DraftModel,
    Machine,
    Merged,
    ModelDrafter,
    Resource,
    Row,
    SelfDraft,
    State,
    Strategy,
    TreeSearch,
    Verifier,
    option,
)
from pardec.strategies.auto.scheduler import CostAware, Costs
from pardec.strategies.auto.tuning import Tuning
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.lookup import CORPUS_HELP, Lookup
from pardec.strategies.options import VERIFIER_HELP
from pardec.strategies.recycling import WARM_HELP, Recycling
from pardec.strategies.speculative import Thresholds

# The widths whose cost the planner asks for: where padding is free, and elsewhere.
FINE_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12)
COARSE_WIDTHS = (1, 2, 4, 8, 16, 32)


@dataclasses.dataclass(frozen=True)
class Plan(Drafting):
    """The drafter that `auto` chose."""

    name = "auto"

    drafter: Drafting
    description: str
    verifier: str | Verifier
    has_heads: bool = False
    prompt_vocabulary: int = 0  # if not 0, the drafters learn from only this many first logits of the prompt's

    def required_resources(self) -> tuple[Resource[Any], ...]:
        resources = super().required_resources()
        return (*resources, self._predictor) if self.prompt_vocabulary else resources

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        if self.prompt_vocabulary:
            model = rows.resources[self._predictor].model
            chunk = chunk._replace(logits=model.logits(chunk.hidden, chunk.valid, self.prompt_vocabulary))
        return super().read(state, rows, chunk)

    def reads_prompt(self) -> bool:
        """Recycling can do without a known opening, and a head cannot."""
        return self.has_heads

    @property
    def _predictor(self) -> SelfDraft:
        copy = SelfDraft(bits=4)
        return copy if copy in self.drafter.required_resources() else SelfDraft()

    def as_batch_drafter(self) -> BatchDrafter:
        return self.drafter.as_batch_drafter()

    def describe_plan(self) -> str:
        return self.description


class Candidate(NamedTuple):
    """A draft with its usual acceptance rate, and its costs by width."""

    level: DraftLevel
    acceptance: float
    costs: tuple[float, ...] = (0,)

    def throughputs(self, target_costs: np.ndarray) -> np.ndarray:
        """Returns the tokens in the time of a plain pass, by the width of a drafted chain."""
        lengths = np.arange(len(target_costs))
        return (self.acceptance**lengths).cumsum() / (target_costs + lengths * self.costs[0])

    def __str__(self) -> str:
        model = self.level.model
        name = "the model itself" if isinstance(model, SelfDraft) else "the draft model"
        bits = f" at {model.bits} bits" if model.bits else ""
        return f"{name}{bits} at {self.costs[0]:.2f} of a pass"


class Trial(NamedTuple):
    """A plan with the tokens that a step promises, and its measured cost."""

    tokens: float
    cost: float
    plan: Plan


@dataclasses.dataclass(frozen=True)
class Auto(Tuning, Drafting):
    """Merges the drafters at hand into one tree, whose width and depth follow this machine's costs and the text.

    It measures the cost of a pass by its width, and keeps the drafts that promise a gain. A row with throughput r then
    verifies the n best nodes that maximise (s_1 + ... + s_n) - r cost(n), where s is a node's calibrated acceptance
    probability. Where no draft would pay, it decodes plainly.

    Example:
        >>> result = model.generate("What is 12 + 7?", pardec.Auto(draft="none"))
        >>> plan = result.plan
    """

    draft: Literal["auto", "self", "none"] = option(
        "auto", "Models that may draft: auto is that of --draft and on a CPU a 4-bit copy; self only the copy; or none."
    )
    corpus: str | None = option(None, CORPUS_HELP)
    warm: str | None = option(None, WARM_HELP)
    verifier: str | Verifier = option("exact", VERIFIER_HELP, quiet=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.required_resources()  # a file that is missing shows before any weights load

    def as_batch_drafter(self) -> BatchDrafter:
        """Without a plan, it merges the drafters that pay on most machines."""
        return Merged((Lookup(corpus=self.corpus), Recycling(warm=self.warm))).as_batch_drafter()

    def uses(self, draft_kind: str) -> bool:
        return self.draft == "auto" or draft_kind != DraftModel().draft_kind

    def planned(self, machine: Machine) -> Strategy:
        has_drafts = machine.head_drafters or (machine.has_draft_model and self.draft == "auto")
        is_asked = has_drafts or (self.draft, self.corpus, self.warm) != ("auto", None, None)
        if machine.weight_bytes < self.min_megabytes * 2**20 and not is_asked:
            return self._plain("the model is too small for drafts to pay")

        whole = machine
        if machine.skips_padding:  # each step is sized for the rows that are live, and the plan for few of them
            machine = machine.with_rows(math.ceil(self.live_share * machine.batch_size))
        widths = FINE_WIDTHS if machine.skips_padding else COARSE_WIDTHS
        all_widths = np.arange(1, widths[-1] + 1)
        costs = np.interp(all_widths, widths, machine.costs(widths)).clip(1)
        gain = self.seed_gain * (self.head_gain if machine.head_drafters else 1)
        seed_tokens = 1 + gain * np.log2(all_widths)

        # A draft need not beat the cheap drafters, since each step asks it only where they are weak.
        narrow = _up_to(self.max_cost_with_draft, costs) if machine.skips_padding else costs
        least = max(self.draft_share * (seed_tokens / costs).max(), self.min_speed_up)
        drafts = self._paying_drafts(machine, narrow, least)
        if _throughputs(seed_tokens, costs, drafts).max() < self.min_speed_up:
            return self._plain(f"a second position in each of {machine.batch_size} rows costs {costs[1]:.2f} passes")

        if machine.skips_padding:  # each step chooses its own width
            return self._plan(whole, narrow if drafts else _up_to(self.max_cost, costs), drafts)
        trials = [self._trial(machine, seed_tokens, costs, [])]
        if drafts:
            trials.append(self._trial(machine, seed_tokens, costs, drafts))
        tokens, cost, plan = max(trials, key=lambda trial: trial.tokens / trial.cost)
        if tokens / cost < self.min_speed_up:
            return self._plain(f"a whole step with drafts costs {cost:.2f} passes, and promises {tokens:.2f} tokens")
        return plan

    def _trial(self, machine: Machine, seed_tokens: np.ndarray, costs: np.ndarray, drafts: list[Candidate]) -> Trial:
        """Times a step of the best width in which all drafting runs. Where choosing is free, the plan may do less."""
        best = max(int(_throughputs(seed_tokens, costs, drafts).argmax()), 1)
        rounds = int(np.clip(drafts[-1].throughputs(costs).argmax(), 1, min(self.rounds, best))) if drafts else 0
        tokens = seed_tokens[best] + sum(drafts[-1].acceptance ** (1 + depth) for depth in range(rounds))
        one_width = np.append(1, np.full(best, costs[best]))
        fixed = self._plan(machine, one_width, drafts, fixed_rounds=rounds)
        plan = fixed if machine.loops_wait else self._plan(machine, one_width, drafts)
        return Trial(tokens, machine.step_cost(fixed), plan)

    def _plain(self, reason: str) -> Plan:
        return Plan(Autoregressive(), f"plain decoding, since {reason}", self.verifier)

    def _plan(
        self, machine: Machine, target_costs: np.ndarray, drafts: list[Candidate], fixed_rounds: int | None = None
    ) -> Plan:
        """With `fixed_rounds`, every step takes that many draft passes and the full width, so neither is weighed."""
        costs = _rounded(target_costs)
        nodes = len(costs)
        is_fixed = fixed_rounds is not None
        rounds = min(self.rounds, nodes - 1) if fixed_rounds is None else fixed_rounds

        def by_live_rows(planned: tuple[float, ...], draft: Any = None) -> Costs:
            if not machine.skips_padding or machine.batch_size == 1:
                return (planned,)
            machines = map(machine.with_rows, range(1, machine.batch_size + 1))
            return tuple(_rounded(np.array(each.costs(range(1, len(planned) + 1), draft))) for each in machines)

        parts = Lookup(nodes, corpus=self.corpus), Recycling(nodes, warm=self.warm), *machine.head_drafters
        seeds = Merged(tuple(Calibrated(part, self.learning_rate) for part in parts), nodes, self.seed_score)
        search = TreeSearch(
            nodes=nodes,
            rounds=rounds + self.cascade_rounds * (len(drafts) - 1) if drafts else 0,
            beam=self.beam if drafts else 1,
            branches=self.branches + 1 if nodes > self.wide_tree else self.branches,
            top_logits=self.top_logits,
            agreement=self.agreement,
            subtree=self.subtree,
            learning_rate=self.learning_rate,
        )
        constants: Any = {field.name: getattr(self, field.name) for field in dataclasses.fields(Tuning)}
        cost_aware = CostAware(
            costs=by_live_rows(costs),
            draft_costs=tuple(by_live_rows(draft.costs, draft.level.model) for draft in drafts),
            usual_acceptance=tuple(draft.acceptance for draft in drafts),
            tuning=Tuning(**constants),
        )
        levels = tuple(draft.level for draft in drafts)
        widths = () if machine.skips_padding or is_fixed else (1,)
        scheduler = Thresholds(0, nodes) if is_fixed else cost_aware
        drafter = ModelDrafter(levels, search, scheduler, seeds, widths=widths)
        drafters = ", and ".join(map(str, (seeds.name, *drafts)))
        spelled_costs = " ".join(f"{cost:.2f}" for cost in costs[:16])
        description = f"{drafters}; up to {nodes} positions, which cost {spelled_costs}"
        vocabulary = self.prompt_vocabulary if machine.skips_padding else 0
        return Plan(drafter, description, self.verifier, bool(machine.head_drafters), vocabulary)

    def _paying_drafts(self, machine: Machine, costs: np.ndarray, throughput: float) -> list[Candidate]:
        """Returns the best draft that reaches `throughput`, or both if one is cheap enough to draft for the other."""
        drafts = []
        for free in self._candidates(machine):
            if free.throughputs(costs).max() > self.min_speed_up * throughput:  # or it is not even worth measuring
                narrowest, widest = machine.costs((1, self.beam), free.level.model)
                own_costs = np.linspace(narrowest if machine.skips_padding else widest, widest, self.beam)
                drafts.append(free._replace(costs=_rounded(own_costs)))
        drafts = [draft for draft in drafts if draft.throughputs(costs).max() > throughput]
        if len(drafts) < 2 or drafts[0].costs[0] < self.cascade_cost * drafts[1].costs[0]:
            return drafts
        return [max(drafts, key=lambda draft: draft.throughputs(costs).max())]

    def _candidates(self, machine: Machine) -> Iterator[Candidate]:
        if self.draft == "auto" and machine.has_draft_model:
            model = DraftModel(bits=8 if machine.skips_padding else None)
            yield Candidate(DraftLevel(model, self.model_noise), self.model_acceptance)
        if self.draft == "self" or (self.draft == "auto" and machine.skips_padding):
            yield Candidate(DraftLevel(SelfDraft(bits=4), self.copy_noise), self.copy_acceptance)


def _throughputs(seed_tokens: np.ndarray, costs: np.ndarray, drafts: list[Candidate]) -> np.ndarray:
    """Returns the tokens in the time of a plain pass by width, if only the models' passes took time."""
    gain = (drafts[-1].throughputs(costs) - 1 / costs).clip(0) if drafts else 0
    return seed_tokens / costs + gain


def _up_to(max_cost: float, costs: np.ndarray) -> np.ndarray:
    return costs[: max(2, (costs <= max_cost).sum())]


def _rounded(costs: np.ndarray) -> tuple[float, ...]:
    return tuple(costs.round(3).tolist())
