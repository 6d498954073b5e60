import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.api import Canvas, Model, Predictions, Row, option, top_k
from pardec.strategies.diffusion import CachedUnmasker
from pardec.strategies.options import POLICY_HELP

MAX_BLENDED = 32  # tokens of a nucleus; where more are likely, the entropy leaves their blend little weight


class Beliefs(NamedTuple):
    """The last pass's predictions for the open block."""

    logprobs: Float[Array, "W V"]
    tokens: Int[Array, "W K"]  # the likeliest
    weights: Float[Array, "W K"]  # of their embeddings; the mask's embedding has the rest
    passes: Int[Array, ""]  # over this block


@dataclasses.dataclass(frozen=True)
class Lrd(CachedUnmasker):
    """Blends each mask's embedding with its last prediction, and stops once those settle (LRD, arXiv 2510.11052).

    A mask's input is (1 - a) e[MASK] + a sum_v p(v) e[v] over the renormalised nucleus of p, where
    a = `blend` (1 - H(p) / log V). Unmasking starts once the mean KL(p_t || p_t-1) over the block's masks is below
    `refined`, and the whole block is unmasked once it is below `settled`.

    Example:
        >>> result = model.generate(prompt, pardec.Lrd(blend=0.15, block=32))
    """

    suits = ("diffusion", "encoder")

    policy: str = option("count:1", POLICY_HELP)
    order: Literal["confidence", "margin", "entropy", "random"] | None = option(
        "entropy", "Which masks are best: confidence, margin, entropy or random."
    )
    blend: float = option(0.15, "The weight of a certain prediction against the mask.", low=0, high=1)
    nucleus: float = option(0.9, "The probability of the tokens that are blended.", low=1e-6, high=1)
    refinements: int = option(20, "Passes at most before a block's first token is unmasked.", low=0, high=1000)
    refined: float = option(0.1, "Unmasking starts when predictions move by less than this mean KL divergence.", low=0)
    settled: float = option(0.1, "Below this divergence, a begun block is unmasked whole; 0 is never.", low=0)

    def start(self, rows: Row) -> Canvas:
        blocks = (len(rows.done), self.block_size(rows))
        blended = min(MAX_BLENDED, rows.vocab_size)
        beliefs = Beliefs(
            logprobs=jnp.zeros((*blocks, rows.vocab_size)),
            tokens=jnp.zeros((*blocks, blended), jnp.int32),
            weights=jnp.zeros((*blocks, blended)),
            passes=jnp.zeros_like(rows.length),
        )
        return super().start(rows)._replace(extra=beliefs)

    def inputs(self, canvas: Canvas, rows: Row, model: Model) -> Float[Array, "B S E"]:
        beliefs = canvas.extra
        batch_size = len(rows.done)
        positions = canvas.block.start[:, None] + jnp.arange(self.block_size(rows))
        is_blended = jax.vmap(Canvas.is_masked)(canvas, positions) & ~canvas.block.is_new[:, None]
        weights = jnp.where(is_blended[..., None], beliefs.weights, 0)

        token_embeddings = model.embed(beliefs.tokens.reshape(batch_size, -1)).reshape(*beliefs.tokens.shape, -1)
        mask_embedding = model.embed(jnp.full((batch_size, 1), rows.masking.token))
        shifts = (weights[..., None] * (token_embeddings - mask_embedding[:, None])).sum(2)
        embeddings = model.embed(super().inputs(canvas, rows, model))
        return embeddings.at[jnp.arange(batch_size)[:, None], positions].add(shifts, mode="drop")

    def advance(self, canvas: Canvas, row: Row, logits: Float[Array, "W V"], masked: Bool[Array, " W"]) -> Canvas:
        seen = self.predictions(canvas, row, logits, masked)
        logprobs = jax.nn.log_softmax(logits).clip(-1e4)
        divergences = (jnp.exp(logprobs) * (logprobs - canvas.extra.logprobs)).sum(-1).clip(0)
        is_comparable = ~canvas.block.is_new & masked.any()
        divergence = jnp.where(is_comparable, jnp.where(masked, divergences, 0).sum() / masked.sum(), jnp.inf)
        passes = jnp.where(canvas.block.is_new, 0, canvas.extra.passes) + 1

        has_begun = canvas.block.rounds > 0
        refines = ~has_begun & (divergence >= self.refined) & (passes <= self.refinements)
        has_settled = has_begun & (divergence < self.settled)
        canvas = canvas._replace(extra=())
        by_policy = self.unmask(canvas, row, seen)
        all_at_once = canvas.unmask(masked, seen.tokens, seen.confidence).close_block()
        unmasked = jax.lax.cond(has_settled, lambda: all_at_once, lambda: by_policy)
        advanced = jax.lax.cond(refines, lambda: canvas, lambda: unmasked)
        return advanced._replace(extra=self._beliefs(logprobs, seen, passes))

    def _beliefs(self, logprobs: Float[Array, "W V"], seen: Predictions, passes: Int[Array, ""]) -> Beliefs:
        """Returns the tokens of each mask's nucleus, with their weights in the next pass's input."""
        vocab_size = logprobs.shape[1]
        best, tokens = top_k(logprobs, min(MAX_BLENDED, vocab_size))
        probabilities = jnp.exp(best)
        in_nucleus = probabilities.cumsum(1) - probabilities < self.nucleus
        probabilities = jnp.where(in_nucleus, probabilities, 0)
        # A token that is re-masked now comes back as a plain mask.
        blend = jnp.where(seen.masked, self.blend * (1 - seen.entropy / math.log(vocab_size)), 0)
        return Beliefs(logprobs, tokens, probabilities * (blend / probabilities.sum(1))[:, None], passes)
