"""A logit processor with a state: it closes a reasoning model's <think> once that has used up a budget of tokens."""

from dataclasses import dataclass

import jax.numpy as jnp

import pardec

OUTSIDE = -1


@dataclass(frozen=True)
class ThinkingBudget(pardec.Processor):
    """Allows at most `budget` tokens between the tokens `opening` and `closing`."""

    opening: int
    closing: int
    budget: int = 256

    def init(self, row):
        """The state counts the tokens of the open thought. A chat template may have opened one in the prompt."""
        positions = jnp.arange(len(row.tokens))
        prompt = row.at(positions)
        last_opening = jnp.where(prompt == self.opening, positions, -1).max()
        last_closing = jnp.where(prompt == self.closing, positions, -1).max()
        return jnp.where(last_opening > last_closing, row.length - 1 - last_opening, OUTSIDE)

    def advance(self, spent, token):
        is_inside = (spent != OUTSIDE) | (token == self.opening)
        return jnp.where(is_inside & (token != self.closing), spent + 1, OUTSIDE)

    def apply(self, spent, logits, row, position):
        is_closing = jnp.arange(row.vocab_size) == self.closing
        return jnp.where(spent >= self.budget, jnp.where(is_closing, 0.0, -jnp.inf), logits)
