import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.api import (
    HOLE,
    IMPOSSIBLE,
    MAX_NODES,
    Cache,
    DraftModel,
    Masking,
    Model,
    Resource,
    Row,
    Span,
    Step,
    Strategy,
    option,
)


class ApdState(NamedTuple):
    """What `Apd` carries from step to step."""

    verifier_cache: Cache  # the KV cache of the small model
    given: Int[Array, "B S"]  # the prompt and any template, with HOLE elsewhere
    passes: Int[Array, " B"]


@dataclasses.dataclass(frozen=True)
class Apd(Strategy):
    """A diffusion model drafts from left to right, and a small --draft model verifies (APD, arXiv 2506.00413).

    With Gumbel noise g, the diffusion model p drafts x_i = argmax(log p_i + g_i) for all masks at once. The first
    draft token is always accepted, and each later one while x_i = argmax(R log p_i + (1 - R) log q_i + g_i), where
    q_i is the small autoregressive model's distribution after x_<i, and R is `trust`.

    Example:
        >>> model = pardec.load(diffusion_model, draft=small_model)
        >>> result = model.generate(prompt, pardec.Apd(trust=0.7))
    """

    guarantee = "lossy"
    suits = ("diffusion",)

    trust: float = option(
        0.7, "The diffusion model's weight against the small model; 1 accepts everything.", low=0, high=1
    )
    masks: int = option(100, "Masks after the text.", low=1, high=MAX_NODES)
    recomputed: int | None = option(
        16, "Older tokens than this many come from an approximate KV cache; none recomputes them all.", low=1
    )

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (DraftModel(),)

    def check_template(self) -> None:
        """Accepts a template, whose tokens take the place of draft tokens."""

    def prefills(self, masking: Masking) -> bool:
        return False

    def start(self, rows: Row) -> ApdState:
        verifier_cache = rows.resources[DraftModel()].prefill(rows).cache
        return ApdState(verifier_cache, given=rows.tokens, passes=jnp.zeros_like(rows.length))

    def step(self, state: ApdState, rows: Row, model: Model, cache: Cache) -> Step:
        positions = rows.length[:, None] + jnp.arange(self.masks, dtype=jnp.int32)
        logits, predicted, cache = self._predict(state, rows, model, cache, positions)
        rows = rows.with_fresh_noise(rows.length)
        given = jnp.take_along_axis(state.given, positions, 1, mode="clip")
        is_mask = given == HOLE
        tokens = jnp.where(is_mask, rows.sample_each(logits, positions), given)

        verifier = rows.resources[DraftModel()]
        verified = predicted & (positions <= verifier.context)
        chain = jnp.column_stack([rows.root, tokens[:, :-1]])
        causal = jnp.tri(self.masks, dtype=bool) & verified[..., None]
        hidden, verifier_cache = verifier(chain, positions - 1, causal, state.verifier_cache)
        product = self.trust * logits.clip(IMPOSSIBLE) + (1 - self.trust) * verifier.logits(hidden, verified)
        agrees = verified & (rows.sample_each(product, positions) == tokens)
        is_first_mask = is_mask.cumsum(1) == 1
        accepted = (agrees | is_first_mask | ~is_mask).cumprod(1).astype(bool)

        passes = state.passes + 1
        logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None], 2)[..., 0]
        return Step(
            tokens=tokens,
            counts=accepted.sum(1),
            cache=cache,
            state=ApdState(verifier_cache.commit(accepted & verified), state.given, passes),
            logprobs=jnp.where(is_mask, logprobs, 0),
            unmasked_in=jnp.where(is_mask, passes[:, None], 0),
            draft_passes=verified.any(1).astype(jnp.int32),
        )

    def _predict(
        self, state: ApdState, rows: Row, model: Model, cache: Cache, positions: Int[Array, "B W"]
    ) -> tuple[Float[Array, "B W V"], Bool[Array, "B W"], Cache]:
        """Runs the diffusion model on the text that is not cached and on the masks after it, as `Span.predict` does."""
        capacity = rows.tokens.shape[1]
        ages = rows.length[:, None] - jnp.arange(capacity)
        canvas = jnp.where(ages > 0, rows.tokens, state.given)
        inputs = jnp.where(canvas == HOLE, rows.masking.token, canvas)
        span = Span(
            start=cache.length,
            stop=jnp.minimum(rows.length + self.masks, rows.limit),
            segments=jnp.zeros_like(inputs),
            reused=cache.length,
            stored=None if self.recomputed is None else ages > self.recomputed,
        )
        widths = (capacity,) if self.recomputed is None else (2 * self.recomputed + self.masks, capacity)
        return span.predict(model, cache, rows, inputs, widths, positions, jnp.ones_like(positions, bool))
