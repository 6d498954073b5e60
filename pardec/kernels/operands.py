"""What the kernels take.

Shapes here and throughout: B rows, T new tokens, S cache slots, V vocabulary, E hidden size,
H query heads, G key-value heads, D head size, L layers of a stack.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from pardec.kernels.formats import Weight


class LowRank(NamedTuple):
    """LoRA's factors, which stay apart from the weight: their product would need a full gradient."""

    down: Weight
    up: Weight
    gate: Bool[Array, "B T"] | None = None  # the tokens that it acts on, if not all


class Matrix(NamedTuple):
    """A weight in any format, with its bias and how many of its first outputs are wanted."""

    weight: Weight
    bias: Float[Array, " outputs"] | None
    outputs: int
    low_rank: LowRank | None = None


class Rule(NamedTuple):
    """A mask as labels on the tokens, for passes too long for a dense one.

    Within its document, a token sees its own stream up to and with its block, and stream 0 before the block `fork`.
    """

    document: Int[Array, "B T"]  # negative for padding
    stream: Int[Array, "B T"]
    block: Int[Array, "B T"]
    fork: Int[Array, "B T"]

    @classmethod
    def causal(cls, positions: Int[Array, "B T"], valid: Bool[Array, "B T"]) -> "Rule":
        return cls(valid.astype(jnp.int32) - 1, jnp.zeros_like(positions), positions, jnp.zeros_like(positions))

    def sees(self, keys: "Rule") -> Bool[Array, "B T keys"]:
        document, stream, block, fork = (label[:, :, None] for label in self)
        own = (keys.stream[:, None] == stream) & (keys.block[:, None] <= block)
        trunk = (keys.stream[:, None] == 0) & (keys.block[:, None] < fork)
        return (keys.document[:, None] == document) & (document >= 0) & (own | trunk)


Mask = Bool[Array, "B T T"] | Rule


def dense(mask: Mask) -> Bool[Array, "B T T"]:
    """Returns a mask of either form as booleans."""
    return mask.sees(mask) if isinstance(mask, Rule) else mask


class Tokens(NamedTuple):
    """Where the new tokens stand and which of them each one sees."""

    positions: Int[Array, "B T"]
    mask: Mask

    def live(self) -> Bool[Array, "B T"]:
        """Returns which tokens are not padding. A token that does not see itself is padding."""
        return self.mask.document >= 0 if isinstance(self.mask, Rule) else jnp.diagonal(self.mask, axis1=1, axis2=2)


class Past(NamedTuple):
    """One layer's KV cache, as an index into its stack's, because slicing the layer out would copy it.

    Slots from `length` on may hold any finite value, and for the CPU, Triton and TPU kernels even NaN.
    """

    keys: Float[Array, "L B G S D"]
    values: Float[Array, "L B G S D"]
    positions: Int[Array, "B S"]
    length: Int[Array, " B"]
    layer: Int[Array, ""] | int = 0
    shared: Int[Array, ""] | None = None  # the first slots that only row 0 holds, for all rows

    def unshared(self) -> "Past":
        """Returns it with a copy of the shared slots in every row."""
        if self.shared is None:
            return self
        is_shared = jnp.arange(self.keys.shape[3])[:, None] < self.shared
        keys, values = (jnp.where(is_shared, x[self.layer, :1], x[self.layer])[None] for x in (self.keys, self.values))
        return Past(keys, values, self.positions, self.length)


@jax.custom_batching.custom_vmap
def max_of_rows(values: Shaped[Array, "*rows"]) -> Shaped[Array, ""]:
    """Returns the maximum, under `vmap` of the mapped rows too, since a switch by row would run every branch."""
    return values.max()


max_of_rows.def_vmap(lambda size, batched, values: (max_of_rows(values), False))
