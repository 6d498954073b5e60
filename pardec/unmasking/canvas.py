"""A row whose tokens are decided in any order, and one pass of the model over a stretch of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import HOLE, Row
from pardec.core.strategy import State, Step
from pardec.kernels.operands import Rule
from pardec.models.cache import Cache


class Block(NamedTuple):
    """The positions that may be unmasked now."""

    start: Int[Array, ""]
    stop: Int[Array, ""]
    is_new: Bool[Array, ""]  # no pass has seen it yet
    rounds: Int[Array, ""]  # passes that have unmasked some of it
    masks: Int[Array, ""]  # before the first of those


class Canvas(NamedTuple):
    tokens: Int[Array, " S"]  # HOLE where masked
    logprobs: Float[Array, " S"]
    unmasked_in: Int[Array, " S"]
    end: Int[Array, ""]  # what lies beyond is never fed
    passes: Int[Array, ""]  # the present one included
    block: Block
    notes: State = ()  # a strategy's own

    @classmethod
    def of(cls, row: Row) -> "Canvas":
        zero, zeros = jnp.int32(0), jnp.zeros_like(row.tokens)
        block = Block(zero - 1, zero, jnp.bool_(True), zero, zero)
        return cls(row.tokens, zeros.astype(jnp.float32), zeros, row.limit, zero, block)

    @property
    def positions(self) -> Int[Array, " S"]:
        return jnp.arange(self.tokens.shape[-1], dtype=jnp.int32)

    def is_masked(self, positions: Int[Array, " W"]) -> Bool[Array, " W"]:
        return (positions < self.end) & (self.tokens[positions] == HOLE)

    def for_next_pass(self, row: Row, size: int) -> "Canvas":
        """Its block is the one that holds the first mask. Blocks of `size` count from the prompt's end."""
        start = row.length - (row.length - row.prompt_length) % size
        is_new = start != self.block.start
        rounds = jnp.where(is_new, 0, self.block.rounds)
        masks = jnp.where(rounds == 0, self.is_masked(start + jnp.arange(size)).sum(), self.block.masks)
        block = Block(start, jnp.minimum(start + size, self.end), is_new, rounds, masks)
        return self._replace(passes=self.passes + 1, block=block)

    def unmask(self, chosen: Bool[Array, " W"], tokens: Int[Array, " W"], chances: Float[Array, " W"]) -> "Canvas":
        """The arguments begin at the block's start."""
        slots = jnp.where(chosen, self.block.start + jnp.arange(len(chosen)), len(self.tokens))
        return self._replace(
            tokens=self.tokens.at[slots].set(tokens, mode="drop"),
            logprobs=self.logprobs.at[slots].set(jnp.log(chances), mode="drop"),
            unmasked_in=self.unmasked_in.at[slots].set(self.passes, mode="drop"),
        )


def either(condition: Bool[Array, ""], yes: Canvas, no: Canvas) -> Canvas:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), yes, no)


def hand_over(canvas: Canvas, rows: Row, cache: Cache) -> Step:
    """A token is final, and an end token counts, once no mask stands to its left."""
    first_mask = jnp.where(canvas.tokens == HOLE, canvas.positions, len(canvas.positions)).min(1)
    tokens, logprobs, unmasked_in = (gather(field, rows.length[:, None] + canvas.positions) for field in canvas[:3])
    counts = jnp.minimum(first_mask, canvas.end) - rows.length
    return Step(tokens, counts, cache, canvas, logprobs, unmasked_in=unmasked_in)


class Stretch(NamedTuple):
    """What a pass feeds of one row. A token sees the cache, and the fed tokens whose label is at most its own."""

    first: Int[Array, ""]
    stop: Int[Array, ""]
    labels: Int[Array, " S"]
    reused: Int[Array, ""]  # entries of the cache that still hold
    stored: Bool[Array, " S"] | None = None  # the positions that enter the cache


def predict(
    model: Any,
    cache: Cache,
    rows: Row,
    inputs: Int[Array, "B S"] | Float[Array, "B S E"],
    stretch: Stretch,
    widths: Sequence[int],
    positions: Int[Array, "B W"],
    wanted: Bool[Array, "B W"],
) -> tuple[Float[Array, "B W V"], Bool[Array, "B W"], Cache]:
    """Logits for the tokens at `positions`, and which of the `wanted` ones the stretch holds.

    The largest of `widths` must hold any stretch. The mask's own logit is -inf, so it is never predicted.
    """
    fed = stretch.first[:, None] + jnp.arange(min(max(widths), inputs.shape[1]), dtype=jnp.int32)
    live = (fed < stretch.stop[:, None]) & ~rows.done[:, None]
    fed, zeros = jnp.where(live, fed, 0), jnp.zeros_like(fed)
    rule = Rule(live.astype(jnp.int32) - 1, zeros, gather(stretch.labels, fed), zeros)
    hidden, cache = model(gather(inputs, fed), fed, rule, cache.truncate(stretch.reused), widths=widths)
    cache = cache.truncate(cache.length) if stretch.stored is None else cache.commit(gather(stretch.stored, fed) & live)

    wanted &= (positions < stretch.stop[:, None]) & ~rows.done[:, None]
    logits = model.logits(gather(hidden, positions - stretch.first[:, None] - rows.masking.shifted), wanted)
    return jnp.where(jnp.arange(logits.shape[2]) == rows.masking.token, -jnp.inf, logits), wanted, cache


def gather(values: Array, places: Int[Array, "B W"]) -> Array:
    """Of each row. A place outside the row stands for the nearest one."""
    return jax.vmap(lambda row, own: row[own.clip(0, len(row) - 1)])(values, places)
