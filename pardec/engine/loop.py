"""The decoding loop as three pure functions: `start`, `prefill` and `decode`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt

from pardec.engine.row import Row
from pardec.engine.sampling import Sampler
from pardec.engine.strategy import Chunk, Model, State, Step, Strategy
from pardec.models.cache import Cache


class Batch(NamedTuple):
    """Prompts in a buffer that also has room for their outputs. A row whose limit is its length is padding."""

    tokens: Int[Array, "B S"]
    lengths: Int[Array, " B"]
    limits: Int[Array, " B"]
    indices: UInt[Array, " B"]  # each prompt's place in the input
    seed: UInt[Array, ""]
    sampler: Sampler
    end_tokens: Int[Array, " ends"]


class Loop(NamedTuple):
    rows: Row
    cache: Cache
    state: State
    end_tokens: Int[Array, " ends"]
    passes: Int[Array, " B"]
    token_passes: Int[Array, "B S"]  # the pass, from 1, that gave each token


def start(model: Model, strategy: Strategy, batch: Batch, vocab_size: int) -> Loop:
    size, capacity = batch.tokens.shape
    rows = Row(
        tokens=batch.tokens,
        length=batch.lengths,
        prompt_length=batch.lengths,
        limit=batch.limits,
        done=batch.lengths >= batch.limits,
        key=jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(batch.seed), batch.indices),
        sampler=jax.tree.map(lambda setting: jnp.full(size, setting), batch.sampler),
        vocab_size=vocab_size,
    )
    cache = model.empty_cache(size, capacity)
    return Loop(
        rows, cache, strategy.start(rows), batch.end_tokens, jnp.zeros_like(batch.lengths), jnp.zeros_like(batch.tokens)
    )


def prefill(model: Model, strategy: Strategy, loop: Loop, width: int) -> Loop:
    """Reads the next `width` tokens of each prompt. The last token stays out: it is the first pass's root."""
    positions = loop.cache.length[:, None] + jnp.arange(width, dtype=jnp.int32)
    valid = (positions < loop.rows.length[:, None] - 1) & ~loop.rows.done[:, None]
    positions = jnp.where(valid, positions, 0)
    tokens = jnp.take_along_axis(loop.rows.tokens, positions, 1)
    hidden, cache = model(tokens, positions, jnp.tri(width, dtype=bool) & valid[:, :, None], loop.cache)
    state = strategy.read(loop.state, loop.rows, Chunk(tokens, positions, valid, hidden, model.logits(hidden, valid)))
    return loop._replace(cache=cache.commit(valid), state=state)


def decode(model: Model, strategy: Strategy, loop: Loop, steps: Int[Array, ""], halted: Bool[Array, " B"]) -> Loop:
    """Makes up to `steps` passes, until every row is done. The host halts rows that met a stop string."""

    def unfinished(carry: tuple[Loop, Array]) -> Array:
        loop, taken = carry
        return (taken < steps) & ~loop.rows.done.all()

    def take_step(carry: tuple[Loop, Array]) -> tuple[Loop, Array]:
        loop, taken = carry
        return _advance(loop, strategy.step(loop.state, loop.rows, model, loop.cache)), taken + 1

    loop = loop._replace(rows=dataclasses.replace(loop.rows, done=loop.rows.done | halted))
    return jax.lax.while_loop(unfinished, take_step, (loop, jnp.int32(0)))[0]


def _advance(loop: Loop, step: Step) -> Loop:
    """Takes a step's tokens up to the first end token or the limit."""
    rows = loop.rows
    offered = jnp.arange(step.tokens.shape[1]) < jnp.minimum(step.counts, rows.limit - rows.length)[:, None]
    offered &= ~rows.done[:, None]
    ends = offered & (step.tokens[..., None] == loop.end_tokens).any(-1)
    taken = offered & (ends.cumsum(1) - ends == 0)

    passes = loop.passes + ~rows.done
    is_new = jnp.arange(rows.tokens.shape[1]) >= rows.length[:, None]
    rows = jax.vmap(Row.append)(rows, step.tokens, taken.sum(1, jnp.int32))
    rows = dataclasses.replace(rows, done=rows.done | ends.any(1) | (rows.length >= rows.limit))
    token_passes = jnp.where(is_new, passes[:, None], loop.token_passes)
    return Loop(rows, step.cache, step.state, loop.end_tokens, passes, token_passes)
