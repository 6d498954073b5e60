"""FlashDecoding (Dao et al. 2023) for Hopper GPUs, through Mosaic GPU, for the JAX releases that have no Triton.

The work is shared as in `gpu.py`. A program is one warpgroup, which copies tiles ahead while it multiplies.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool

from pardec.errors import UsageError
from pardec.kernels.attention.blocks import HIDDEN, Folded, fold, near, slots_needed, unfold
from pardec.kernels.operands import Past, Tokens

PROGRAMS = 256  # about two for each multiprocessor of an H100
FEWEST_SLOTS = 256  # per program; with fewer, merging would move more bytes than attending
ROWS = 64  # the fewest that a warpgroup multiplies
SLOTS = 64
STAGES = 2
TILE = plgpu.Layout.WGMMA


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    new: Tokens,
    past: Past,
    *,
    scale: float,
    window: int | None,
    interpret: bool = False,
) -> Array:
    """Acts like `xla.attend`, for a dense mask. It too needs finite values in the slots beyond a row's length."""
    batch, groups, capacity, size = past.keys.shape[1:]
    if keys.dtype == jnp.float32 or size % 64 or capacity % SLOTS:
        raise UsageError(
            "mosaic_gpu takes 16-bit types, and heads and caches of a multiple of 64. Use --attention xla."
        )
    folded = fold(queries, keys, values, new, window, (ROWS, SLOTS, size))
    all_rows = folded.mask.shape[1]
    splits = min(pl.cdiv(PROGRAMS, batch * groups * all_rows // ROWS), pl.cdiv(capacity, FEWEST_SLOTS))
    by_split = (batch, groups, splits + 1, all_rows)
    parts, log_totals = plgpu.kernel(
        functools.partial(_kernel, scale=scale, window=window, splits=splits),
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*by_split, size), by_split)],
        scratch_types=[
            plgpu.SMEM((ROWS, size), keys.dtype),
            *[plgpu.SMEM((STAGES, SLOTS, size), keys.dtype)] * 2,
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        ],
        grid=(batch * groups, all_rows // ROWS, splits + 1),
        grid_names=("head", "rows", "split"),
        kernel_name="pardec_attend",
        interpret=plgpu.InterpretGPUParams() if interpret is True else interpret or None,
    )(
        *folded._replace(positions=folded.positions[..., 0]),
        *(past.keys, past.values, past.positions),
        jnp.stack([*slots_needed(new, past, window), jnp.full(batch, past.layer, jnp.int32)], 1),
    )
    return unfold((parts * jax.nn.softmax(log_totals, axis=2)[..., None]).sum(2), queries.shape, new)


def _kernel(*refs: Any, scale: float, window: int | None, splits: int) -> None:
    new = Folded(*refs[:5])
    keys, values, positions, spans, out, log_total, queries, key_tiles, value_tiles, has_queries, has_tiles = refs[5:]
    row = jax.lax.div(jax.lax.axis_index("head"), keys.shape[2])
    head = jax.lax.rem(jax.lax.axis_index("head"), keys.shape[2])
    rows = pl.ds(jax.lax.axis_index("rows") * ROWS, ROWS)
    split = jax.lax.axis_index("split")
    size = keys.shape[-1]
    plgpu.copy_gmem_to_smem(new.queries.at[row, head, rows], queries, has_queries)
    plgpu.barrier_wait(has_queries)

    def attend_to(keys: Any, values: Any, start: Any, stop: Any, sees: Callable[[Array], Array]) -> None:
        def fetch(tile: Array) -> None:
            stage = jax.lax.rem(tile - start, STAGES)
            for source, tiles in ((keys, key_tiles), (values, value_tiles)):
                plgpu.copy_gmem_to_smem(source.at[pl.ds(tile * SLOTS, SLOTS)], tiles.at[stage], has_tiles.at[stage])

        def including(tile: Array, softmax: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, total, summed = softmax
            stage = jax.lax.rem(tile - start, STAGES)
            visible = sees(tile * SLOTS)
            plgpu.barrier_wait(has_tiles.at[stage])
            scores = _plus_product(_filled((ROWS, SLOTS), 0), queries, key_tiles.at[stage].transpose((1, 0)))
            scores = jnp.where(visible, scores * scale, HIDDEN)
            peak = jnp.maximum(old_peak, scores.max(1))
            weights = jnp.where(visible, jnp.exp(scores - _by_row(peak, SLOTS)), 0)
            fading = jnp.exp(old_peak - peak)
            summed = _plus_product(summed * _by_row(fading, size), weights.astype(keys.dtype), value_tiles.at[stage])
            pl.when(tile + STAGES < stop)(lambda: fetch(tile + STAGES))
            return peak, fading * total + weights.sum(1), summed

        for ahead in range(STAGES):
            pl.when(start + ahead < stop)(functools.partial(fetch, start + ahead))
        empty = _filled((ROWS,), HIDDEN), _filled((ROWS,), 0), _filled((ROWS, size), 0)
        peak, total, summed = jax.lax.fori_loop(start, stop, including, empty)
        out[row, head, split, rows] = summed / _by_row(jnp.maximum(total, 1), size)
        log_total[row, head, split, rows] = peak + jnp.log(jnp.maximum(total, 1))

    def sees_cached(first: Array) -> Bool[Array, "ROWS SLOTS"]:
        filled = first + plgpu.broadcasted_iota(jnp.int32, (ROWS, SLOTS), 1, layout=TILE) < spans[row, 1]
        if window is None:
            return filled
        ours = plgpu.load(new.positions.at[row, rows], layout=TILE.reduce(1), optimized=False)
        theirs = plgpu.load(positions.at[row, pl.ds(first, SLOTS)], layout=TILE.reduce(0), optimized=False)
        return filled & near(_by_row(ours, SLOTS), jax.lax.broadcast_in_dim(theirs, (ROWS, SLOTS), [1]), window)

    def sees_new(first: Array) -> Bool[Array, "ROWS SLOTS"]:
        return plgpu.load(new.mask.at[row, rows, pl.ds(first, SLOTS)], layout=TILE, optimized=False) != 0

    @pl.when(split < splits)
    def attend_to_share_of_cache() -> None:
        first = jax.lax.div(spans[row, 0], SLOTS)
        count = jax.lax.div(spans[row, 1] + SLOTS - 1, SLOTS) - first
        start, stop = (first + jax.lax.div(count * share, splits) for share in (split, split + 1))
        layer = spans[row, 2]
        attend_to(keys.at[layer, row, head], values.at[layer, row, head], start, stop, sees_cached)

    @pl.when(split == splits)
    def attend_to_new_tokens() -> None:
        tiles = jnp.int32(new.keys.shape[2] // SLOTS)
        attend_to(new.keys.at[row, head], new.values.at[row, head], jnp.int32(0), tiles, sees_new)


def _filled(shape: tuple[int, ...], value: float) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), TILE if len(shape) == 2 else TILE.reduce(1))


def _by_row(values: Array, columns: int) -> Array:
    return jax.lax.broadcast_in_dim(values, (ROWS, columns), [0])


def _plus_product(start: Array, a: Any, b: Any) -> Array:
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(plgpu.ACC.init(start))
