"""A logit processor whose state depends on every token of the output, and on their order."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.core.processors import Logits, Processor
from pardec.core.row import Row

MODULUS = 1009
PERIOD = 7


@dataclasses.dataclass(frozen=True)
class Checksum(Processor):
    """Subtracts `penalty` from every seventh logit. A checksum of the output so far says from which."""

    penalty: float

    def init(self, row: Row) -> Int[Array, ""]:
        return row.prompt_length % MODULUS

    def advance(self, state: Int[Array, ""], token: Int[Array, ""]) -> Int[Array, ""]:
        return (31 * state + token + 1) % MODULUS

    def apply(self, state: Int[Array, ""], logits: Logits, row: Row, position: Int[Array, ""]) -> Logits:
        return logits - self.penalty * ((jnp.arange(len(logits)) + state + position) % PERIOD == 0)
