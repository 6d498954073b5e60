"""The rounds in which draft models grow a pool of candidates, within one step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.draft import Draft
from pardec.core.model import Cache
from pardec.core.row import Row
from pardec.drafting import expansion
from pardec.drafting.calibration import Calibration
from pardec.drafting.pool import NONE, Pool
from pardec.drafting.scheduling import DraftLevel, Scheduler, TreeSearch
from pardec.drafting.tree import Tree, merge_trees
from pardec.drafting.verifier import Sampling
from pardec.kernels.target import loops_wait

Frontier = Int[Array, "B beam"]  # the nodes to expand, parents first, and then NONE


class Growth(NamedTuple):
    """The state of the rounds. The first scratch slots are for text that a separate model lacks."""

    pool: Pool
    rounds: Int[Array, ""]
    scratch: tuple[Any, ...]  # one for each draft
    distributions: Float[Array, "B slots V"] | None  # by slot, if children are sampled


@dataclasses.dataclass(frozen=True)
class Grower:
    """Runs a step's rounds, and holds all that stays the same during them."""

    levels: tuple[DraftLevel, ...]
    search: TreeSearch
    lead: int  # the number of scratch slots for text that a separate model lacks
    sampling: Sampling | None
    scheduler: Scheduler
    schedule: Any  # the scheduler's state
    calibrations: tuple[Calibration, ...]
    skipped: Bool[Array, "B layers 2"] | None
    continue_draft: Callable[[Row], list[Tree]] | None  # the seed drafter's
    seeds: Tree
    rows: Row

    def begin(self) -> Growth:
        size = self._first_child(self.search.rounds)
        seeds = self.seeds._replace(tokens=self.seeds.tokens.at[:, 0].set(self.rows.root))
        pool = jax.vmap(lambda tree: Pool.of(tree, size, len(self.levels)))(seeds)
        shape = (len(self.rows.done), scratch_slots(self.search, self.lead))
        scratch = tuple(self._draft(level).empty_scratch(*shape) for level in range(len(self.levels)))
        distributions = jnp.zeros((*shape, self.rows.vocab_size)) if self.sampling else None
        return Growth(pool, jnp.int32(0), scratch, distributions)

    def grow(self, growth: Growth, caches: list[Cache]) -> Growth:
        """Runs all rounds. With two drafts, the cheaper one's rounds come before each of the better one's."""
        most = self.search.rounds
        if loops_wait():  # every round runs, and the better draft has the last
            counts = [most - 1, 1] if len(self.levels) == 2 else [most] * len(self.levels)
            for level, count in enumerate(counts):
                growth = self._fixed_rounds(level, growth, caches[level], count)
            return growth
        if len(self.levels) < 2:
            return self._rounds(0, growth, caches[0], until=most) if self.levels else growth

        def turn(carry: tuple[Growth, Array]) -> tuple[Growth, Array]:
            drafted = self._rounds(0, carry[0], caches[0], until=most - 1)
            rescored = self._rounds(1, drafted, caches[1], until=jnp.minimum(drafted.rounds + 1, most))
            return rescored, rescored.rounds > drafted.rounds

        return jax.lax.while_loop(lambda carry: carry[1], turn, (growth, jnp.bool(True)))[0]

    def frontier(self, level: int, pools: Pool) -> Frontier:
        """Returns the nodes that a draft should expand next."""

        def choose(schedule: Any, pool: Pool, row: Row) -> Int[Array, " beam"]:
            positions = row.length - 1 + pool.tree.depths()
            is_open = before_the_end(pool.tree, row).valid & (pool.slots[level] == NONE) & ~row.done
            is_open &= (positions + 2 < row.limit) & (positions < self._draft(level).context)
            # No child outranks its parent, and a tie goes to the parent, so no node comes before its ancestors.
            scores, nodes = jax.lax.top_k(jnp.where(is_open, pool.tree.scores, 0), self.search.beam)
            is_worthy = self.scheduler.worth_expanding(schedule, level, scores, pool.tree.scores)
            is_worthy |= loops_wait() & (nodes == 0)  # the pass runs anyway, and keeps the draft's cache current
            return jnp.where((scores > 0) & is_worthy, nodes, NONE)

        return jax.vmap(choose)(self.schedule, pools, self.rows)

    def _rounds(self, level: int, growth: Growth, cache: Cache, until: Array | int) -> Growth:
        def goes_on(carry: tuple[Growth, Frontier]) -> Array:
            growth, frontier = carry
            return (growth.rounds < until) & (frontier != NONE).any()

        def take_round(carry: tuple[Growth, Frontier]) -> tuple[Growth, Frontier]:
            growth = self._round(level, *carry, cache)
            return growth, self.frontier(level, growth.pool)

        return jax.lax.while_loop(goes_on, take_round, (growth, self.frontier(level, growth.pool)))[0]

    def _fixed_rounds(self, level: int, growth: Growth, cache: Cache, count: int) -> Growth:
        def take_round(_: Array, growth: Growth) -> Growth:
            return self._round(level, growth, self.frontier(level, growth.pool), cache)

        return jax.lax.fori_loop(0, count, take_round, growth)

    def _round(self, level: int, growth: Growth, frontier: Frontier, cache: Cache) -> Growth:
        """Runs one draft pass on the frontier, and adds its children to the pool."""
        draft = self._draft(level)
        first_slot = self.lead + growth.rounds * self.search.beam
        start = self._first_child(growth.rounds)
        lay_out = functools.partial(self._lay_out, level, first_slot)
        pool, inputs = jax.vmap(lay_out)(growth.pool, frontier, self.rows, cache.length)
        hidden, scratch = draft.extend(*inputs, cache, growth.scratch[level], self.skipped)
        hidden = hidden[:, self.lead :]

        # Where a better draft has given children, this one needs only the keys and values.
        is_settled = (pool.slots[:, level + 1 :] != NONE).any(1)
        frontier = jnp.where(jnp.take_along_axis(is_settled, frontier, 1), NONE, frontier)
        logits = draft.logits(hidden, frontier != NONE, self.levels[level].vocabulary)

        distributions = growth.distributions
        if self.sampling and distributions is not None:
            add_sampled = functools.partial(expansion.add_sampled_children, self.sampling, self.search.branches, start)
            pool, drawn_from = jax.vmap(add_sampled)(pool, frontier, logits, self.rows)
            distributions = jax.lax.dynamic_update_slice_in_dim(distributions, drawn_from, first_slot, 1)
        else:
            top_logits = functools.partial(expansion.top_logits, self.search)
            top, tokens = jax.vmap(top_logits)(pool, frontier, logits, self.rows)
            top = (top + draft.rounding_errors(logits, hidden, tokens)).clip(-1e9) / self.levels[level].logit_noise
            add_best = functools.partial(expansion.add_best_children, self.search, level, start)
            pool = jax.vmap(add_best)(self.calibrations[level], pool, frontier, top, tokens)

        pool = self._with_subtrees(start + self.search.beam * self.search.branches, pool, (frontier != NONE).any(1))
        all_scratch = (*growth.scratch[:level], scratch, *growth.scratch[level + 1 :])
        return Growth(pool, growth.rounds + 1, all_scratch, distributions)

    def _lay_out(
        self, level: int, first_slot: Array, pool: Pool, frontier: Array, row: Row, cached: Array
    ) -> tuple[Pool, tuple[Array, Array, Array, Array]]:
        """Gives the frontier its slots, and returns `Draft.extend`'s inputs, led by the text that it lacks."""
        leading = jnp.arange(self.lead)
        lacks = cached + leading < row.length - 1
        slots = jnp.where(frontier == NONE, NONE, first_slot + jnp.arange(len(frontier)))
        by_node = jnp.where(jnp.arange(len(pool.conditionals))[:, None] == frontier, slots, NONE).max(1)
        pool = pool._replace(slots=pool.slots.at[level].max(by_node))
        size = scratch_slots(self.search, self.lead)
        sees = pool.slots_of(level, pool.tree.ancestors()[frontier], size).at[:, : self.lead].set(lacks)
        return pool, (
            jnp.append(row.at(cached + leading), pool.tree.tokens[frontier]),
            jnp.append(cached + leading, row.length - 1 + pool.tree.depths()[frontier]),
            jnp.append(jnp.where(lacks & (frontier[0] == 0), leading, NONE), slots),
            jnp.vstack([jnp.tri(self.lead, size, dtype=bool), sees]),
        )

    def _with_subtrees(self, start: Array, pools: Pool, has_grown: Bool[Array, " B"]) -> Pool:
        """Lets the seed drafter go on from the best leaf, so that the next pass can run several tokens in a row."""
        if self.continue_draft is None:
            return pools
        leaves, exists = jax.vmap(Pool.best_leaf)(pools)
        paths, lengths = jax.vmap(Pool.path_to)(pools, leaves)
        trees = self.continue_draft(self.rows.append(paths, lengths))
        if not trees:
            return pools
        subtrees, _ = jax.vmap(lambda trees: merge_trees(trees, self.search.subtree))(trees)
        subtrees = subtrees._replace(valid=subtrees.valid & (exists & has_grown)[:, None])
        return jax.vmap(Pool.with_subtree, (0, None, 0, 0))(pools, start, leaves, subtrees)

    def _first_child(self, round_number: Any) -> Any:
        """Returns where a round's nodes begin in the pool."""
        subtree = 0 if self.continue_draft is None else self.search.subtree - 1
        return self.seeds.tokens.shape[1] + round_number * (self.search.beam * self.search.branches + subtree)

    def _draft(self, level: int) -> Draft:
        return self.rows.resources[self.levels[level].model]


def scratch_slots(search: TreeSearch, lead: int) -> int:
    return lead + search.rounds * search.beam


def before_the_end(tree: Tree, row: Row) -> Tree:
    """Drops the end tokens: nothing follows one, so no model need run on it."""
    return tree.keeping(~row.is_end(tree.tokens))
