"""Attention in plain XLA. It runs anywhere and has gradients."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.operands import Past, Rule, Tokens, max_of_rows
from pardec.kernels.products import product
from pardec.kernels.target import platform

QUERY_BLOCK = 256  # under a rule, no more queries than this have scores at once
SHORTEST_PREFIX = 256  # of the cache; each length that may be read adds a branch to the program


def attend(
    queries: Float[Array, "B T H D"],
    keys: Float[Array, "B T G D"],
    values: Float[Array, "B T G D"],
    new: Tokens,
    past: Past,
    *,
    scale: float,
    window: int | None,
    sinks: Float[Array, " H"] | None = None,
    bias: Float[Array, "H distances"] | None = None,
) -> Float[Array, "B T H D"]:
    """Each token attends to its row's cache and to the new tokens in its mask, if nearer than `window`.

    Operands share one type. The result is float32, and zero for padding. Here, unlike in the other kernels, the
    queries may be those of the last tokens only. It reads the shortest of `prefixes` that holds every row.
    A head's sink is a score that takes its share of the softmax and has no value. `bias` is added to the scores by
    the key's position less the query's: its middle column is for 0, and its ends hold for all that are further.
    """
    over_prefix = functools.partial(
        attend_to_prefix, queries, keys, values, new, past, scale=scale, window=window, sinks=sinks, bias=bias
    )
    return _over_shortest_prefix(over_prefix, past)


def attend_to_source(
    queries: Float[Array, "B T H D"],
    positions: Int[Array, "B T"],
    source: Past,
    *,
    scale: float,
    bias: Float[Array, "H distances"] | None = None,
) -> Float[Array, "B T H D"]:
    """Each token attends to its row's filled slots of `source`, and to nothing else."""
    grouped = queries.reshape(*positions.shape, source.keys.shape[2], -1, queries.shape[3])

    def over_prefix(slots: int = source.keys.shape[3]) -> Array:
        logits = product("btgqd,bgsd->bgqts", grouped, _prefix(source.keys, source.layer, slots)) * scale
        if bias is not None:
            logits += _by_distance(bias, positions, source.positions[:, :slots]).reshape(logits.shape)
        filled = jnp.arange(slots) < source.length[:, None]
        weights = jax.nn.softmax(jnp.where(filled[:, None, None, None], logits, jnp.finfo(jnp.float32).min))
        out = product("bgqts,bgsd->bgqtd", weights.astype(queries.dtype), _prefix(source.values, source.layer, slots))
        return jnp.moveaxis(out, 3, 1).reshape(queries.shape)

    return _over_shortest_prefix(over_prefix, source)


def _by_distance(bias: Array, queries: Int[Array, "B T"], keys: Int[Array, "B S"]) -> Float[Array, "B H T S"]:
    reach = bias.shape[1] // 2
    return bias[:, (keys[:, None] - queries[:, :, None]).clip(-reach, reach) + reach].swapaxes(0, 1)


def _over_shortest_prefix(over_prefix: Callable[..., Array], past: Past) -> Array:
    lengths = prefixes(past.positions.shape[1])
    if len(lengths) == 1:
        return over_prefix()
    branches = [functools.partial(over_prefix, slots=slots) for slots in lengths]
    return jax.lax.switch((jnp.array(lengths[:-1]) < max_of_rows(past.length)).sum(), branches)


def prefixes(capacity: int) -> list[int]:
    """Returns the powers of two from `SHORTEST_PREFIX` on that are cheaper to read than the capacity, and then that."""
    # On a GPU, XLA writes a prefix out before it multiplies by it, which moves its bytes three times.
    moves = 3 if platform() == "gpu" else 1
    powers = (1 << exponent for exponent in range(capacity.bit_length()))
    return [*(power for power in powers if SHORTEST_PREFIX <= power < capacity / moves), capacity]


def attend_to_prefix(
    queries: Array,
    keys: Array,
    values: Array,
    new: Tokens,
    past: Past,
    *,
    scale: float,
    window: int | None,
    sinks: Float[Array, " H"] | None = None,
    bias: Float[Array, "H distances"] | None = None,
    slots: int | None = None,
) -> Array:
    """Acts like `attend`, over the first `slots` of the cache, or all, however few of them are filled."""
    batch, tokens, _, size = queries.shape
    cached_positions = past.positions[:, :slots]
    capacity = cached_positions.shape[1]
    cached_keys = _prefix(past.keys, past.layer, capacity)
    cached_values = _prefix(past.values, past.layer, capacity)
    filled = jnp.arange(capacity) < past.length[:, None]

    def attend_some(some: Float[Array, "B t H D"], positions: Int[Array, "B t"], mask: Bool[Array, "B t T"]) -> Array:
        visible = jnp.concatenate([jnp.broadcast_to(filled[:, None], (*positions.shape, capacity)), mask], -1)
        key_positions = jnp.concatenate([cached_positions, new.positions], -1)
        if window is not None:
            visible &= jnp.abs(positions[:, :, None] - key_positions[:, None]) < window
        grouped = some.reshape(*positions.shape, keys.shape[2], -1, size)
        scores = product("btgqd,bgsd->bgqts", grouped, cached_keys), product("btgqd,bsgd->bgqts", grouped, keys)
        hidden = jnp.finfo(jnp.float32).min
        logits = jnp.concatenate(scores, -1) * scale
        if bias is not None:
            logits += _by_distance(bias, positions, key_positions).reshape(logits.shape)
        logits = jnp.where(visible[:, None, None], logits, hidden)
        weights = jax.nn.softmax(logits)
        if sinks is not None:
            weights *= jax.nn.sigmoid(
                jax.nn.logsumexp(logits, -1, keepdims=True) - sinks.reshape(keys.shape[2], -1, 1, 1)
            )
        weights = weights.astype(values.dtype)
        # In this order of axes, XLA multiplies by the cache as it lies; in others it transposes it first.
        out = product("bgqts,bgsd->bgqtd", weights[..., :capacity], cached_values)
        out += product("bgqts,bsgd->bgqtd", weights[..., capacity:], values)
        return jnp.moveaxis(out, 3, 1).reshape(some.shape)

    rule = new.mask
    positions, mask = jax.tree.map(lambda x: x[:, -tokens:], new)
    if not isinstance(rule, Rule):
        out = attend_some(queries, positions, mask)
    elif tokens <= QUERY_BLOCK:
        out = attend_some(queries, positions, mask.sees(rule))
    else:
        # Tied to the layer, or differentiation would hoist all blocks' masks out of the scan over layers.
        positions, mask, _ = jax.lax.optimization_barrier((positions, mask, past.layer))
        # The backward pass computes each block's scores again, or it would keep them all.
        attend_block = jax.checkpoint(lambda block: attend_some(block[0], block[1], block[2].sees(rule)))
        blocks = jax.lax.map(attend_block, jax.tree.map(_in_blocks, (queries, positions, mask)))
        out = blocks.swapaxes(0, 1).reshape(batch, -1, *queries.shape[2:])[:, :tokens]
    return jnp.where(new.live()[:, -tokens:, None, None], out, 0)


def _prefix(stack: Float[Array, "L B G S D"], layer: Int[Array, ""] | int, slots: int) -> Float[Array, "B G slots D"]:
    # A constant index into a stack of one costs nothing, where XLA's CPU back end would copy for a traced one.
    if len(stack) == 1:
        return stack[0, :, :, :slots]
    _, batch, groups, _, size = stack.shape
    return jax.lax.dynamic_slice(stack, (layer, 0, 0, 0, 0), (1, batch, groups, slots, size))[0]


def _in_blocks(x: Array) -> Array:
    count = -(-x.shape[1] // QUERY_BLOCK)
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % count)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(len(x), count, -1, *x.shape[2:]).swapaxes(0, 1)


def store(
    caches: Sequence[Float[Array, "L B G S D"]], entries: Sequence[Float[Array, "L B T G D"]], slots: Int[Array, "B T"]
) -> list[Float[Array, "L B G S D"]]:
    """Writes each token's entries to its slot of each cache. A slot beyond the end is dropped; the others adjoin."""
    # Every leading axis has an index, or XLA would transpose the cache to bring the indexed ones first.
    layers, rows, _, heads = jnp.ix_(*map(jnp.arange, entries[0].shape[:4]))
    return [
        cache.at[layers, rows, heads, slots[..., None]].set(entry.astype(cache.dtype), mode="drop")
        for cache, entry in zip(caches, entries, strict=True)
    ]
