"""The Pallas kernels for TPUs. The grid walks the cache in order, with the softmax so far in scratch memory."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from pardec.kernels.attention import xla
from pardec.kernels.attention.blocks import Folded, Softmax, fold, near, slots_needed, unfold
from pardec.kernels.operands import Past, Tokens

SUBLANES = 16  # by LANES, a tile of 16-bit numbers
LANES = 128
MAX_ROWS = 256
BLOCK_BYTES = 256 << 10  # of keys; smaller blocks would not hide the cost of a grid step


def _slot_axis(head_size: int) -> int:
    """XLA keeps a cache transposed if its heads would leave lanes empty. Taking it so saves a copy in every pass."""
    return 1 if head_size % LANES else 0


def _ordered(axis: int, slots: Any, size: Any) -> tuple[Any, Any]:
    return (size, slots) if axis else (slots, size)


def _as_it_lies(cache: Array, axis: int, interpret: Any) -> Array:
    cache = cache.swapaxes(3, 4) if axis else cache
    # XLA would otherwise bring a whole cache on chip ahead of the kernel, empty blocks and all.
    is_compiled = isinstance(cache, jax.core.Tracer) and not interpret
    return pltpu.with_memory_space_constraint(cache, pltpu.HBM) if is_compiled else cache


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    new: Tokens,
    past: Past,
    *,
    scale: float,
    window: int | None,
    interpret: Any = False,
) -> Array:
    """Acts like `xla.attend`, for a dense mask."""
    batch, tokens, heads, size = queries.shape
    groups, capacity = past.keys.shape[2:4]
    rows = tokens * heads // groups
    rows = SUBLANES * pl.cdiv(rows, SUBLANES * pl.cdiv(rows, MAX_ROWS))
    slots = min(capacity, LANES * max(1, BLOCK_BYTES // (LANES * size * keys.dtype.itemsize)))
    folded = fold(queries, keys, values, new, window, (rows, LANES, 1))
    columns = folded.keys.shape[2]
    axis = _slot_axis(size)

    def block(row: Array, step: Array, begin: Any, end: Any) -> Array:
        # A block that was just used is not fetched again, so steps outside the span read nothing.
        last = jax.lax.div(jnp.maximum(end[row] - 1, 0), slots)
        return jnp.minimum(jnp.maximum(step, jax.lax.div(begin[row], slots)), last)

    by_rows = pl.BlockSpec((None, None, rows, size), lambda b, g, r, *_: (b, g, r, 0))
    fresh = pl.BlockSpec((None, None, columns, size), lambda b, g, *_: (b, g, 0, 0))
    cached = pl.BlockSpec(
        (None, None, None, *_ordered(axis, slots, size)),
        lambda b, g, r, step, layer, *span: (layer[0], b, g, *_ordered(axis, block(b, step, *span), 0)),
    )
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(batch, groups, folded.queries.shape[2] // rows, pl.cdiv(capacity, slots)),
        in_specs=[
            by_rows,
            pl.BlockSpec((None, rows, 1), lambda b, g, r, *_: (b, r, 0)),
            pl.BlockSpec((None, rows, columns), lambda b, g, r, *_: (b, r, 0)),
            *(fresh, fresh, cached, cached),
            pl.BlockSpec((None, 1, slots), lambda b, g, r, step, _, *span: (b, 0, block(b, step, *span))),
        ],
        out_specs=by_rows,
        scratch_shapes=[pltpu.VMEM((rows, width), jnp.float32) for width in (1, 1, size)],
    )
    out = pl.pallas_call(
        functools.partial(_kernel, scale=scale, window=window, axis=axis),
        jax.ShapeDtypeStruct(folded.queries.shape, jnp.float32),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="pardec_attend",
    )(
        jnp.full(1, past.layer, jnp.int32),
        *slots_needed(new, past, window),
        *folded,
        *(_as_it_lies(x, axis, interpret) for x in past[:2]),
        past.positions[:, None],
    )
    return unfold(out, queries.shape, new)


def _kernel(_: Any, begins: Any, ends: Any, *refs: Any, scale: float, window: int | None, axis: int) -> None:
    new = Folded(*refs[:5])
    keys, values, positions, out, *scratch = refs[5:]
    row = pl.program_id(0)
    step = pl.program_id(3)
    slots = keys.shape[axis]
    begin = begins[row]
    end = ends[row]
    first = step * slots

    def keep(softmax: Softmax) -> None:
        for ref, value in zip(scratch, softmax, strict=True):
            ref[...] = value

    def so_far() -> Softmax:
        return Softmax(*(ref[...] for ref in scratch))

    @pl.when(step == 0)
    def attend_to_new_tokens() -> None:
        empty = Softmax.empty(*out.shape)
        keep(empty.including(new.queries[...], new.keys[...], new.values[...], new.mask[...] != 0, scale))

    @pl.when((first < end) & (first + slots > begin))
    def attend_to_block() -> None:
        visible = first + jax.lax.broadcasted_iota(jnp.int32, (out.shape[0], slots), 1) < end
        visible &= near(new.positions[...], positions[...], window)
        filled = first + jax.lax.broadcasted_iota(jnp.int32, values.shape, axis) < end
        finite = jnp.where(filled, values[...].astype(jnp.float32), 0).astype(values.dtype)
        keep(so_far().including(new.queries[...], keys[...], finite, visible, scale, axis))

    @pl.when(step == pl.num_programs(3) - 1)
    def finish() -> None:
        out[...] = so_far().result()


def store(caches: Sequence[Array], entries: Sequence[Array], slots: Array, *, interpret: Any = False) -> list[Array]:
    """Acts like `xla.store`, whose scatter would move the whole cache, and rewrites only the slots' blocks."""
    layers, batch, groups, capacity, size = caches[0].shape
    axis = _slot_axis(size)
    block = min(capacity, LANES if axis else SUBLANES)
    if capacity % block:  # only at the end of an odd context
        return xla.store(caches, entries, slots)
    steps = min(capacity // block, pl.cdiv(slots.shape[1] - 1, block) + 1)
    first = jnp.minimum(slots.min(1) // block, capacity // block - steps)
    hits = slots[:, None] == (first[:, None] * block + jnp.arange(steps * block))[..., None]
    sources = hits.argmax(2)
    is_new = jnp.expand_dims(hits.any(2).astype(jnp.int32), 2 - axis)

    def kernel(_: Any, is_new: Any, new: Any, old: Any, out: Any) -> None:
        chosen = jnp.broadcast_to(is_new[...], out.shape[1:]) != 0
        out[...] = jnp.where(chosen, new[...].astype(jnp.float32), old[...].astype(jnp.float32)).astype(out.dtype)

    tile = (None, None, groups, *_ordered(axis, block, size))
    in_cache = pl.BlockSpec(tile, lambda layer, b, step, first: (layer, b, 0, *_ordered(axis, first[b] + step, 0)))
    in_specs = [
        pl.BlockSpec((None, *_ordered(axis, block, 1)), lambda layer, b, step, _: (b, *_ordered(axis, step, 0))),
        pl.BlockSpec(tile, lambda layer, b, step, _: (layer, b, 0, *_ordered(axis, step, 0))),
        in_cache,
    ]
    lying = (layers, batch, groups, *_ordered(axis, capacity, size)), caches[0].dtype
    write = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(*lying) if interpret else pltpu.HBM(*lying),
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (layers, batch, steps), in_specs, in_cache),
        input_output_aliases={3: 0},
        interpret=interpret,
        name="pardec_store",
    )

    def stored(cache: Array, entry: Array) -> Array:
        new = jnp.take_along_axis(entry.astype(cache.dtype), sources[None, ..., None, None], 2)
        out = write(first, is_new, jnp.moveaxis(new, 2, 3 + axis), _as_it_lies(cache, axis, interpret))
        return out.swapaxes(3, 4) if axis else out

    return list(map(stored, caches, entries))
