"""Which of its own layers the target skips while it drafts, as each row learns it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pardec.api import Cache, Draft, LayerSkipping, Outcome, Row, UsageError, argmax

Skipped = Bool[Array, "*B layers 2"]
# The search ends at this agreement, or after this many tries without a gain.
GOOD_ENOUGH = 0.93
PATIENCE = 300
DECAY = 0.95  # of the exits' counts, per step
MOST_EXITS = 8


class Search(NamedTuple):
    skipped: Skipped
    agreement: Float[Array, " B"]  # the best so far
    steps: Int[Array, " B"]
    failures: Int[Array, " B"]  # since the last gain


@dataclasses.dataclass(frozen=True)
class SwapSearch(LayerSkipping):
    """Swaps one skipped part for another, tries that on the latest output, and keeps the better set.

    A set's score is the share of the last `window` tokens that the draft predicts with it.
    """

    share: float
    window: int
    every: int

    def start(self, rows: Row) -> Search:
        """Spreads the skipped parts evenly, and never over the first or last layer."""
        inner = 2 * max(_num_layers(rows) - 2, 0)
        by_preference = np.argsort(np.arange(inner) // 2 % 2, kind="stable")
        skipped = np.zeros(2 * rows.num_layers, bool)
        skipped[2 + by_preference[: round(self.share * inner)]] = True
        zeros = jnp.zeros_like(rows.length)
        by_row = jnp.tile(skipped.reshape(-1, 2), (len(zeros), 1, 1))
        return Search(by_row, agreement=zeros.astype(jnp.float32), steps=zeros, failures=zeros)

    def skipped(self, state: Search, rows: Row) -> Skipped:
        return state.skipped

    def update(self, state: Search, rows: Row, outcome: Outcome, draft: Draft, cache: Cache) -> Search:
        is_due = (state.steps % self.every == 0) & (rows.length - rows.prompt_length >= self.window) & ~rows.done
        tries = is_due & (state.agreement < GOOD_ENOUGH) & (state.failures < PATIENCE)
        search = jax.lax.cond(tries.any(), lambda: self._try(state, rows, draft, cache, tries), lambda: state)
        return search._replace(steps=search.steps + 1)

    def _try(self, search: Search, rows: Row, draft: Draft, cache: Cache, tries: Bool[Array, " B"]) -> Search:
        is_first = (search.agreement == 0) & (search.failures == 0)
        candidate = jnp.where(is_first[:, None, None], search.skipped, jax.vmap(_swap)(search.skipped, rows))
        agreement = draft.agreement(rows, cache, self.window, tries, candidate)
        wins = tries & (agreement > search.agreement)
        return search._replace(
            skipped=jnp.where(wins[:, None, None], candidate, search.skipped),
            agreement=jnp.where(wins, agreement, search.agreement),
            failures=jnp.where(wins, 0, search.failures + tries),
        )


def _swap(skipped: Skipped, row: Row) -> Skipped:
    """Lets one skipped part run again, and skips another inner one in its place."""
    flat = skipped.ravel()
    key = row.with_fresh_noise(jnp.uint32(2**31) + row.length.astype(jnp.uint32)).key
    noise = jax.random.uniform(key, flat.shape).at[:2].set(0).at[-2:].set(0)
    restored = (noise * flat).argmax()
    dropped = (noise * ~flat).argmax()
    swapped = flat.at[restored].set(False).at[dropped].set(True)
    return jnp.where((restored > 1) & (dropped > 1), swapped, flat).reshape(skipped.shape)


class Tally(NamedTuple):
    hits: Float[Array, "B exits"]
    trials: Float[Array, " B"]


@dataclasses.dataclass(frozen=True)
class BestExit(LayerSkipping):
    """Exits at the layer that promises the most tokens for the layers run, by DEL's measure (arXiv 2504.05598).

    With acceptance rate a at exit l of L, that is the maximum of (1 + a + ... + a^d) / (d l + L) over l and depths d.
    """

    exit_layer: int | None
    depth: int

    def start(self, rows: Row) -> Tally:
        if (self.exit_layer or 0) > _num_layers(rows):
            raise UsageError(f"The model has {rows.num_layers} layers. Lower exit_layer={self.exit_layer}.")
        prior = jnp.asarray(self._exits(rows) / rows.num_layers, jnp.float32)
        return Tally(jnp.tile(prior, (len(rows.done), 1)), jnp.ones(len(rows.done)))

    def skipped(self, state: Tally, rows: Row) -> Skipped:
        exits = self._exits(rows)
        depths = jnp.arange(self.depth + 1)
        tokens = ((state.hits / state.trials[:, None])[..., None] ** depths).cumsum(2)
        tokens_per_layer = (tokens / (depths * exits[:, None] + rows.num_layers))[..., 1:].max(2)
        is_beyond = jnp.arange(rows.num_layers) >= jnp.asarray(exits)[tokens_per_layer.argmax(1), None]
        return jnp.stack([is_beyond, is_beyond], 2)

    def update(self, state: Tally, rows: Row, outcome: Outcome, draft: Draft, cache: Cache) -> Tally:
        """The verifying pass shows what every exit would have drafted."""
        if len(exits := self._exits(rows)) == 1:
            return state
        hits = []
        for layer in exits.tolist():
            logits = draft.exit_logits(outcome.layer_inputs[layer], outcome.accepted)
            hits.append(((argmax(logits) == argmax(outcome.logits)) & outcome.accepted).sum(1))
        return Tally(DECAY * state.hits + jnp.stack(hits, 1), DECAY * state.trials + outcome.accepted.sum(1))

    def _exits(self, rows: Row) -> np.ndarray:
        """Returns the numbers of layers after which it may exit."""
        if self.exit_layer is not None:
            return np.array([self.exit_layer])
        return np.unique(np.linspace(1, max(rows.num_layers - 1, 1), MOST_EXITS).round().astype(int))


def _num_layers(rows: Row) -> int:
    if not rows.num_layers:
        raise UsageError("A wrapped model shows no layers to skip. Use method=quantized, or give it a draft model.")
    return rows.num_layers
