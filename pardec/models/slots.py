"""The scratch cache of a growing draft tree: each pass puts its tokens into slots, and may see any earlier slot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from pardec.kernels.operands import Tokens
from pardec.models.cache import Cache, Pending


class Slots(NamedTuple):
    """Where the T tokens of a pass lie among the M slots of a scratch cache."""

    of_token: Int[Array, "B T"]  # negative for padding
    is_new: Bool[Array, "B M"]  # whether a token of this pass goes into the slot
    token: Int[Array, "B M"]  # which one does
    tokens: Tokens  # the positions and the mask of all slots, of which only the new ones are live

    @classmethod
    def of(
        cls,
        slots: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        sees: Bool[Array, "B T M"],
        earlier_positions: Int[Array, "B M"],
    ) -> "Slots":
        holds = slots[:, None] == jnp.arange(sees.shape[2])[:, None]
        placed = cls(slots, holds.any(2), holds.argmax(2), Tokens(positions, sees))
        return placed._replace(tokens=Tokens(placed.scatter(positions, earlier_positions), placed.scatter(sees, False)))

    def scatter(self, new: Shaped[Array, "B T ..."], old: Any) -> Shaped[Array, "B M ..."]:
        """Returns `old` with the new tokens' values in their slots."""
        return select(self.is_new, new[jnp.arange(len(new))[:, None], self.token], old)

    def gather(self, values: Shaped[Array, "B M ..."]) -> Shaped[Array, "B T ..."]:
        """Returns the values in the new tokens' slots."""
        return values[jnp.arange(len(values))[:, None], self.of_token]

    def extended(self, scratch: Pending, new: Pending) -> Pending:
        """Returns the scratch cache with the entries of this pass in their slots."""
        entries = jax.tree.map(jax.vmap(self.scatter), new.entries, scratch.entries)
        return Pending(entries, self.tokens.positions, self.scatter(new.witness, scratch.witness))


def empty_scratch(cache: Cache, slots: int) -> Pending:
    """Returns a scratch cache with that many slots for each row of a KV cache."""
    shape = (len(cache.length), slots)
    entries = tuple(stack.empty_entries(slots) for stack in cache.stacks)
    return Pending(entries, jnp.zeros(shape, jnp.int32), jnp.zeros(shape))


def select(flags: Bool[Array, "*leading"], new: Array, old: Any) -> Array:
    """Acts like `jnp.where`, with flags for the leading axes."""
    return jnp.where(flags.reshape(flags.shape + (1,) * (new.ndim - flags.ndim)), new, old)
