import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.model import Model
from pardec.core.options import option
from pardec.core.ranking import top_k
from pardec.core.row import Row
from pardec.strategies.diffusion import Diffusion
from pardec.unmasking.canvas import Canvas, either
from pardec.unmasking.unmasker import POLICY_HELP

BLENDED = 32  # tokens of a nucleus at most; where more are likely, the entropy leaves their blend little weight


class Beliefs(NamedTuple):
    """The last pass's predictions for the block."""

    logs: Float[Array, "W V"]
    tokens: Int[Array, "W BLENDED"]
    weights: Float[Array, "W BLENDED"]  # of their embeddings; the mask's has the rest
    passes: Int[Array, ""]  # over this block


@dataclasses.dataclass(frozen=True)
class Lrd(Diffusion):
    """Feeds each mask blended with its last prediction, and stops once those settle (arXiv 2510.11052)."""

    suits = ("diffusion", "encoder")

    policy: str = option("count:1", POLICY_HELP)
    order: Literal["confidence", "margin", "entropy", "random"] | None = option(
        "entropy", "Which masks are best: confidence, margin, entropy or random."
    )
    cut_at_end: Any = dataclasses.field(default=False, init=False)
    blend: float = option(0.15, "The weight of a certain prediction against the mask.", low=0, high=1)
    nucleus: float = option(0.9, "The probability of the tokens that are blended.", low=1e-6, high=1)
    refinements: int = option(20, "Passes at most before a block's first token is unmasked.", low=0, high=1000)
    refined: float = option(0.1, "Unmasking starts when predictions move by less than this mean KL divergence.", low=0)
    settled: float = option(0.1, "After that, below this, the whole block is unmasked; 0 is never.", low=0)

    def start(self, rows: Row) -> Canvas:
        shape = (len(rows.done), self.block_size(rows))
        few = (*shape, min(BLENDED, rows.vocab_size))
        logs, passes = jnp.zeros((*shape, rows.vocab_size)), jnp.zeros_like(rows.length)
        return super().start(rows)._replace(notes=Beliefs(logs, jnp.zeros(few, jnp.int32), jnp.zeros(few), passes))

    def inputs(self, canvas: Canvas, rows: Row, model: Model) -> Float[Array, "B S E"]:
        beliefs, embedded = canvas.notes, model.embed(super().inputs(canvas, rows, model))
        positions = canvas.block.start[:, None] + jnp.arange(self.block_size(rows))
        is_soft = jax.vmap(Canvas.is_masked)(canvas, positions) & ~canvas.block.is_new[:, None]
        likely = model.embed(beliefs.tokens.reshape(len(positions), -1)).reshape(*beliefs.tokens.shape, -1)
        towards = likely - model.embed(jnp.full((len(positions), 1), rows.masking.token))[:, None]
        shifts = ((beliefs.weights * is_soft[..., None])[..., None] * towards).sum(2)
        return embedded.at[jnp.arange(len(positions))[:, None], positions].add(shifts, mode="drop")

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        seen, logs = self.predictions(canvas, row, logits, masked), jax.nn.log_softmax(logits).clip(-1e4)
        divergences = (jnp.exp(logs) * (logs - canvas.notes.logs)).sum(-1).clip(0)
        moved = jnp.where(canvas.block.is_new, jnp.inf, (divergences * masked).sum() / masked.sum())
        passes, has_begun = jnp.where(canvas.block.is_new, 0, canvas.notes.passes) + 1, canvas.block.rounds > 0

        refines = ~has_begun & (moved >= self.refined) & (passes <= self.refinements)
        canvas = canvas._replace(notes=())
        whole = canvas.unmask(masked, seen.tokens, seen.confidence)
        unmasked = either(has_begun & (moved < self.settled), whole, self.unmask(canvas, row, seen))
        canvas = either(refines, canvas, unmasked)

        best, tokens = top_k(logs, min(BLENDED, row.vocab_size))
        chances = jnp.exp(best)
        chances *= chances.cumsum(1) - chances < self.nucleus
        trust = self.blend * (1 - seen.entropy / math.log(row.vocab_size))
        return canvas._replace(notes=Beliefs(logs, tokens, chances * (trust / chances.sum(1))[:, None], passes))
