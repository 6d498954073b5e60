"""The operations that the transformer is made of, in plain XLA: the reference for every other back end.

Shapes here and throughout: B rows, T new tokens, S cache slots, V vocabulary, E model width,
H query heads, G key-value heads, D head size.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# Accelerators otherwise round float32 products to 16 bits, which flips near ties.
PRECISION = jax.lax.Precision.HIGHEST


class Matrix(NamedTuple):
    """A weight as `Kernels.pack` returned it, with its bias and its number of outputs."""

    weight: Array
    bias: Float[Array, " outputs"] | None
    outputs: int


class Tokens(NamedTuple):
    """Where the new tokens stand and which of them each one sees. One that does not see itself is padding."""

    positions: Int[Array, "B T"]
    mask: Bool[Array, "B T T"]


class Past(NamedTuple):
    """One layer's cache. Slots from `length` on may hold any finite value."""

    keys: Float[Array, "B G S D"]
    values: Float[Array, "B G S D"]
    positions: Int[Array, "B S"]
    length: Int[Array, " B"]


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A back end. Subclasses replace the operations that they can do better."""

    @property
    def name(self) -> str:
        return "xla"

    def pack(self, weight: Float[np.ndarray, "outputs inputs"]) -> Array:
        """Puts a weight on the device, in the form that `linear` and `lookup` take."""
        # XLA's CPU products would widen a 16-bit weight again in every pass.
        return jnp.asarray(weight, jnp.float32 if jax.default_backend() == "cpu" else None)

    def lookup(self, table: Array, ids: Int[Array, "B T"], width: int) -> Float[Array, "B T width"]:
        return table[ids].astype(jnp.float32)

    def linear(
        self,
        x: Float[Array, "B T inputs"],
        matrices: Sequence[Matrix],
        live: Bool[Array, "B T"],
        residual: Float[Array, "B T outputs"] | None = None,
    ) -> list[Float[Array, "B T outputs"]]:
        """`x @ weight.T + bias + residual` for each matrix. Rows that are not `live` come out as zeros."""
        results = []
        for weight, bias, _ in matrices:
            y = jnp.einsum("bti,oi->bto", x, weight, precision=PRECISION)
            y = y if bias is None else y + bias
            y = y if residual is None else y + residual
            results.append(jnp.where(live[..., None], y, 0))
        return results

    def normalize(
        self,
        x: Float[Array, "*rows E"],
        scale: Float[Array, " E"],
        bias: Float[Array, " E"] | None,
        *,
        epsilon: float,
        offset: float,
        center: bool,
    ) -> Float[Array, "*rows E"]:
        """RMS norm, or with `center` layer norm, times `offset + scale`."""
        x = x - x.mean(-1, keepdims=True) if center else x
        y = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * (offset + scale)
        return y if bias is None else y + bias

    def rotate(
        self, x: Float[Array, "B T H D"], cos: Float[Array, "B T D/2"], sin: Float[Array, "B T D/2"]
    ) -> Float[Array, "B T H D"]:
        first, second = jnp.split(x, 2, axis=-1)
        cos, sin = cos[:, :, None], sin[:, :, None]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def activate(
        self, name: str, x: Float[Array, "B T F"], factor: Float[Array, "B T F"] | None = None
    ) -> Float[Array, "B T F"]:
        """`silu` or `gelu` (its tanh form) of x, times a gated unit's `factor`."""
        y = jax.nn.silu(x) if name == "silu" else jax.nn.gelu(x, approximate=True)
        return y if factor is None else y * factor

    def attend(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T G D"],
        values: Float[Array, "B T G D"],
        new: Tokens,
        past: Past,
        *,
        scale: float,
        window: int | None,
    ) -> Float[Array, "B T H D"]:
        """Each token attends to its row's cache and to the new tokens in its mask, if nearer than `window`."""
        batch, tokens, _, size = queries.shape
        capacity = past.keys.shape[2]
        filled = jnp.arange(capacity) < past.length[:, None]
        visible = jnp.concatenate([jnp.broadcast_to(filled[:, None], (batch, tokens, capacity)), new.mask], -1)
        if window is not None:
            key_positions = jnp.concatenate([past.positions, new.positions], -1)
            visible &= jnp.abs(new.positions[:, :, None] - key_positions[:, None]) < window

        grouped = queries.reshape(batch, tokens, keys.shape[2], -1, size) * scale
        cached = jnp.einsum("btgqd,bgsd->bgqts", grouped, past.keys, precision=PRECISION)
        fresh = jnp.einsum("btgqd,bsgd->bgqts", grouped, keys, precision=PRECISION)
        scores = jnp.where(visible[:, None, None], jnp.concatenate([cached, fresh], -1), jnp.finfo(cached.dtype).min)
        weights = jax.nn.softmax(scores)
        # In this order of axes, XLA multiplies by the cache as it lies; in others it transposes it first.
        out = jnp.einsum("bgqts,bgsd->bgqtd", weights[..., :capacity], past.values, precision=PRECISION)
        out += jnp.einsum("bgqts,bsgd->bgqtd", weights[..., capacity:], values, precision=PRECISION)
        live = jnp.diagonal(new.mask, axis1=1, axis2=2)
        return jnp.where(live[..., None, None], jnp.moveaxis(out, 3, 1).reshape(queries.shape), 0)

    def store(
        self,
        caches: Sequence[Float[Array, "B G S D"]],
        entries: Sequence[Float[Array, "B T G D"]],
        slots: Int[Array, "B T"],
    ) -> list[Float[Array, "B G S D"]]:
        """Writes each token's entries to its slot of each cache; a slot beyond the end is dropped."""
        rows = jnp.arange(len(slots))[:, None, None]
        heads = jnp.arange(caches[0].shape[1])
        return [
            cache.at[rows, heads, slots[..., None]].set(entry, mode="drop")
            for cache, entry in zip(caches, entries, strict=True)
        ]
