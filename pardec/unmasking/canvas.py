"""The canvas: a row whose tokens are decided in any order."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import HOLE, Row
from pardec.core.strategy import State


class Block(NamedTuple):
    """The open block: the positions that a policy may change now."""

    start: Int[Array, ""]
    stop: Int[Array, ""]
    is_new: Bool[Array, ""]  # the present pass is its first
    rounds: Int[Array, ""]  # passes in which the policy has acted on it
    initial_masks: Int[Array, ""]  # its masks before the first of those


class Canvas(NamedTuple):
    """The state of an `Unmasker`: the prompt, and after it known tokens among masks.

    The methods work on one row, and a batch has a leading axis on every array. Where a method takes W values,
    they are those of the positions from the open block's start on.

    Attributes:
        tokens: The token at each position, or -1 for a mask.
        logprobs: Each token's log-probability in the pass that wrote it, and 0 for masks and given tokens.
        changed_in: The last pass that wrote or re-masked each position, from 1, and 0 if none has.
        previous: What the position held before that pass: a token, or -1 for a mask.
        revisable: The known tokens that a policy may still re-mask or rewrite.
        revisions: How often it has done so at each position.
        end: The canvas's length. The model never runs on what lies beyond.
        passes: The passes so far, the present one included.
        block: The open block, with `start`, `stop`, `is_new`, `rounds` and `initial_masks`.
        extra: Any further state of the strategy, as a pytree of arrays.

    Example:
        >>> canvas = canvas.unmask(seen.masked, seen.tokens, seen.confidence)
    """

    tokens: Int[Array, " S"]
    logprobs: Float[Array, " S"]
    changed_in: Int[Array, " S"]
    previous: Int[Array, " S"]
    revisable: Bool[Array, " S"]
    revisions: Int[Array, " S"]
    end: Int[Array, ""]
    passes: Int[Array, ""]
    block: Block
    extra: State = ()

    @classmethod
    def of(cls, row: Row) -> "Canvas":
        """Returns the canvas of a new row, whose buffer holds its prompt and then masks or a template."""
        zero = jnp.int32(0)
        return cls(
            tokens=row.tokens,
            logprobs=jnp.zeros_like(row.tokens, jnp.float32),
            changed_in=jnp.zeros_like(row.tokens),
            previous=jnp.full_like(row.tokens, HOLE),
            revisable=jnp.zeros_like(row.tokens, bool),
            revisions=jnp.zeros_like(row.tokens),
            end=row.limit,
            passes=zero,
            block=Block(start=jnp.int32(-1), stop=row.length, is_new=jnp.bool_(True), rounds=zero, initial_masks=zero),
        )

    @property
    def positions(self) -> Int[Array, " S"]:
        """All positions of the buffer, in order."""
        return jnp.arange(self.tokens.shape[-1], dtype=jnp.int32)

    @property
    def first_undecided(self) -> Int[Array, ""]:
        """The first position whose token can still change, or the canvas's end."""
        undecided = (self.tokens == HOLE) | self.revisable
        return jnp.minimum(jnp.where(undecided, self.positions, self.end).min(), self.end)

    def as_row(self, row: Row) -> Row:
        """Returns the row with the whole canvas as its tokens, which is what the processors are to see."""
        return dataclasses.replace(row, tokens=self.tokens, length=self.end)

    def window(self, size: int) -> Int[Array, " W"]:
        """Returns `size` positions from the open block's start on."""
        return self.block.start + jnp.arange(size, dtype=jnp.int32)

    def is_masked(self, positions: Int[Array, " W"]) -> Bool[Array, " W"]:
        """Says which of the positions hold a mask of the canvas."""
        return (positions < self.end) & (self.tokens[positions] == HOLE)

    def is_revisable(self, positions: Int[Array, " W"]) -> Bool[Array, " W"]:
        """Says which of the positions hold a token that may be re-masked or rewritten."""
        return (positions < self.end) & self.revisable[positions]

    def begin_pass(self, start: Int[Array, ""], size: int) -> "Canvas":
        """Counts a pass, whose open block has `size` positions from `start` on."""
        is_new = start != self.block.start
        rounds = jnp.where(is_new, 0, self.block.rounds)
        masks = self.is_masked(start + jnp.arange(size)).sum()
        block = Block(
            start=start,
            stop=jnp.minimum(start + size, self.end),
            is_new=is_new,
            rounds=rounds,
            initial_masks=jnp.where(rounds == 0, masks, self.block.initial_masks),
        )
        return self._replace(passes=self.passes + 1, block=block)

    def unmask(self, chosen: Bool[Array, " W"], tokens: Int[Array, " W"], confidence: Float[Array, " W"]) -> "Canvas":
        """Writes tokens at some positions, counted from the open block's start.

        Args:
            chosen: Which positions to write.
            tokens: The token for each.
            confidence: The probability that the model gave to each token.

        Returns:
            The new canvas.
        """
        slots = self._slots(chosen)
        return self._replace(
            tokens=self.tokens.at[slots].set(tokens, mode="drop"),
            logprobs=self.logprobs.at[slots].set(jnp.log(confidence), mode="drop"),
            changed_in=self.changed_in.at[slots].set(self.passes, mode="drop"),
            previous=self.previous.at[slots].set(self.tokens[slots], mode="drop"),
        )

    def remask(self, chosen: Bool[Array, " W"]) -> "Canvas":
        """Turns the chosen tokens into masks again."""
        return self.unmask(chosen, jnp.full(len(chosen), HOLE), jnp.ones(len(chosen)))

    def with_revisable(self, revisable: Bool[Array, " W"], revisions: Int[Array, " W"]) -> "Canvas":
        """Sets which tokens may still change, and how often each position has been revised."""
        slots = self.window(len(revisable))
        return self._replace(
            revisable=self.revisable.at[slots].set(revisable, mode="drop"),
            revisions=self.revisions.at[slots].set(revisions, mode="drop"),
        )

    def close_block(self) -> "Canvas":
        """Makes every known token of the open block final."""
        return self._replace(revisable=self.revisable & (self.positions >= self.block.stop))

    def repeat_mask(self, position: Int[Array, ""], copies: Int[Array, ""]) -> "Canvas":
        """Inserts `copies` masks after the mask at `position`, which moves all later tokens to the right."""
        end = self.end + copies
        moved = jnp.maximum(self.positions - copies, position)
        sources = jnp.where(self.positions > position, moved, self.positions)
        return self._replace(
            tokens=jnp.where(self.positions < end, self.tokens[sources], HOLE),
            logprobs=self.logprobs[sources],
            changed_in=self.changed_in[sources],
            previous=self.previous[sources],
            revisable=self.revisable[sources],
            revisions=self.revisions[sources],
            end=end,
        )

    def _slots(self, chosen: Bool[Array, " W"]) -> Int[Array, " W"]:
        """Returns the chosen positions, and for the others one beyond the buffer, where a write is dropped."""
        return jnp.where(chosen, self.window(len(chosen)), len(self.tokens))
