"""FlashDecoding (Dao et al. 2023) for NVIDIA GPUs from Ampere on, through the Triton back end of JAX before 0.12.2.

Programs share out the filled part of each head's cache, so that one row can occupy the device.
One more takes the new tokens under their mask (LongSpec, arXiv 2502.17421).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array

from pardec.kernels.attention.blocks import HIDDEN, Folded, Softmax, fold, near, slots_needed, unfold
from pardec.kernels.operands import Past, Tokens

PROGRAMS = 256  # about two for each multiprocessor of an H100
FEWEST_SLOTS = 256  # per program; with fewer, merging would move more bytes than attending
TILE_BYTES = 16 << 10  # so that two stages of keys and values, and the queries, fit an L4's 99 KB of shared memory
MIN_TILE = 16
MAX_TILE = 64
WARPS = 4
STAGES = 2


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
    """Acts like `xla.attend`, for a dense mask."""
    batch, tokens, heads, size = queries.shape
    layers, _, groups, capacity, head_size = past.keys.shape
    size = max(MIN_TILE, pl.next_power_of_2(size))
    slots = min(MAX_TILE, max(MIN_TILE, TILE_BYTES // (size * keys.dtype.itemsize)))
    rows = min(slots, max(MIN_TILE, pl.next_power_of_2(tokens * heads // groups)))
    if keys.dtype == jnp.float32:  # multiplied without tensor cores, in registers that larger tiles would overflow
        rows = MIN_TILE
        slots = max(MIN_TILE, slots // 2)
    folded = fold(queries, keys, values, new, window, (rows, slots, size))
    all_rows, columns = folded.mask.shape[1:]
    splits = min(pl.cdiv(PROGRAMS, batch * groups * all_rows // rows), pl.cdiv(capacity, FEWEST_SLOTS))

    # A program's first index stands for a row of the batch and a key-value head.
    def of_row(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda bg, *_: (jax.lax.div(bg, groups), *[0] * len(shape)))

    def of_head(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda bg, *_: (bg, 0, 0))

    def by_head(x: Array) -> Array:
        return x.reshape(batch * groups, *x.shape[2:])

    parts, log_totals = pl.pallas_call(
        functools.partial(_kernel, scale=scale, window=window, slots=slots, splits=splits),
        [jax.ShapeDtypeStruct((batch * groups, splits + 1, all_rows, width), jnp.float32) for width in (size, 1)],
        grid=(batch * groups, all_rows // rows, splits + 1),
        in_specs=[
            pl.BlockSpec((None, rows, size), lambda bg, r, _: (bg, r, 0)),
            *(pl.BlockSpec((None, rows, n), lambda bg, r, _: (jax.lax.div(bg, groups), r, 0)) for n in (1, columns)),
            *[of_head(columns, size)] * 2,
            *[pl.BlockSpec((layers, None, capacity, head_size), lambda bg, *_: (0, bg, 0, 0))] * 2,
            of_row(capacity),
            of_row(2),
            pl.BlockSpec((1,), lambda *_: (0,)),
        ],
        out_specs=[pl.BlockSpec((None, None, rows, n), lambda bg, r, split: (bg, split, r, 0)) for n in (size, 1)],
        compiler_params=pltriton.CompilerParams(num_warps=WARPS, num_stages=STAGES),
        interpret=interpret,
        name="pardec_attend",
    )(
        *(by_head(folded.queries), folded.positions, folded.mask),
        *map(by_head, (folded.keys, folded.values)),
        *(x.reshape(layers, batch * groups, capacity, head_size) for x in (past.keys, past.values)),
        past.positions,
        jnp.stack(slots_needed(new, past, window), 1),
        jnp.full(1, past.layer, jnp.int32),
    )
    out = (parts * jax.nn.softmax(log_totals, axis=1)).sum(1)
    return unfold(out.reshape(folded.queries.shape), queries.shape, new)


def _kernel(*refs: Any, scale: float, window: int | None, slots: int, splits: int) -> None:
    new = Folded(*refs[:5])
    keys, values, positions, span, layers, out, log_total = refs[5:]
    split = pl.program_id(2)
    queries = new.queries[...]
    size = out.shape[1]
    begin = span[0]
    end = span[1]
    layer = layers[0]

    def write(softmax: Softmax) -> None:
        out[...] = softmax.result()
        log_total[...] = jnp.where(softmax.total > 0, softmax.peak + jnp.log(softmax.total), HIDDEN)

    def with_cached(block: Array, softmax: Softmax) -> Softmax:
        some = pl.ds(block * slots, slots)
        filled = block * slots + jnp.arange(slots) < end
        inside = filled[:, None] & (jnp.arange(size) < keys.shape[2])[None, :]
        k, v = (pltriton.load(ref.at[layer, some, pl.ds(0, size)], mask=inside, other=0) for ref in (keys, values))
        visible = filled[None, :]
        if window is not None:
            theirs = pltriton.load(positions.at[some], mask=filled, other=0)
            visible &= near(new.positions[...], theirs[None, :], window)
        return softmax.including(queries, k, v, visible, scale)

    def with_new(block: Array, softmax: Softmax) -> Softmax:
        some = pl.ds(block * slots, slots)
        return softmax.including(queries, new.keys[some, :], new.values[some, :], new.mask[:, some] != 0, scale)

    @pl.when(split < splits)
    def attend_to_share_of_cache() -> None:
        first = jax.lax.div(begin, slots)
        count = jax.lax.div(end + slots - 1, slots) - first
        start, stop = (first + jax.lax.div(count * share, splits) for share in (split, split + 1))
        write(jax.lax.fori_loop(start, stop, with_cached, Softmax.empty(*out.shape)))

    @pl.when(split == splits)
    def attend_to_new_tokens() -> None:
        write(jax.lax.fori_loop(0, new.keys.shape[0] // slots, with_new, Softmax.empty(*out.shape)))
