"""The one rule for products: sums are float32, and float32 operands are not rounded."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pardec.kernels.target import platform


def product(subscripts: str, a: Array, b: Array) -> Array:
    # Accelerators otherwise round float32 operands to 16 bits, which flips near ties.
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    b = b.astype(a.dtype)
    if a.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 8, 1) and platform() == "cpu":
        # That XLA lacks this product on some processors. Widening the rounded operands changes no value.
        a = a.astype(jnp.float32)
        b = b.astype(jnp.float32)
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


@jax.custom_vjp
def mixed_linear(x: Float[Array, "B T inputs"], weight: Float[Array, "outputs inputs"]) -> Float[Array, "B T outputs"]:
    """Multiplies 16-bit operands. Its gradient does too, where JAX's own would widen both to float32."""
    return product("bti,oi->bto", x, weight)


def _mixed_gradients(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, weight = operands
    rounded = cotangent.astype(x.dtype)
    for_x = product("bto,oi->bti", rounded, weight)
    for_weight = product("bto,bti->oi", rounded, x)
    return for_x.astype(x.dtype), for_weight.astype(weight.dtype)


mixed_linear.defvjp(lambda x, weight: (mixed_linear(x, weight), (x, weight)), _mixed_gradients)
