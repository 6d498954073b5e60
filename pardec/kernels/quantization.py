"""Weights of 4 or 8 bits in plain XLA. For each output, a group of inputs is its codes and a bfloat16 scale."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

GROUP = 32  # kGroup in cpu/quantized.h


def group_bytes(bits: int) -> int:
    return 2 + GROUP * bits // 8


@functools.partial(jax.jit, static_argnames="bits")
def quantize(weight: Float[Array, "outputs inputs"], bits: int) -> UInt8[Array, "outputs groups bytes"]:
    zero = 1 << (bits - 1)
    padded = jnp.pad(weight.astype(jnp.float32), ((0, 0), (0, -weight.shape[1] % GROUP)))
    groups = padded.reshape(len(weight), -1, GROUP)
    # The largest weight gets the lowest code, which has no counterpart above zero.
    scales = (jnp.take_along_axis(groups, jnp.abs(groups).argmax(2, keepdims=True), 2) / -zero).astype(jnp.bfloat16)
    codes = (jnp.round(groups / jnp.where(scales == 0, 1, scales)).clip(-zero, zero - 1) + zero).astype(jnp.uint8)
    codes = codes if bits == 8 else codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    return jnp.concatenate([jax.lax.bitcast_convert_type(scales[..., 0], jnp.uint8), codes], 2)


def dequantize(stored: UInt8[Array, "*outputs groups bytes"], bits: int) -> Float[Array, "*outputs padded_inputs"]:
    scales = jax.lax.bitcast_convert_type(stored[..., :2], jnp.bfloat16)
    codes = stored[..., 2:]
    if bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], -1)
    values = (codes.astype(jnp.float32) - (1 << (bits - 1))) * scales[..., None]
    return values.reshape(*stored.shape[:-2], -1)
