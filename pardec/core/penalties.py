"""The built-in logit processors: penalties, bans and a minimum length."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pardec.core.processors import Logits, Processor
from pardec.core.row import Row


@dataclasses.dataclass(frozen=True)
class RepetitionPenalty(Processor):
    """Divides the positive logits of all tokens in prompt and output, and multiplies the negative ones (CTRL)."""

    left_to_right = False

    penalty: float

    def apply(self, state: Any, logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        seen = jnp.zeros(row.vocab_size, bool).at[_tokens_from(0, row)].set(True, mode="drop")
        return jnp.where(seen, jnp.where(logits > 0, logits / self.penalty, logits * self.penalty), logits)


@dataclasses.dataclass(frozen=True)
class CountPenalty(Processor):
    """Subtracts `presence + frequency * n` from the logit of a token that the output holds n > 0 times."""

    left_to_right = False

    presence: float
    frequency: float

    def apply(self, state: Any, logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        counts = jnp.zeros(row.vocab_size).at[_tokens_from(row.prompt_length, row)].add(1, mode="drop")
        return logits - self.presence * (counts > 0) - self.frequency * counts


@dataclasses.dataclass(frozen=True)
class Ban(Processor):
    """Forbids some tokens everywhere."""

    left_to_right = False

    tokens: Int[np.ndarray, " n"]

    def apply(self, state: Any, logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        return logits.at[self.tokens].set(-jnp.inf)


@dataclasses.dataclass(frozen=True)
class MinNewTokens(Processor):
    """Forbids the end tokens among the first `count` tokens of the output."""

    left_to_right = False

    count: np.int32

    def apply(self, state: Any, logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        is_end: Bool[Array, " V"] = row.is_end(jnp.arange(row.vocab_size))
        return jnp.where(is_end & (position - row.prompt_length < self.count), -jnp.inf, logits)


def _tokens_from(start: Int[Array, ""] | int, row: Row) -> Int[Array, " S"]:
    """Returns the row's known tokens from `start` on, and an id beyond the vocabulary elsewhere."""
    positions = jnp.arange(len(row.tokens))
    is_known = (positions >= start) & (positions < row.length) & (row.tokens >= 0)
    return jnp.where(is_known, row.tokens, row.vocab_size)
