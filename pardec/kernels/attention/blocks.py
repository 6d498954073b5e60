"""What the Pallas kernels share: operands as plain matrices, and a softmax that takes its keys block by block."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.operands import Past, Tokens

HIDDEN = -1e30  # finite, so that a row which has seen nothing yet gives no NaN


class Folded(NamedTuple):
    """The R rows are all the queries that share a key-value head. Every axis is padded for the kernel's tiles."""

    queries: Float[Array, "B G R D"]
    positions: Int[Array, "B R 1"]
    mask: Int[Array, "B R T"]  # with the window applied
    keys: Float[Array, "B G T D"]
    values: Float[Array, "B G T D"]


def fold(
    queries: Array, keys: Array, values: Array, new: Tokens, window: int | None, multiples: tuple[int, int, int]
) -> Folded:
    """Lays the operands out for a kernel, with R, T and D padded to `multiples`."""
    batch, _, heads, size = queries.shape
    groups = keys.shape[2]
    rows, columns, sizes = multiples
    mask = jnp.asarray(new.mask) & near(new.positions[:, :, None], new.positions[:, None], window)
    return Folded(
        _padded(queries.swapaxes(1, 2).reshape(batch, groups, -1, size), rows, sizes),
        _padded(jnp.tile(new.positions, (1, heads // groups))[..., None], rows, 1),
        _padded(jnp.tile(mask, (1, heads // groups, 1)).astype(jnp.int32), rows, columns),
        *(_padded(x.swapaxes(1, 2), columns, sizes) for x in (keys, values)),
    )


def unfold(out: Float[Array, "B G R D"], shape: tuple[int, ...], new: Tokens) -> Float[Array, "B T H D"]:
    batch, tokens, heads, size = shape
    out = out[:, :, : tokens * heads // out.shape[1], :size].reshape(batch, heads, tokens, size)
    return jnp.where(new.live()[..., None, None], out.swapaxes(1, 2), 0)


def _padded(x: Array, *multiples: int) -> Array:
    ends = [-size % multiple for size, multiple in zip(x.shape[-2:], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, end) for end in ends])


def near(a: Int[Array, "..."], b: Int[Array, "..."], window: int | None) -> Bool[Array, "..."] | bool:
    return True if window is None else (a - b < window) & (b - a < window)


def slots_needed(new: Tokens, past: Past, window: int | None) -> tuple[Int[Array, " B"], Int[Array, " B"]]:
    """Returns the span of the cache that some token can see. It is empty for a row of padding."""
    end = jnp.where(new.live().any(1), jnp.minimum(past.length, past.positions.shape[1]), 0)
    if window is None:
        return jnp.zeros_like(end), end
    earliest = jnp.where(new.live(), new.positions, jnp.iinfo(jnp.int32).max).min(1, keepdims=True)
    in_reach = past.positions > earliest - window
    return jnp.where(in_reach, jnp.arange(in_reach.shape[1]), end[:, None]).min(1).clip(max=end), end


class Softmax(NamedTuple):
    """The online softmax of Milakov and Gimelshein (2018), in float32."""

    peak: Float[Array, "R 1"]
    total: Float[Array, "R 1"]  # of exp(score - peak)
    out: Float[Array, "R D"]  # the values, summed with those weights

    @classmethod
    def empty(cls, rows: int, size: int) -> "Softmax":
        column = jnp.zeros((rows, 1), jnp.float32)
        return cls(column + HIDDEN, column, jnp.zeros((rows, size), jnp.float32))

    def including(
        self,
        queries: Float[Array, "R D"],
        keys: Float[Array, "K D"],
        values: Float[Array, "K D"],
        visible: Bool[Array, "#R K"],
        scale: float,
        axis: int = 0,
    ) -> "Softmax":
        """Returns the softmax with a further block of keys, which come transposed like the values if `axis` is 1.

        A hidden key may be NaN, but its value may not.
        """
        scores = jnp.where(visible, _product(queries, keys, 1 - axis) * scale, HIDDEN)
        peak = jnp.maximum(self.peak, scores.max(1, keepdims=True))
        weights = jnp.where(visible, jnp.exp(scores - peak), 0)
        fading = jnp.exp(self.peak - peak)
        out = fading * self.out + _product(weights.astype(values.dtype), values, axis)
        return Softmax(peak, fading * self.total + weights.sum(1, keepdims=True), out)

    def result(self) -> Float[Array, "R D"]:
        return self.out / jnp.maximum(self.total, 1)  # the peak alone adds 1, so only an empty total is raised


def _product(a: Array, b: Array, axis_of_b: int) -> Array:
    """Acts like `products.product`, as the one primitive that both Pallas back ends lower."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jax.lax.dot_general(a, b, (((1,), (axis_of_b,)), ((), ())), precision, jnp.float32)
