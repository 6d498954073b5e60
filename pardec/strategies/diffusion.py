import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.api import Canvas, Kind, Masking, Row, Span, Unmasker, UsageError, argmax, option


@dataclasses.dataclass(frozen=True)
class CachedUnmasker(Unmasker):
    """Gives the unmasking step a KV cache: a block model's exact one, or an approximate one of Fast-dLLM."""

    cache: Literal["auto", "none", "prefix", "dual", "block_causal"] = option(
        "auto", "The KV cache: none, the approximate prefix or dual, or block_causal for a block model. auto is exact."
    )

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        if masking.kind == "block_diffusion":
            if self.cache not in ("auto", "block_causal") or self.block not in (None, masking.block):
                raise UsageError(
                    f"This model has blocks of {masking.block} and an exact cache. Leave out block and cache."
                )
        elif self.cache == "block_causal":
            raise UsageError(
                "cache=block_causal needs a model of the kind block_diffusion. Use cache=dual, "
                "or train one with `python -m pardec.train --config block_diffusion`."
            )
        if masking.kind == "encoder" and self.postpone_end:
            raise UsageError("An encoder fills a prompt and has no end token. Leave out postpone_end.")

    def widths(self, row: Row) -> Sequence[int]:
        block = self.block_size(row)
        whole = row.tokens.shape[-1]
        if row.masking.kind == "block_diffusion":
            return (block, 2 * block, whole) if row.masking.aligned else (block, 2 * block)
        if self.cache == "prefix":
            return whole // 4, whole // 2, whole
        if self.cache == "dual":
            return block + int(row.masking.shifted), whole
        return (whole,)

    def span(self, canvas: Canvas, row: Row, cached: Int[Array, ""]) -> Span:
        positions = canvas.positions
        if row.masking.aligned:
            return Span.after_cache(canvas, cached, positions // self.block_size(row))
        if row.masking.kind == "block_diffusion":
            # The prompt is causal, and each later block is one segment.
            offsets = jnp.maximum(positions - row.prompt_length, 0) % self.block_size(row)
            return Span.after_cache(canvas, cached, positions - offsets)
        whole = super().span(canvas, row, cached)
        if self.cache in ("auto", "none"):
            return whole

        # A block's first pass sees everything, and stores what its later passes leave out.
        block = canvas.block
        start = block.start - int(row.masking.shifted)
        stop = block.stop if self.cache == "dual" else canvas.end
        return whole._replace(
            start=jnp.where(block.is_new, 0, start),
            stop=jnp.where(block.is_new, canvas.end, stop),
            reused=jnp.where(block.is_new, 0, start + canvas.end - stop),  # cut_at_end lowers this
            stored=(positions < start) | (positions >= stop),
        )


@dataclasses.dataclass(frozen=True)
class Diffusion(CachedUnmasker):
    """Unmasks a canvas, whole or in blocks from left to right (LLaDA, arXiv 2502.09992; Fast-dLLM, 2505.22618).

    Each pass draws x_i ~ p(x_i | known tokens) independently for every mask i of the open block, and the policy
    picks those that are written.

    Example:
        >>> result = model.generate(prompt, pardec.Diffusion(policy="threshold:0.9", block=32, cache="dual"))
    """

    suits: ClassVar[tuple[Kind, ...]] = ("diffusion", "block_diffusion", "encoder")

    cut_at_end: bool = option(False, "Drop the canvas beyond an end token as soon as one is predicted (Learn2PD).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cut_at_end and self.postpone_end:
            raise UsageError("cut_at_end hastens the end, and postpone_end delays it. Leave one out.")

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        if masking.kind == "encoder" and self.cut_at_end:
            raise UsageError("An encoder fills a prompt and has no end token. Leave out cut_at_end.")

    def window_size(self, row: Row) -> int:
        if self.cut_at_end:  # an end token may be predicted anywhere
            return max(self.block_size(row), row.tokens.shape[-1])
        return self.block_size(row)

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        canvas = super().advance(canvas, row, logits, masked)
        return _cut_at_end(canvas, row, logits, masked) if self.cut_at_end else canvas


def _cut_at_end(canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
    """Ends the canvas at its first final end token, or at the most confident mask that predicts an allowed one."""
    positions = canvas.window(len(masked))
    final_ends = row.is_end(canvas.tokens[positions]) & (positions < canvas.end) & ~canvas.is_revisable(positions)
    likeliest = jax.vmap(argmax)(logits)
    confidence = jax.nn.softmax(logits).max(1)
    processed = jax.vmap(canvas.as_row(row).processed)(logits, positions)
    is_allowed = processed[jnp.arange(len(likeliest)), likeliest] > -jnp.inf
    predicted_ends = row.is_end(likeliest) & is_allowed & masked & canvas.is_masked(positions) & ~final_ends.any()

    best_predicted = jnp.where(predicted_ends, confidence, 0).argmax()
    last = positions[jnp.where(final_ends.any(), final_ends.argmax(), best_predicted)]
    canvas = canvas.unmask(predicted_ends & (positions == last), likeliest, confidence)
    return canvas._replace(end=jnp.where((final_ends | predicted_ends).any(), last + 1, canvas.end))
