import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.api import MAX_NODES, Cache, DraftModel, Masking, Model, Resource, Row, Span, Step, Strategy, option


class Judging(NamedTuple):
    cache: Cache
    passes: Int[Array, " B"]


@dataclasses.dataclass(frozen=True)
class Apd(Strategy):
    """A diffusion model drafts from left to right, and a small --draft model judges (arXiv 2506.00413)."""

    guarantee = "lossy"
    suits = ("diffusion",)

    trust: float = option(0.7, "The diffusion model's weight against the judge; 1 accepts everything.", low=0, high=1)
    masks: int = option(100, "Masks after the text.", low=1, high=MAX_NODES)
    recomputed: int | None = option(
        16, "Older tokens than this many come from an approximate cache; none feeds them all.", low=1
    )

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (DraftModel(),)

    def prefills(self, masking: Masking) -> bool:
        return False

    def start(self, rows: Row) -> Judging:
        return Judging(rows.resources[DraftModel()].prefill(rows).cache, jnp.zeros_like(rows.length))

    def step(self, state: Judging, rows: Row, model: Model, cache: Cache) -> Step:
        everywhere = jnp.arange(whole := rows.tokens.shape[1])
        positions = rows.length[:, None] + jnp.arange(self.masks, dtype=jnp.int32)
        inputs = jnp.where(everywhere < rows.length[:, None], rows.tokens, rows.masking.token)
        old = None if self.recomputed is None else everywhere < rows.length[:, None] - self.recomputed
        stop = jnp.minimum(rows.length + self.masks, rows.limit)
        span = Span(cache.length, stop, jnp.zeros_like(inputs), cache.length, old)
        widths = (whole,) if self.recomputed is None else (2 * self.recomputed + self.masks, whole)
        logits, drafted, cache = span.predict(model, cache, rows, inputs, widths, positions, positions >= 0)

        rows = rows.with_fresh_noise(rows.length)
        tokens = rows.sample_each(logits, positions)
        verifier = rows.resources[DraftModel()]
        judged = drafted & (positions <= verifier.context)
        chain = jnp.column_stack([rows.root, tokens[:, :-1]])
        hidden, judge = verifier(chain, positions - 1, jnp.tri(self.masks, dtype=bool) & judged[..., None], state.cache)
        agreed = jax.vmap(self._agrees)(rows, logits, verifier.logits(hidden, judged), tokens) & judged
        kept = agreed.at[:, 0].set(True).cumprod(1).astype(bool)

        passes = state.passes + 1
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None], 2)[..., 0]
        return Step(
            tokens,
            kept.sum(1),
            cache,
            Judging(judge.commit(kept & judged), passes),
            logprobs,
            unmasked_in=jnp.broadcast_to(passes[:, None], tokens.shape),
            draft_passes=judged.any(1).astype(jnp.int32),
        )

    def _agrees(
        self, row: Row, drafted: Float[Array, "W V"], judged: Float[Array, "W V"], tokens: Int[Array, " W"]
    ) -> Bool[Array, " W"]:
        """Whether the product of both laws gives the same token from the same noise."""
        mixed = self.trust * drafted.clip(-1e9) + (1 - self.trust) * judged
        return jax.vmap(row.sample)(mixed, row.length + jnp.arange(len(tokens))) == tokens
