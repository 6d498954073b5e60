"""The step that all drafting with a model shares: grow a pool, verify the best of it, and learn from the verdict."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.core.strategy import Chunk, Model, State, Step
from pardec.drafting.drafter import Outcome, each_row, judge, next_state
from pardec.drafting.tree import Tree
from pardec.drafting.verification import Verdict, match_samples
from pardec.models.cache import Cache
from pardec.models.draft import TARGET
from pardec.strategies.speculation.calibration import Calibration, hindsight
from pardec.strategies.speculation.growth import Grower, Growth, Speculation, before_the_end
from pardec.strategies.speculation.pool import UNEXPANDED, Pool


@dataclasses.dataclass(frozen=True)
class Speculator(Grower):
    """Subclasses also say what is worth verifying."""

    guarantee = "exact"

    @abc.abstractmethod
    def worth_verifying(self, state: Speculation, tree: Tree) -> Bool[Array, " N"]: ...

    def first_notes(self, row: Row) -> State:
        return ()

    def learn(self, state: Speculation, rows: Row, outcome: Outcome, growth: Growth, cache: Cache) -> State:
        """The notes after a pass."""
        return state.notes

    def narrow_widths(self) -> tuple[int, ...]:
        """See `narrowest_pass`."""
        return ()

    def verify(self, tree: Tree, logits: Float[Array, "N V"], laws: Float[Array, "N V"] | None, row: Row) -> Verdict:
        return match_samples(tree, logits, row)

    def start(self, rows: Row) -> Speculation:
        def own_parts(row: Row) -> tuple[Any, State]:
            return tuple(Calibration.trusting() for _ in self.draft_names()), self.first_notes(row)

        has_cache = any(not name.startswith(TARGET) for name in self.draft_names())
        cache = self.draft().read_prompts(rows.tokens, rows.length - 1) if has_cache else None
        guessing = self._bound_guessers.start(rows) if self._bound_guessers else ()
        return Speculation(guessing, cache, *each_row(own_parts, rows))

    def read(self, state: Speculation, rows: Row, chunk: Chunk) -> Speculation:
        guessers = self._bound_guessers
        return state._replace(guessing=guessers.read(state.guessing, rows, chunk)) if guessers else state

    def step(self, state: Speculation, rows: Row, model: Model, cache: Cache) -> Step:
        pool, guessing, faults = each_row(self._seed, state.guessing, rows)
        own, state = state.cache, state._replace(guessing=guessing, cache=None)
        growth, own = self._grow(state, pool, rows, cache, own)
        trees, places = jax.vmap(self._select)(state, growth.pool, rows)
        laws = growth.laws
        if laws is not None:
            laws = jnp.take_along_axis(laws, growth.pool.slots[:, 0, :, None].clip(0), 1)

        def verify(trees: Tree, logits: Array, rows: Row) -> Verdict:
            return each_row(self.verify, trees, logits, laws, rows)

        step, outcome, grown = judge(trees, rows, model, cache, verify, faults, self.narrow_widths())
        state, is_text = each_row(self._update, state, grown, outcome, growth.pool, places)
        if own is not None:  # it keeps what it has read of the new text
            kept = jax.vmap(lambda pool, nodes: pool.slots_of(0, nodes, self._slots))(growth.pool, is_text)
            kept = kept.at[:, 0].set((own.length == rows.length - 2) & (growth.pool.slots[:, 0, 0] != UNEXPANDED))
            own = own.with_pending(growth.memories[0]).commit(kept)
        notes = self.learn(state, grown, outcome, growth, step.cache)
        return step._replace(state=state._replace(cache=own, notes=notes))

    def explain_fault(self, *numbers: int) -> str:
        guessers = self.guessers()
        return guessers.explain_fault(*numbers) if guessers else super().explain_fault(*numbers)

    def _select(self, state: Speculation, pool: Pool, row: Row) -> tuple[Tree, Int[Array, " N"]]:
        if self.draws_children:  # to drop a draw for what it is would bias the others
            return pool.tree, jnp.arange(len(pool.chances))
        tree, places = before_the_end(pool.tree, row).best(self.shape().nodes)
        return tree.keeping(self.worth_verifying(state, tree)), places

    def _update(
        self, state: Speculation, row: Row, outcome: Outcome, pool: Pool, places: Int[Array, " N"]
    ) -> tuple[Speculation, Bool[Array, " P"]]:
        """And the nodes that hold the new text, but for its last token."""
        if self._bound_guessers:
            is_seed = (places == jnp.arange(self._seeds)[:, None]) & outcome.tree.valid
            outcome = outcome._replace(own=jnp.where(is_seed.any(1), is_seed.argmax(1), -1))
            state = state._replace(guessing=next_state(self._bound_guessers, "update", state.guessing, row, outcome))
        right, judged = hindsight(pool.tree, outcome.positions[0], row)
        calibrations = tuple(
            calibration.learn(claims, right, judged & (claims > 0))
            for calibration, claims in zip(state.calibrations, pool.claims, strict=True)
        )
        return state._replace(calibrations=calibrations), right & (pool.tree.depths() < outcome.accepted.sum())
