"""Bayesian optimisation over sets of one size, with a Gaussian process on their Hamming distances."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

CANDIDATES = 256
KAPPA = 2.5
NOISE = 0.01
REMEMBERED = 128  # trials


def largest(values: Float[Array, "*rows P"], count: int | Int[Array, ""]) -> Bool[Array, "*rows P"]:
    return (-values).argsort(-1, stable=True).argsort(-1) < count


class Search(NamedTuple):
    best: Bool[Array, "*B P"]
    best_score: Float[Array, "*B"]
    trials: Int[Array, "*B"]
    failures: Int[Array, "*B"]  # since the last gain
    tried: Bool[Array, "*B n P"]
    scores: Float[Array, "*B n"]  # NaN is no trial

    @classmethod
    def starting_at(cls, first: Bool[Array, " P"]) -> "Search":
        tried = jnp.zeros((REMEMBERED, len(first)), bool)
        return cls(first, jnp.float32(0), jnp.int32(0), jnp.int32(0), tried, jnp.full(REMEMBERED, jnp.nan))

    def noted(self, tried: Bool[Array, " P"], score: Float[Array, ""]) -> "Search":
        wins = score > self.best_score
        return Search(
            best=jnp.where(wins, tried, self.best),
            best_score=jnp.maximum(score, self.best_score),
            trials=self.trials + 1,
            failures=jnp.where(wins, 0, self.failures + 1),
            tried=self.tried.at[self.trials % REMEMBERED].set(tried),
            scores=self.scores.at[self.trials % REMEMBERED].set(score),
        )

    def most_promising(self, key: PRNGKeyArray) -> Bool[Array, " P"]:
        """Returns the set with the highest upper confidence bound, among some near the best."""

        def kernel(sets: Array) -> Array:
            return jnp.exp(-4 * (sets[:, None] != self.tried).mean(2)) * is_known

        is_known = ~jnp.isnan(self.scores)
        targets = jnp.where(is_known, (self.scores - jnp.nanmean(self.scores)) / (jnp.nanstd(self.scores) + 1e-6), 0)
        noise = jax.random.uniform(key, (CANDIDATES, len(self.best))) * jnp.linspace(1.1, 4, CANDIDATES)[:, None]
        candidates = largest(self.best + noise, self.best.sum())
        covariances = kernel(candidates)
        gram = kernel(self.tried) * is_known[:, None] + NOISE * jnp.eye(len(self.tried))
        weights = jnp.linalg.solve(gram, covariances.T).T
        deviations = jnp.sqrt((1 - (weights * covariances).sum(1)).clip(0))
        return candidates[(weights @ targets + KAPPA * deviations).argmax()]
