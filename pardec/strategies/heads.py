"""What the drafters with a trained head share."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.ranking import top_k
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State
from pardec.drafting.drafter import Drafter, Outcome
from pardec.models.heads.head import Head


@dataclasses.dataclass(frozen=True)
class HeadDrafter(Drafter):
    """Drafts with `self.head`, which the objective of the same name has trained.

    Unless `init` and `absorb` say otherwise, the state is the hidden state from which the model predicted the root.
    """

    head_kind: ClassVar[str | None] = None  # the objective's name, where it is not this strategy's own

    def head_names(self) -> tuple[str, ...]:
        return (self.head_kind or self.name,)

    @property
    def head(self) -> Head:
        return self.given(self.head_names()[0])

    def init(self, row: Row) -> State:
        return jnp.zeros(self.head.sizes["width"])

    def absorb(self, state: State, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> State:
        """Learns of the positions that have become part of the text, in the prompt or after a pass."""
        return newest(state, seen.hidden, final)

    def observe(self, state: State, row: Row, chunk: Chunk) -> State:
        return self.absorb(state, row, chunk, chunk.valid)

    def update(self, state: State, row: Row, outcome: Outcome) -> State:
        return self.absorb(state, row, outcome, outcome.accepted)

    def likeliest(
        self, logits: Float[Array, "*rows W"], count: int
    ) -> tuple[Int[Array, "*rows k"], Float[Array, "*rows k"]]:
        """The head's best guesses as the model's tokens, and their probabilities."""
        best, places = top_k(logits, min(count, logits.shape[-1]))
        return self.head.vocabulary[places], jnp.exp(best - jax.nn.logsumexp(logits, -1, keepdims=True))


def newest(old: Any, values: Float[Array, "T E"], final: Bool[Array, " T"]) -> Float[Array, " E"]:
    return jnp.where(final.any(), values[final.cumsum().argmax()], old)
