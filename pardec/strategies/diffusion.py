import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import option
from pardec.core.ranking import argmax
from pardec.core.row import Row
from pardec.errors import UsageError
from pardec.models.masking import Kind, Masking
from pardec.unmasking.canvas import Canvas, Stretch
from pardec.unmasking.unmasker import Unmasker, after_cache

USUAL_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Diffusion(Unmasker):
    """Unmasks a canvas, whole or in blocks from left to right (LLaDA, arXiv 2502.09992; Fast-dLLM, 2505.22618)."""

    suits: ClassVar[tuple[Kind, ...]] = ("diffusion", "block_diffusion", "encoder")

    block: int | None = option(
        None, f"0 is the whole canvas. none is that for an encoder, a block model's own size, or {USUAL_BLOCK}.", low=0
    )
    cache: Literal["auto", "none", "prefix", "dual", "block_causal"] = option(
        "auto", "none, prefix or dual, of which two are approximate; block_causal for a block model. auto is exact."
    )
    cut_at_end: bool = option(False, "Drop the canvas beyond an end token as soon as one is predicted (Learn2PD).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cut_at_end and self.postpone_end:
            raise UsageError("cut_at_end hastens the end, and postpone_end delays it. Leave one out.")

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
        if masking.kind == "encoder" and (self.cut_at_end or self.postpone_end):
            raise UsageError("An encoder fills a prompt and has no end token. Leave out cut_at_end and postpone_end.")

    def prefills(self, masking: Masking) -> bool:
        return masking.kind == "block_diffusion"

    def block_size(self, row: Row) -> int:
        usual = 0 if row.masking.kind == "encoder" else row.masking.block or USUAL_BLOCK
        size, whole = usual if self.block is None else self.block, row.tokens.shape[-1]
        return self.filter_block(row) or min(size or whole, whole)

    def window(self, row: Row) -> int:
        return max(self.block_size(row), row.tokens.shape[-1] if self.cut_at_end else 0)

    def widths(self, row: Row) -> Sequence[int]:
        block, whole = self.block_size(row), row.tokens.shape[-1]
        if row.masking.kind == "block_diffusion":
            return block, 2 * block
        narrow = {"prefix": (whole // 4, whole // 2), "dual": (block + row.masking.shifted,)}
        return (*narrow.get(self.cache, ()), whole)

    def stretch(self, canvas: Canvas, row: Row, cached: Int[Array, ""]) -> Stretch:
        positions, block = canvas.positions, canvas.block
        if row.masking.kind == "block_diffusion":
            within_block = jnp.maximum(positions - row.prompt_length, 0) % self.block_size(row)
            return after_cache(canvas, cached, positions - within_block)
        whole = Stretch(jnp.int32(0), canvas.end, jnp.zeros_like(positions), jnp.int32(0))
        if self.cache in ("auto", "none"):
            return whole
        # A block's first pass sees everything, and stores what its later passes leave out.
        first, stop = block.start - row.masking.shifted, block.stop if self.cache == "dual" else canvas.end
        return whole._replace(
            first=jnp.where(block.is_new, 0, first),
            stop=jnp.where(block.is_new, canvas.end, stop),
            reused=jnp.where(block.is_new, 0, first + canvas.end - stop),  # which a cut lowers
            stored=(positions < first) | (positions >= stop),
        )

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        canvas = super().advance(canvas, row, logits, masked)
        if not self.cut_at_end:
            return canvas
        # After the first end token that stands, or else the most confident one that is its mask's likeliest token.
        positions = canvas.block.start + jnp.arange(len(masked))
        standing = row.is_end(canvas.tokens[positions]) & (positions < canvas.end)
        likeliest, chances = jax.vmap(argmax)(logits), jax.nn.softmax(logits).max(1)
        predicted = row.is_end(likeliest) & masked & canvas.is_masked(positions) & ~standing.any()
        last = positions[jnp.where(standing.any(), standing.argmax(), (predicted * chances).argmax())]
        canvas = canvas.unmask(predicted & (positions == last), likeliest, chances)
        return canvas._replace(end=jnp.where((standing | predicted).any(), last + 1, canvas.end))
