"""Drafts a dynamic tree with one or two models."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.draft import LAG_PER_PASS
from pardec.core.model import Cache
from pardec.core.resources import DraftModel, Resource
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State
from pardec.drafting import step
from pardec.drafting.calibration import Calibration, acceptance_labels
from pardec.drafting.growth import Grower, before_the_end, scratch_slots
from pardec.drafting.pool import NONE, Pool
from pardec.drafting.proposal import Outcome, Proposal
from pardec.drafting.scheduling import DraftLevel, LayerSkipping, Scheduler, StepReport, TreeSearch
from pardec.drafting.step import BatchDrafter, Drafting
from pardec.drafting.tree import Tree, new_places
from pardec.drafting.verifier import Sampling
from pardec.errors import UsageError
from pardec.kernels.target import loops_wait

CATCH_UP_WIDTH = 16  # tokens in a pass, for a draft that has fallen behind
LARGEST_POOL = 4096  # its masks grow with the square of this


class ModelDrafterState(NamedTuple):
    seeds: State
    cache: Any  # a separate draft model's KV cache, or None
    calibrations: tuple[Calibration, ...]
    schedule: Any
    skipping: Any


class _Notes(NamedTuple):
    seeds: Proposal
    pool: Pool
    places: Int[Array, "B N"]  # of the proposed nodes, in the pool
    scratch: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class ModelDrafter(BatchDrafter):
    """Grows a tree with draft models, expanding the likeliest nodes first (OPT-Tree, 2406.17276; DySpec, 2410.11744).

    A seed drafter, if any, fills a pool of candidates. In each round a draft model runs on the top nodes of the
    frontier, rescores the children that they have and adds its own. The best of the pool are proposed.

    With one draft, no seeds and a verifier that asks for samples, the children are sampled, and all are verified.
    A GPU takes all of the search's rounds in every step, so that it need not wait for the host between them.

    Attributes:
        drafts: At most two models, the cheaper first, which then drafts for the other. Only the first may be a
            `DraftModel`.
        search: The shape of the tree.
        scheduler: What decides which nodes are worth expanding and verifying.
        seeds: A cheap drafter that starts the pool, and drafts on from its best leaf in each round.
        skipping: What chooses the layers that the draft leaves out.
        widths: Narrower verifying passes to compile as well; see `Proposal`.

    Example:
        >>> drafts = (pardec.DraftLevel(pardec.DraftModel()),)
        >>> search = pardec.TreeSearch(nodes=8, rounds=4, beam=2, branches=2)
        >>> strategy = pardec.ModelDrafter(drafts, search, scheduler, seeds=pardec.Lookup())
    """

    drafts: tuple[DraftLevel, ...]
    search: TreeSearch
    scheduler: Scheduler
    seeds: Drafting | None = None
    skipping: LayerSkipping | None = None
    widths: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.drafts) > 2 or any(isinstance(level.model, DraftModel) for level in self.drafts[1:]):
            raise UsageError("A ModelDrafter takes at most two drafts, of which only the first may be a DraftModel.")
        if (size := self.search.rounds * self.search.beam * self.search.branches) > LARGEST_POOL:
            raise UsageError(
                f"That would draft {size} candidates in a step. "
                f"Lower depth, beam or branches to stay within {LARGEST_POOL}."
            )

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (*(level.model for level in self.drafts), *self._seeder.required_resources())

    def start(self, rows: Row) -> ModelDrafterState:
        return ModelDrafterState(
            seeds=self._seeder.start(rows),
            cache=rows.resources[self.drafts[0].model].prefill(rows).cache if self._is_separate else None,
            calibrations=tuple(Calibration.identity(len(rows.done)) for _ in self.drafts),
            schedule=jax.vmap(self.scheduler.init)(rows),
            skipping=self.skipping.start(rows) if self.skipping else (),
        )

    def read(self, state: ModelDrafterState, rows: Row, chunk: Chunk) -> ModelDrafterState:
        return state._replace(seeds=self._seeder.read(state.seeds, rows, chunk))

    def reads_prompt(self) -> bool:
        return self._seeder.reads_prompt()

    def propose(self, state: ModelDrafterState, rows: Row, cache: Cache) -> tuple[Proposal, ModelDrafterState]:
        seeds, seed_state = step.propose(self._seeder, state.seeds, rows, cache)
        grower = Grower(
            levels=self.drafts,
            search=self.search,
            lead=self._lead,
            sampling=self._sampling,
            scheduler=self.scheduler,
            schedule=state.schedule,
            calibrations=state.calibrations,
            skipped=self.skipping.skipped(state.skipping, rows) if self.skipping else None,
            continue_draft=functools.partial(self._seeder.continue_draft, seed_state) if self.seeds else None,
            seeds=seeds.tree,
            rows=rows,
        )
        growth = grower.begin()
        own_cache, catch_up_passes = self._caught_up(state.cache, grower, growth.pool, rows)
        growth = grower.grow(growth, [cache if own_cache is None else own_cache, cache])

        pool = growth.pool
        tree, places = jax.vmap(self._select)(state.schedule, pool, rows)
        distributions = growth.distributions
        if distributions is not None:
            distributions = jnp.take_along_axis(distributions, pool.slots[:, 0, :, None].clip(0), 1)
        rounds = (jax.vmap(self._draft_widths)(pool) > 0).sum((1, 2))
        proposal = Proposal(
            tree,
            distributions,
            branches=self.search.branches,
            draft_passes=seeds.draft_passes + catch_up_passes + rounds,
            notes=_Notes(seeds, pool, places, growth.scratch),
            widths=self.widths,
            faults=seeds.faults,
        )
        return proposal, state._replace(seeds=seed_state, cache=own_cache)

    def update(
        self, state: ModelDrafterState, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache
    ) -> ModelDrafterState:
        seeds, pool, places, scratch = proposal.notes
        seed_outcome = outcome.for_part(new_places(places, seeds.tree.tokens.shape[1]))
        on_path, known = jax.vmap(acceptance_labels)(pool.tree, outcome.positions[:, 0], rows)
        calibrations = jax.vmap(self._recalibrated)(state.calibrations, pool, on_path, known)
        rescheduled = functools.partial(self._rescheduled, (~rows.done).sum())
        state = state._replace(
            seeds=step.update(self._seeder, state.seeds, rows, seed_outcome, seeds, cache),
            calibrations=calibrations,
            schedule=jax.vmap(rescheduled)(state.schedule, calibrations, pool, outcome),
        )
        if state.cache is not None:
            kept = jax.vmap(self._slots_of_the_text)(pool, on_path, outcome, state.cache.length)
            state = state._replace(cache=state.cache.with_pending(scratch[0]).commit(kept))
        if self.skipping:
            draft = rows.resources[self.drafts[0].model]
            state = state._replace(skipping=self.skipping.update(state.skipping, rows, outcome, draft, cache))
        return state

    def explain_parent(self, node: int, parent: int, part: int) -> str:
        return self._seeder.explain_parent(node, parent, part)

    @property
    def _seeder(self) -> BatchDrafter:
        return self.seeds.as_batch_drafter() if self.seeds else _RootOnly()

    @property
    def _is_separate(self) -> bool:
        return bool(self.drafts) and isinstance(self.drafts[0].model, DraftModel)

    @property
    def _lead(self) -> int:
        """How many tokens that the draft lacks go before the root in a step's first pass."""
        return LAG_PER_PASS if self._is_separate and loops_wait() else 1

    @property
    def _sampling(self) -> Sampling | None:
        return self.chosen_verifier.sampling if len(self.drafts) == 1 and not self.seeds else None

    def _caught_up(self, cache: Any, grower: Grower, pool: Pool, rows: Row) -> tuple[Any, Array | int]:
        """Brings a separate model's KV cache up to the token before the root, in the rows that may ask it."""
        if cache is None or loops_wait():
            return cache, 0
        is_asked = (grower.frontier(0, pool)[:, 0] != NONE) | (len(self.drafts) > 1)
        draft = rows.resources[self.drafts[0].model]
        caught_up = draft.catch_up(cache, rows.tokens, jnp.where(is_asked, rows.length - 2, 0), CATCH_UP_WIDTH)
        return caught_up, (caught_up.length - cache.length + CATCH_UP_WIDTH - 1) // CATCH_UP_WIDTH

    def _select(self, schedule: Any, pool: Pool, row: Row) -> tuple[Tree, Int[Array, " N"]]:
        if self._sampling:  # to drop a sample for its value would bias the others
            return pool.tree, jnp.arange(len(pool.conditionals))
        tree, places = before_the_end(pool.tree, row).best(self.search.nodes)
        return tree.keeping(self.scheduler.worth_verifying(schedule, tree.scores)), places

    def _draft_widths(self, pool: Pool) -> Int[Array, "K rounds"]:
        rounds = jnp.where(pool.slots == NONE, NONE, (pool.slots - self._lead) // self.search.beam)
        return (rounds[..., None] == jnp.arange(self.search.rounds)).sum(1)

    def _recalibrated(
        self, calibrations: tuple[Calibration, ...], pool: Pool, on_path: Bool[Array, " P"], known: Bool[Array, " P"]
    ) -> tuple[Calibration, ...]:
        return tuple(
            calibration.learn(q, on_path, known & (q > 0), self.search.learning_rate)
            for calibration, q in zip(calibrations, pool.draft_probabilities, strict=True)
        )

    def _rescheduled(
        self, live_rows: Array, schedule: Any, calibrations: tuple[Calibration, ...], pool: Pool, outcome: Outcome
    ) -> Any:
        best: Float[Array, " K"] = (pool.draft_probabilities * (pool.tree.parents == 0) * pool.tree.valid).max(1)
        calibrated = jnp.array([calibration(q) for calibration, q in zip(calibrations, best, strict=True)])
        report = StepReport(
            tokens=outcome.accepted.sum(),
            verified=outcome.tree.valid.sum(),
            draft_widths=self._draft_widths(pool),
            root_acceptance=jnp.where(best > 0, calibrated, jnp.nan),
            live_rows=live_rows,
            outcome=outcome,
        )
        return self.scheduler.update(schedule, report)

    def _slots_of_the_text(self, pool: Pool, on_path: Array, outcome: Outcome, cached: Array) -> Bool[Array, " slots"]:
        """Returns the scratch slots of the first draft that hold the new text, but for its last token."""
        lag = outcome.positions[0] - cached
        is_text = on_path & (pool.tree.depths() < outcome.accepted.sum()) & (lag <= self._lead)
        leading = (jnp.arange(self._lead) < lag) & (pool.slots[0, 0] != NONE)
        return pool.slots_of(0, is_text, scratch_slots(self.search, self._lead)).at[: self._lead].set(leading)


@dataclasses.dataclass(frozen=True)
class _RootOnly(BatchDrafter):
    def propose(self, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
        return Proposal.chain(jnp.zeros((len(rows.done), 0), jnp.int32)), state
