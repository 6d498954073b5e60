"""Reductions over a vocabulary. The largest logits take two stages: XLA's CPU code vectorises no index of one."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

BLOCK = 128
FEW = 4096  # values, for which XLA would spend longer on waking its threads than the first stage saves


def _blocks(values: Float[Array, "*rows V"]) -> Float[Array, "*rows blocks BLOCK"]:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)]
    return jnp.pad(values, padding, constant_values=-jnp.inf).reshape(*values.shape[:-1], -1, BLOCK)


@jax.jit  # so that a step traces it once
@functools.partial(jnp.vectorize, signature="(v)->()")
def argmax(values: Float[Array, "*rows V"]) -> Int[Array, "*rows"]:
    """Finds the largest value along the last axis. Over a vocabulary on a CPU, it is faster than JAX's own.

    Args:
        values: The values, such as logits.

    Returns:
        The index of the first of the largest values.

    Example:
        >>> pardec.argmax(jnp.array([1.0, 3.0, 3.0])).item()
        1
    """
    blocks = _blocks(values)
    best = blocks.max(-1).argmax()
    return (best * BLOCK + blocks[best].argmax()).astype(jnp.int32)


def top_k(values: Float[Array, "*rows V"], k: int) -> tuple[Float[Array, "*rows k"], Int[Array, "*rows k"]]:
    """Finds the k largest values along the last axis. Over a vocabulary on a CPU, it is faster than JAX's own.

    Args:
        values: The values, such as logits.
        k: How many to find.

    Returns:
        The k largest in falling order, and their indices.

    Example:
        >>> pardec.top_k(jnp.array([1.0, 3.0, 2.0]), 2)[1].tolist()
        [1, 2]
    """
    if values.shape[-1] <= max(FEW, 2 * k * BLOCK):
        return jax.lax.top_k(values, k)
    blocks = _blocks(values)
    best_blocks = jax.lax.top_k(blocks.max(-1), k)[1]  # the k largest values lie in these
    candidates = jnp.take_along_axis(blocks, best_blocks[..., None], -2)
    best, places = jax.lax.top_k(candidates.reshape(*values.shape[:-1], -1), k)
    return best, jnp.take_along_axis(best_blocks, places // BLOCK, -1) * BLOCK + places % BLOCK


@jax.jit
def logsumexp(values: Float[Array, "*rows V"]) -> Float[Array, "*rows"]:
    """Sums in pairs, so that a row's result has the same bits in any batch. XLA's own order depends on the shape."""
    largest = values.max(-1)
    terms = jnp.exp(values - largest[..., None])
    while (size := terms.shape[-1]) > 1:
        terms = jnp.pad(terms, [(0, 0)] * (terms.ndim - 1) + [(0, size % 2)])
        terms = jnp.add(*jnp.split(terms, 2, -1))
    return largest + jnp.log(terms[..., 0])
