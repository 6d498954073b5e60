"""Which of its own layers the target skips while it drafts, as each row learns it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pardec.core.ranking import argmax
from pardec.core.row import Row
from pardec.drafting.drafter import Outcome
from pardec.models.cache import Cache
from pardec.models.draft import DraftModel

Skipped = Bool[Array, "*B layers 2"]
GOOD_ENOUGH, PATIENCE = 0.93, 300  # SWIFT's reasons to end the search
DECAY, MOST_EXITS = 0.95, 8


class Search(NamedTuple):
    skipped: Skipped
    agreement: Float[Array, "*B"]  # the best so far
    steps: Int[Array, "*B"]
    failures: Int[Array, "*B"]  # since the last gain


@dataclasses.dataclass(frozen=True)
class Swift:
    """Tries other sets of the same size on the latest output, and keeps the best (Xia et al. 2024, 2410.06916)."""

    draft: DraftModel
    share: float
    window: int
    every: int

    def first(self, row: Row) -> Search:
        """Evenly spread, and never the first or last layer."""
        inner = 2 * max(self.draft.depth - 2, 0)
        skipped = np.zeros(2 * self.draft.depth, bool)
        by_preference = np.argsort(np.arange(inner) // 2 % 2, kind="stable")
        skipped[2 + by_preference[: round(self.share * inner)]] = True
        return Search(jnp.asarray(skipped.reshape(-1, 2)), jnp.float32(0), jnp.int32(0), jnp.int32(0))

    def skipped(self, search: Search) -> Skipped:
        return search.skipped

    def learn(self, search: Search, rows: Row, outcome: Outcome, cache: Cache) -> Search:
        is_due = (search.steps % self.every == 0) & (rows.length - rows.prompt_length >= self.window) & ~rows.done
        tries = is_due & (search.agreement < GOOD_ENOUGH) & (search.failures < PATIENCE)
        search = jax.lax.cond(tries.any(), self._try, lambda search, *_: search, search, rows, cache, tries)
        return search._replace(steps=search.steps + 1)

    def _try(self, search: Search, rows: Row, cache: Cache, tries: Bool[Array, " B"]) -> Search:
        is_first = (search.agreement == 0)[:, None, None] & (search.failures == 0)[:, None, None]
        candidate = jnp.where(is_first, search.skipped, jax.vmap(_swap)(search.skipped, rows))
        first, slots = rows.length - 1 - self.window, jnp.arange(self.window)
        positions, memory = (first[:, None] + slots).clip(0), self.draft.empty_memory(len(first), self.window)
        sees = jnp.broadcast_to(jnp.tri(self.window, dtype=bool), (len(first), self.window, self.window))
        feed = rows.at(positions), positions, jnp.where(tries[:, None], slots, -1), sees
        hidden, _ = self.draft.extend(*feed, cache.truncate(first.clip(0)), memory, candidate)
        logits = self.draft.logits(hidden, feed[2] >= 0)
        drawn = rows.sample_each(logits, positions + 1)
        agreement = (drawn == rows.at(positions + 1)).mean(1)
        wins = tries & (agreement > search.agreement)
        return search._replace(
            skipped=jnp.where(wins[:, None, None], candidate, search.skipped),
            agreement=jnp.where(wins, agreement, search.agreement),
            failures=jnp.where(wins, 0, search.failures + tries),
        )


def _swap(skipped: Skipped, row: Row) -> Skipped:
    """One skipped part runs again, and another inner one is skipped in its place."""
    flat, noise = (
        skipped.ravel(),
        jax.random.uniform(
            row.with_fresh_noise(jnp.uint32(2**31) + row.length.astype(jnp.uint32)).key, (skipped.size,)
        ),
    )
    noise = noise.at[:2].set(0).at[-2:].set(0)
    back, out = (noise * flat).argmax(), (noise * ~flat).argmax()
    return jnp.where((back > 1) & (out > 1), flat.at[back].set(False).at[out].set(True), flat).reshape(skipped.shape)


class Tally(NamedTuple):
    hits: Float[Array, "*B exits"]
    trials: Float[Array, "*B"]


@dataclasses.dataclass(frozen=True)
class Del:
    """Leaves at the layer that promises the most tokens for the layers run (Zarch et al. 2025, arXiv 2504.05598)."""

    draft: DraftModel
    exit_layer: int | None
    depth: int

    @property
    def exits(self) -> np.ndarray:
        """After how many layers."""
        last = max(self.draft.depth - 1, 1)
        return (
            np.unique(np.linspace(1, last, MOST_EXITS).round().astype(int))
            if self.exit_layer is None
            else np.array([self.exit_layer])
        )

    def first(self, row: Row) -> Tally:
        return Tally(jnp.asarray(self.exits / self.draft.depth, jnp.float32), jnp.float32(1))

    def skipped(self, tally: Tally) -> Skipped:
        lengths = jnp.arange(self.depth + 1)
        tokens = ((tally.hits / tally.trials[:, None])[..., None] ** lengths).cumsum(2)
        merits = (tokens / (lengths * self.exits[:, None] + self.draft.depth))[..., 1:].max(2)
        beyond = jnp.arange(self.draft.depth) >= jnp.asarray(self.exits)[merits.argmax(1), None]
        return jnp.stack([beyond, beyond], 2)

    def learn(self, tally: Tally, rows: Row, outcome: Outcome, cache: Cache) -> Tally:
        """The verifying pass shows what every exit would have guessed."""
        if len(self.exits) == 1:
            return tally
        best, hits = jax.vmap(jax.vmap(argmax)), []
        for layer in self.exits:
            logits = self.draft.logits(self.draft.model.final_norm(outcome.layer_inputs[layer]), outcome.accepted)
            hits.append(((best(logits) == best(outcome.logits)) & outcome.accepted).sum(1))
        return Tally(DECAY * tally.hits + jnp.stack(hits, 1), DECAY * tally.trials + outcome.accepted.sum(1))
