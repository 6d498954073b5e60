"""One pass of a masked model over a span of each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.model import Cache
from pardec.core.row import Row
from pardec.kernels.operands import Rule
from pardec.unmasking.canvas import Canvas


class Span(NamedTuple):
    """The positions that a pass runs the model on, what they attend to, and which of them enter the KV cache.

    A token attends to the KV cache, and to the span's tokens whose segment is at most its own. So equal segments
    give bidirectional attention, and rising ones causal attention. A batch has a leading axis on every array.

    Attributes:
        start: The first position of the span.
        stop: The position after its last.
        segments: The segment of each position of the buffer.
        reused: How many entries of the KV cache are still valid.
        stored: The positions that enter the KV cache, if any do.

    Example:
        This runs the model on prompt and canvas, bidirectionally and without a KV cache.

        >>> span = pardec.Span(start=0, stop=canvas.end, segments=jnp.zeros_like(canvas.tokens), reused=0)
    """

    start: Int[Array, ""]
    stop: Int[Array, ""]
    segments: Int[Array, " S"]
    reused: Int[Array, ""]
    stored: Bool[Array, " S"] | None = None

    @classmethod
    def after_cache(cls, canvas: Canvas, cached: Int[Array, ""], segments: Int[Array, " S"]) -> "Span":
        """Returns the span from the KV cache's end to the open block's end.

        It stores all that precedes the block, so caching a finished block shares a pass with the next block.
        """
        stored = canvas.positions < canvas.block.start
        return cls(start=cached, stop=canvas.block.stop, segments=segments, reused=cached, stored=stored)

    def predict(
        self,
        model: Any,
        cache: Cache,
        rows: Row,
        inputs: Int[Array, "B S"] | Float[Array, "B S E"],
        widths: Sequence[int],
        positions: Int[Array, "B W"],
        wanted: Bool[Array, "B W"],
    ) -> tuple[Float[Array, "B W V"], Bool[Array, "B W"], Cache]:
        """Runs the model on a batch of spans.

        Args:
            model: The model that the strategy's step was given.
            cache: Its KV cache.
            rows: The batch.
            inputs: The tokens or embeddings of the whole buffer, with the model's mask token for each mask.
            widths: The widths to compile the pass for. The largest must hold any span.
            positions: The positions whose own tokens are to be predicted, whether or not the model is shifted.
            wanted: Those among them whose logits are needed.

        Returns:
            The logits, in which the mask token has -inf; the wanted positions that lie within the span, where
            alone the logits mean something; and the committed KV cache.
        """
        width = min(max(widths), inputs.shape[1])
        running = ~rows.done[:, None]
        input_positions = self.start[:, None] + jnp.arange(width, dtype=jnp.int32)
        live = (input_positions < self.stop[:, None]) & running
        input_positions = jnp.where(live, input_positions, 0)
        zeros = jnp.zeros_like(input_positions)
        mask = Rule(live.astype(jnp.int32) - 1, zeros, gather(self.segments, input_positions), zeros)

        cache = cache.truncate(self.reused)
        hidden, cache = model(gather(inputs, input_positions), input_positions, mask, cache, widths=widths)
        if self.stored is None:
            cache = cache.truncate(cache.length)
        else:
            cache = cache.commit(gather(self.stored, input_positions) & live)

        wanted = wanted & (positions < self.stop[:, None]) & running
        predictors = positions - self.start[:, None] - int(rows.masking.shifted)
        logits = model.logits(gather(hidden, predictors), wanted)
        is_mask = jnp.arange(logits.shape[2]) == rows.masking.token
        return jnp.where(is_mask, -jnp.inf, logits), wanted, cache


def gather(values: Array, indices: Int[Array, "B W"]) -> Array:
    """Takes each row's values at its own indices. An index outside the row stands for the nearest one inside."""
    return jax.vmap(lambda row, own: row[own.clip(0, len(row) - 1)])(values, indices)
