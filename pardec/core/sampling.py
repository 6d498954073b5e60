"""Turns logits into a token by the Gumbel-max trick, so that equal noise gives an equal token."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pardec.core.ranking import argmax, top_k


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Applies its stages in transformers' order. A stage that is None is left out of the program."""

    repetition_penalty: Float[Array, ""] | None = None
    temperature: Float[Array, ""] | None = None  # None is greedy
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})
    top_p: Float[Array, ""] | None = None
    min_p: Float[Array, ""] | None = None

    def __call__(self, logits: Float[Array, " V"], seen: Bool[Array, " V"], key: PRNGKeyArray) -> Int[Array, ""]:
        logits = self._scaled(logits, seen)
        if self.temperature is None:
            return argmax(logits)
        noisy = self._above_min_p(logits + jax.random.gumbel(key, logits.shape, logits.dtype), logits)
        return argmax(noisy) if self.top_p is None else _argmax_in_nucleus(noisy, logits, self.top_p)

    def probabilities(self, logits: Float[Array, " V"], seen: Bool[Array, " V"]) -> Float[Array, " V"]:
        logits = self._scaled(logits, seen)
        if self.temperature is None:
            return jax.nn.one_hot(argmax(logits), len(logits))
        kept = self._above_min_p(logits, logits)
        if self.top_p is not None:
            falling = -jnp.sort(-logits)
            inside = (jax.nn.softmax(falling).cumsum()[:-1] < self.top_p).sum()
            kept = jnp.where(logits >= falling[inside], kept, -jnp.inf)
        return jax.nn.softmax(kept)

    def favourites(
        self, logits: Float[Array, " V"], seen: Bool[Array, " V"], key: PRNGKeyArray, count: int
    ) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
        """The tokens that come nearest to being drawn with this noise, and how near, in the units of logits."""
        logits = self._scaled(logits, seen)
        if self.temperature is None:
            return top_k(logits, count)
        noisy = self._above_min_p(logits + jax.random.gumbel(key, logits.shape, logits.dtype), logits)
        best, tokens = top_k(noisy, count)
        if self.top_p is not None:
            likelier = jnp.where(logits > logits[tokens, None], jax.nn.softmax(logits), 0).sum(1)
            best = jnp.where(likelier < self.top_p, best, -jnp.inf)
        return best * self.temperature, tokens

    def penalised(self, logits: Float[Array, " V"], seen: Bool[Array, " V"]) -> Float[Array, " V"]:
        if (penalty := self.repetition_penalty) is None:
            return logits
        return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _scaled(self, logits: Float[Array, " V"], seen: Bool[Array, " V"]) -> Float[Array, " V"]:
        """Penalty, temperature and top-k. When sampling, the largest logit becomes 0."""
        logits = self.penalised(logits, seen)
        if self.temperature is not None:
            logits = (logits - logits.max()) / self.temperature
        if self.top_k is not None and self.top_k < len(logits):
            logits = jnp.where(logits >= top_k(logits, self.top_k)[0].min(), logits, -jnp.inf)
        return logits

    def _above_min_p(self, values: Float[Array, " V"], logits: Float[Array, " V"]) -> Float[Array, " V"]:
        """Cuts a copy, because top-p measures its mass before min-p."""
        return values if self.min_p is None else jnp.where(logits >= jnp.log(self.min_p), values, -jnp.inf)


def _argmax_in_nucleus(
    noisy: Float[Array, " V"], logits: Float[Array, " V"], top_p: Float[Array, ""]
) -> Int[Array, ""]:
    """Needs no sort: a winner outside the nucleus rules out all that are no likelier, and most first winners are in."""
    probabilities = jax.nn.softmax(logits)

    def outside(token: Array) -> Array:
        return jnp.where(logits > logits[token], probabilities, 0).sum() >= top_p

    def best_likelier(token: Array) -> Array:
        return argmax(jnp.where(logits > logits[token], noisy, -jnp.inf))

    return jax.lax.while_loop(outside, best_likelier, argmax(noisy))
