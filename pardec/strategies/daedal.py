import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.api import Canvas, Predictions, Row, Unmasker, UsageError, option


@dataclasses.dataclass(frozen=True)
class Daedal(Unmasker):
    """Starts with a short canvas, and grows it where the model lacks room (Li et al. 2025, arXiv 2508.00819).

    The end score is e = sum(confidence of the last `end_window` end tokens) / `end_window`. The first stage appends
    masks while e < `grow_below`. The second unmasks, and while e < `insert_below` it replaces the least confident
    mask by `growth` masks if its confidence < `doubtful`. There is no KV cache, since growing moves positions.

    Example:
        >>> result = model.generate(prompt, pardec.Daedal(initial=32), max_new_tokens=512)
    """

    initial: int = option(64, "Masks to start with.", low=1)
    growth: int = option(8, "Masks that are appended, or that replace one.", low=2)
    end_window: int = option(32, "The end score is the mean confidence of this many last end tokens.", low=1)
    grow_below: float = option(0.5, "Nothing is unmasked until the end score reaches this.", low=0, high=1)
    insert_below: float = option(0.9, "Below this end score, a doubtful mask is replaced by several.", low=0, high=1)
    doubtful: float = option(0.1, "The confidence below which a mask is doubtful.", low=0, high=1)

    def check_template(self) -> None:
        raise UsageError(
            f"{self.name} chooses the canvas's length itself, so it cannot keep a template. Use --strategy diffusion."
        )

    def start(self, rows: Row) -> Canvas:
        """Returns short canvases, whose extra state says that the first stage still lasts."""
        end = rows.length + jnp.minimum(self.initial, rows.limit - rows.length)
        return super().start(rows)._replace(end=end, extra=jnp.ones_like(rows.done))

    def window_size(self, row: Row) -> int:
        return max(self.block_size(row), row.tokens.shape[-1])

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        seen = self.predictions(canvas, row, logits, masked)
        end_score = self._end_score(canvas, row, seen)
        in_first_stage = canvas.extra & (end_score < self.grow_below) & (canvas.end < row.limit)

        unmasked = self._insert_masks(self.unmask(canvas, row, seen), row, seen, end_score)
        advanced = jax.lax.cond(in_first_stage, lambda: canvas, lambda: unmasked)
        is_full = advanced.first_undecided == advanced.end  # unless the row has ended, it needs more room
        appended = jnp.where(in_first_stage | is_full, jnp.minimum(self.growth, row.limit - advanced.end), 0)
        return advanced._replace(end=advanced.end + appended, extra=in_first_stage)

    def _end_score(self, canvas: Canvas, row: Row, seen: Predictions) -> Float[Array, ""]:
        """Returns how confidently the canvas closes with end tokens."""
        is_end = row.is_end(seen.tokens) & (canvas.window(len(seen.tokens)) < canvas.end)
        counted = is_end & (is_end[::-1].cumsum()[::-1] <= self.end_window)
        return jnp.where(counted, seen.confidence, 0).sum() / self.end_window

    def _insert_masks(self, canvas: Canvas, row: Row, seen: Predictions, end_score: Float[Array, ""]) -> Canvas:
        """Replaces the block's least confident mask by several, if the model seems to lack room."""
        size = self.block_size(row)
        confidence = jnp.where(canvas.is_masked(canvas.window(size)), seen.confidence[:size], 1)
        inserts = (end_score < self.insert_below) & (confidence.min() < self.doubtful)
        copies = jnp.where(inserts, jnp.minimum(self.growth - 1, row.limit - canvas.end), 0)
        return canvas.repeat_mask(canvas.block.start + confidence.argmin(), copies)
