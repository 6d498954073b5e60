"""Puts a prefilled row into a batch that is under way, and what earlier rows have left into a new one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt

from pardec.core.lasting import lasting_values, with_lasting_values
from pardec.core.loop import Loop
from pardec.core.model import Cache, Model
from pardec.core.strategy import Strategy
from pardec.models.cache import Entries, KeyValueCache, Pending

SLOTS_AT_ONCE = 128


def can_join(loop: Loop, newcomer: Loop) -> bool:
    """Returns whether each array of a batch has one axis for the rows. A state that the rows share has none."""
    if len({jax.tree.structure(loop), jax.tree.structure(newcomer)}) > 1:
        return False
    return all(len(_row_axes(*pair)) == 1 for pair in zip(*map(jax.tree.leaves, (loop, newcomer)), strict=True))


def join(model: Model, strategy: Strategy, loop: Loop, newcomer: Loop, row: Int[Array, ""]) -> Loop:
    """Returns the batch with the newcomer, a batch of one, in place of a row."""

    def put(many: Array, one: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(many, one, row, *_row_axes(many, one))

    def put_part(many: Any, one: Any) -> Any:
        if not isinstance(many, Cache):
            return put(many, one)

        def put_stack(stack: Any, own: Any) -> Any:
            is_stack = isinstance(stack, KeyValueCache)
            return _put_filled(stack, own, row, one.length[0]) if is_stack else put_part(stack, own)

        def is_whole(part: Any) -> bool:
            return isinstance(part, KeyValueCache | Cache) and part is not many

        return jax.tree.map(put_stack, many, one, is_leaf=is_whole)

    return jax.tree.map(put_part, loop, newcomer, is_leaf=lambda part: isinstance(part, Cache))


def fork(
    model: Model, strategy: Strategy, loop: Loop, prefilled: Loop, seed: Array, indices: UInt[Array, " B"], shares: bool
) -> Loop:
    """Returns the batch with a batch of one in every row, each with noise of its own.

    If it `shares`, only row 0 gets the target's keys and values, and the others read them there.
    """
    length = prefilled.cache.length

    def put(row: Array, loop: Loop) -> Loop:
        cache = dataclasses.replace(prefilled.cache, length=length * (row == 0)) if shares else prefilled.cache
        return join(model, strategy, loop, prefilled._replace(cache=cache), row)

    loop = jax.lax.fori_loop(0, len(indices), put, loop)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), indices)
    loop = loop._replace(rows=dataclasses.replace(loop.rows, key=keys))
    if not shares:
        return loop
    cache = dataclasses.replace(loop.cache, length=jnp.tile(length, len(indices)), shared=prefilled.cache.filled[0])
    return loop._replace(cache=cache)


def restore(
    model: Model, strategy: Strategy, loop: Loop, entries: tuple[Entries, ...], valid: Bool[Array, "B T"]
) -> Loop:
    """Takes the place of a chunk of prefill, with keys and values that an earlier run computed."""
    positions = loop.cache.length[:, None] + jnp.arange(valid.shape[1], dtype=jnp.int32)
    pending = Pending(entries, positions, jnp.zeros(valid.shape))
    return loop._replace(cache=loop.cache.with_pending(pending).commit(valid))


def inherit(model: Model, strategy: Strategy, loop: Loop, values: list[Any]) -> Loop:
    """Gives every row the `Lasting` values that an earlier row has left."""
    spread = jax.tree.map(lambda own, left: jnp.broadcast_to(left, own.shape), lasting_values(loop.state), values)
    return loop._replace(state=with_lasting_values(loop.state, spread))


def _row_axes(many: Array, one: Array) -> list[int]:
    if many.ndim != one.ndim:
        return []
    return [axis for axis in range(many.ndim) if many.shape[axis] != one.shape[axis]]


def _put_filled(stack: KeyValueCache, own: KeyValueCache, row: Array, length: Array) -> KeyValueCache:
    """Copies only the filled slots, since the others take no memory until they are touched."""
    width = min(SLOTS_AT_ONCE, own.keys.shape[3])

    def put_chunk(chunk: Array, stack: KeyValueCache) -> KeyValueCache:
        def put(many: Array, one: Array) -> Array:
            slots = jax.lax.dynamic_slice_in_dim(one, chunk * width, width, 3)
            return jax.lax.dynamic_update_slice(many, slots, (0, row, 0, chunk * width, 0))

        return jax.tree.map(put, stack, own)

    return jax.lax.fori_loop(0, -(-length // width), put_chunk, stack)
