"""A table of fixed size that forgets its oldest entries, for drafters that search what they have seen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class Ring(NamedTuple):
    entries: Any  # a pytree of arrays with one row per slot
    stamps: Int[Array, " slots"]  # higher is newer; 0 is an empty slot

    @classmethod
    def empty(cls, slots: int, example: Any) -> "Ring":
        entries = jax.tree.map(lambda field: jnp.zeros((slots, *field.shape), field.dtype), example)
        return cls(entries, jnp.zeros(slots, jnp.int32))

    def add(self, entries: Any, wanted: Bool[Array, " n"]) -> "Ring":
        """With the wanted entries appended in their order."""
        size = len(self.stamps)
        stamps = self.stamps.max() + wanted.cumsum(dtype=jnp.int32)
        slots = jnp.where(wanted & (stamps > stamps[-1] - size), stamps % size, size)
        return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), self, Ring(entries, stamps))

    def newest(self, among: Bool[Array, " slots"]) -> tuple[Any, Bool[Array, ""]]:
        """The newest entry among those marked, and whether there is one."""
        stamp = jnp.where(among, self.stamps, 0).max()
        return jax.tree.map(lambda field: field[stamp % len(self.stamps)], self.entries), stamp > 0
