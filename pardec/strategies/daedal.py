import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import option
from pardec.core.row import HOLE, Row
from pardec.strategies.diffusion import Diffusion
from pardec.unmasking.canvas import Canvas, either
from pardec.unmasking.policies import Predictions


@dataclasses.dataclass(frozen=True)
class Daedal(Diffusion):
    """Starts with a short canvas, and grows it where the model lacks room (Li et al. 2025, arXiv 2508.00819)."""

    suits = ("diffusion",)

    cache: Any = dataclasses.field(default="none", init=False)  # growing moves positions
    cut_at_end: bool = dataclasses.field(default=False, init=False)
    initial: int = option(64, "Masks to start with.", low=1)
    growth: int = option(8, "Masks that are appended, or that replace one.", low=2)
    end_window: int = option(32, "The end score is the mean confidence of this many last end tokens.", low=1)
    grow_below: float = option(0.5, "Nothing is unmasked until the end score reaches this.", low=0, high=1)
    insert_below: float = option(0.9, "Below this end score, a doubtful mask is replaced by several.", low=0, high=1)
    doubtful: float = option(0.1, "The confidence below which a mask is doubtful.", low=0, high=1)

    def start(self, rows: Row) -> Canvas:
        """The notes say whether the first stage still lasts."""
        end = jnp.minimum(rows.length + self.initial, rows.limit)
        return super().start(rows)._replace(end=end, notes=jnp.ones_like(rows.done))

    def window(self, row: Row) -> int:
        return max(self.block_size(row), row.tokens.shape[-1])

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        seen = self.predictions(canvas, row, logits, masked)
        ends = row.is_end(seen.tokens) & (canvas.block.start + jnp.arange(len(masked)) < canvas.end)
        end_score = (seen.confidence * ends * (ends[::-1].cumsum()[::-1] <= self.end_window)).sum() / self.end_window
        appends = canvas.notes & (end_score < self.grow_below) & (canvas.end < row.limit)

        unmasked = self._with_insertion(self.unmask(canvas, row, seen), row, seen, end_score)
        canvas = either(appends, canvas, unmasked)
        is_full = ~canvas.is_masked(canvas.positions).any()  # and unless the row has ended, it needs more
        return canvas._replace(
            end=jnp.minimum(canvas.end + self.growth * (appends | is_full), row.limit), notes=appends
        )

    def _with_insertion(self, canvas: Canvas, row: Row, window: Predictions, end_score: Float[Array, ""]) -> Canvas:
        seen = window.first(self.block_size(row))
        remaining = jnp.where(canvas.is_masked(canvas.block.start + jnp.arange(len(seen.masked))), seen.confidence, 1)
        inserts = (end_score < self.insert_below) & (remaining.min() < self.doubtful)
        added: Int[Array, ""] = inserts * jnp.minimum(self.growth - 1, row.limit - canvas.end)
        # Every new position is a copy of the doubtful mask.
        worst, positions = canvas.block.start + remaining.argmin(), canvas.positions
        sources = jnp.where(positions > worst, jnp.maximum(positions - added, worst), positions)
        tokens = jnp.where(positions < canvas.end + added, canvas.tokens[sources], HOLE)
        logprobs, unmasked_in = canvas.logprobs[sources], canvas.unmasked_in[sources]
        return canvas._replace(tokens=tokens, logprobs=logprobs, unmasked_in=unmasked_in, end=canvas.end + added)
