"""A table of fixed size that forgets its oldest entries, for drafters that search what they have seen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pardec.api import top_k


class Ring(NamedTuple):
    entries: Any  # a pytree of arrays with one row per slot
    stamps: Int[Array, " slots"]  # higher is newer; 0 is an empty slot

    @classmethod
    def empty(cls, slots: int, example: Any) -> "Ring":
        entries = jax.tree.map(lambda field: jnp.zeros((slots, *field.shape), field.dtype), example)
        return cls(entries, jnp.zeros(slots, jnp.int32))

    def add(self, entries: Any, wanted: Bool[Array, " n"]) -> "Ring":
        """Returns the ring with the wanted entries appended in their order."""
        size = len(self.stamps)
        stamps = self.stamps.max() + wanted.cumsum(dtype=jnp.int32)
        slots = jnp.where(wanted & (stamps > stamps[-1] - size), stamps % size, size)
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self, Ring(entries, stamps))

    def best(self, merits: Int[Array, " slots"], count: int) -> tuple[Any, Int[Array, " count"]]:
        """Returns the entries of highest merit (0 to 7; 0 for an empty slot), newest first, and their merits."""
        size = len(self.stamps)
        merits = jnp.where(self.stamps > 0, merits, 0).astype(jnp.int32)
        # As floats, which XLA ranks without sorting; they are exact up to 2^24.
        slots = top_k((merits * size + self.stamps - self.stamps.max()).astype(jnp.float32), count)[1]
        return jax.tree.map(lambda field: field[slots], self.entries), merits[slots]
