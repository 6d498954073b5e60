"""One sequence being decoded: what a strategy may know about it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from pardec.core.sampling import Sampler
from pardec.models.masking import Masking

HOLE = -1  # in place of a token that is not decided yet


def _also_batched(method: Callable[..., Any]) -> Callable[..., Any]:
    """On a batch, maps the method over the rows and over the leading axis of its arguments."""

    @functools.wraps(method)
    def mapped(row: "Row", *arguments: Any, **named: Any) -> Any:
        return (jax.vmap(method) if row.length.ndim else method)(row, *arguments, **named)

    return mapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """A drafter gets one row. A batch is the same class with a leading axis on every array and argument."""

    tokens: Int[Array, " S"]  # the prompt and then the output; meaningless from `length` on
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]
    limit: Int[Array, ""]  # the length at which decoding stops
    end_tokens: Int[Array, " ends"]
    done: Bool[Array, ""]
    key: PRNGKeyArray  # from the seed and the prompt's index
    sampler: Sampler
    vocab_size: int = dataclasses.field(metadata={"static": True})
    masking: Masking = dataclasses.field(default=Masking(), metadata={"static": True})

    @property
    @_also_batched
    def root(self) -> Int[Array, ""]:
        """The newest token. It is not yet in the cache, and every pass starts from it."""
        return self.tokens[self.length - 1]

    @_also_batched
    def at(self, positions: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The tokens at those positions, and -1 outside the sequence."""
        return jnp.where((positions >= 0) & (positions < self.length), self.tokens[positions], -1)

    @_also_batched
    def sample(self, logits: Float[Array, " V"], position: Int[Array, ""]) -> Int[Array, ""]:
        """The token that plain decoding would put at `position`, given these logits.

        The noise depends on the position alone, so every strategy draws the same token, and a guess
        drawn from similar logits is likely to be right.
        """
        return self.sampler(logits, self._seen(), jax.random.fold_in(self.key, position))

    def favourites(
        self, logits: Float[Array, " V"], position: Int[Array, ""], count: int
    ) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
        """Of one row: the tokens that `sample` comes nearest to drawing, after their logits with its noise."""
        return self.sampler.favourites(logits, self._seen(), jax.random.fold_in(self.key, position), count)

    @_also_batched
    def sample_each(self, logits: Float[Array, "N V"], positions: Int[Array, " N"]) -> Int[Array, " N"]:
        return jax.vmap(self.sample)(logits, positions)

    @_also_batched
    def is_end(self, tokens: Int[Array, " N"]) -> Bool[Array, " N"]:
        return (tokens[:, None] == self.end_tokens).any(1) & (tokens != HOLE)

    @_also_batched
    def probabilities(self, logits: Float[Array, " V"]) -> Float[Array, " V"]:
        """The law that `sample` draws from: after penalty, temperature and filters, and one-hot when greedy."""
        return self.sampler.probabilities(logits, self._seen())

    @_also_batched
    def penalised(self, logits: Float[Array, " V"]) -> Float[Array, " V"]:
        """After the repetition penalty alone."""
        return self.sampler.penalised(logits, self._seen())

    @_also_batched
    def append(self, tokens: Int[Array, " N"], count: Int[Array, ""] | int) -> Self:
        """With the first `count` of `tokens` added."""
        slots = self.length + jnp.arange(len(tokens))
        return dataclasses.replace(
            self, tokens=self.tokens.at[slots].set(tokens, mode="drop"), length=self.length + count
        )

    @_also_batched
    def with_fresh_noise(self, number: Int[Array, ""]) -> Self:
        """For draws that must owe nothing to plain decoding's, nor to those under another `number`."""
        beyond_positions = jax.random.fold_in(self.key, 2**32 - 1)
        return dataclasses.replace(self, key=jax.random.fold_in(beyond_positions, number))

    def _seen(self) -> Bool[Array, " V"]:
        known = jnp.where(
            (jnp.arange(len(self.tokens)) < self.length) & (self.tokens >= 0), self.tokens, self.vocab_size
        )
        return jnp.zeros(self.vocab_size, bool).at[known].set(True, mode="drop")
