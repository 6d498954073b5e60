"""The key-value cache. A pass only reads it; `commit` then keeps any subset of that pass's tokens."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import require_shapes
from pardec.kernels.mesh import BY_ROW, CACHED_HEADS, constrain
from pardec.kernels.operands import Past
from pardec.kernels.xla import Kernels
from pardec.models.config import ModelConfig


class Pending(NamedTuple):
    """What the last pass computed for its new tokens, per layer."""

    keys: tuple[Float[Array, "B T G D"], ...]
    values: tuple[Float[Array, "B T G D"], ...]
    positions: Int[Array, "B T"]
    witness: Float[Array, "B T"]  # any value that was computed after the last layer read its cache
    layer_inputs: tuple[Float[Array, "B T E"], ...] = ()  # the residual stream; what nobody reads is not kept


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    # One array per layer: slicing a stacked one would copy it.
    keys: tuple[Float[Array, "B G S D"], ...]
    values: tuple[Float[Array, "B G S D"], ...]
    positions: Int[Array, "B S"]
    length: Int[Array, " B"]
    pending: Pending | None
    kernels: Kernels = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, config: ModelConfig, kernels: Kernels, batch: int, capacity: int) -> Self:
        def zeros() -> tuple[Array, ...]:
            return tuple(
                jnp.zeros((batch, config.kv_heads, capacity, config.head_size), kernels.dtype) for _ in config.layers
            )

        return cls(
            zeros(), zeros(), jnp.zeros((batch, capacity), jnp.int32), jnp.zeros(batch, jnp.int32), None, kernels
        )

    def laid_out(self) -> Self:
        """Split over the mesh as the kernels take it."""
        keys, values = constrain(self.kernels.mesh, (self.keys, self.values), CACHED_HEADS)
        positions, length = constrain(self.kernels.mesh, (self.positions, self.length), BY_ROW)
        return dataclasses.replace(self, keys=keys, values=values, positions=positions, length=length)

    def layer(self, index: int) -> Past:
        return Past(self.keys[index], self.values[index], self.positions, self.length)

    @property
    def layer_inputs(self) -> tuple[Float[Array, "B T E"], ...]:
        """What entered each layer in the last pass, until that is committed."""
        return () if self.pending is None else self.pending.layer_inputs

    def with_pending(self, pending: Pending) -> Self:
        return dataclasses.replace(self, pending=pending)

    def commit(self, keep: Bool[Array, "B T"]) -> Self:
        """Appends the last pass's tokens that `keep` marks, in their order, and forgets the others."""
        if self.pending is None:
            raise ValueError("Nothing to commit: call this on the cache that the model returned.")
        require_shapes(keep=(keep := jnp.asarray(keep), self.pending.positions.shape))
        if keep.dtype != bool:
            raise ValueError(f"keep must be a mask of booleans, not {keep.dtype}.")
        batch, capacity = self.positions.shape
        # XLA copies a cache unless the write depends on every read, and drops optimization barriers too early.
        never = jnp.isnan(self.pending.witness) & jnp.isinf(self.pending.witness)
        slots = jnp.where(keep & ~never, self.length[:, None] + keep.cumsum(1, jnp.int32) - 1, capacity)
        stored = self.kernels.store(self.keys + self.values, self.pending.keys + self.pending.values, slots)
        return dataclasses.replace(
            self,
            keys=tuple(stored[: len(self.keys)]),
            values=tuple(stored[len(self.keys) :]),
            positions=self.positions.at[jnp.arange(batch)[:, None], slots].set(self.pending.positions, mode="drop"),
            length=self.length + keep.sum(1, jnp.int32),
            pending=None,
        )

    def truncate(self, length: Int[Array, " B"]) -> Self:
        """Goes back to at most `length` entries."""
        return dataclasses.replace(self, length=jnp.minimum(self.length, length), pending=None)


def chunk_width(batch_size: int) -> int:
    """Of prefill: wide enough to be bound by arithmetic, and narrow enough for its logits to fit."""
    return min(128, max(16, (128 if jax.default_backend() == "cpu" else 1024) // batch_size))
