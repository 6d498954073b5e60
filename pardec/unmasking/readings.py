"""What is read from each position's logits. On a CPU that can cost more than the pass, so only open positions pay."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.ranking import top_k
from pardec.core.row import HOLE, Row
from pardec.kernels.target import platform

CHUNK = 4  # positions that are read together
FEW_LOGITS = 2**18  # in a window, for which a loop would cost more than it saves


class Reading(NamedTuple):
    """The token drawn for each position, and what the model's own distribution says there."""

    drawn: Int[Array, "*W"]
    drawn_logprob: Float[Array, "*W"]
    known_logprob: Float[Array, "*W"]
    margin: Float[Array, "*W"]
    entropy: Float[Array, "*W"]


def read(row: Row, logits: Float[Array, "W V"], positions: Int[Array, " W"], wanted: Bool[Array, " W"]) -> Reading:
    """Reads a window of a row that holds the canvas. The result means something only at the wanted positions."""
    read_all = jax.vmap(functools.partial(_read_one, row))
    if platform() != "cpu" or logits.size <= FEW_LOGITS or len(wanted) <= CHUNK:
        return read_all(logits, positions)

    wanted_first = jnp.argsort(~wanted)

    def read_chunk(index: Int[Array, ""], reading: Reading) -> Reading:
        places = jax.lax.dynamic_slice_in_dim(wanted_first, index * CHUNK, CHUNK)
        chunk = read_all(logits[places], positions[places])
        return jax.tree.map(lambda whole, part: whole.at[places].set(part), reading, chunk)

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(read_all, logits, positions))
    return jax.lax.fori_loop(0, -(-wanted.sum() // CHUNK), read_chunk, empty)


def _read_one(row: Row, logits: Float[Array, " V"], position: Int[Array, ""]) -> Reading:
    # The draw treats the position as masked, so that no penalty counts a revisable token against itself.
    tokens = row.tokens.at[position].set(HOLE, mode="drop")
    drawn = dataclasses.replace(row, tokens=tokens).sample(logits, position)
    logprobs = jax.nn.log_softmax(logits)
    best, second = jnp.exp(top_k(logprobs, 2)[0])
    return Reading(
        drawn=drawn,
        drawn_logprob=logprobs[drawn],
        known_logprob=logprobs[row.tokens[position]],
        margin=best - second,
        entropy=-(jnp.exp(logprobs) * logprobs.clip(-1e4)).sum(),
    )
