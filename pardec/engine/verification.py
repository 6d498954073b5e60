"""Decides how much of a draft tree stands."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.engine.row import Row
from pardec.engine.tree import Tree


class Verdict(NamedTuple):
    node: Int[Array, ""]  # the last accepted node; 0 if no guess stands
    token: Int[Array, ""]  # the token that follows it


def match_samples(tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Plain decoding that goes on for as long as the tree holds the logits it needs. Exact for any tree.

    Only the accepted path is sampled, and each draw sees the ones before it, as a penalty requires.
    """
    nodes = jnp.arange(len(tree.tokens))

    def draw(walk: tuple[Bool[Array, " N"], Row, Verdict]) -> tuple[Bool[Array, " N"], Row, Verdict]:
        matching, row, _ = walk  # several nodes match where siblings guessed the same token
        node = matching.argmax().astype(jnp.int32)
        token = row.sample(logits[node], row.length)
        matching = matching[tree.parents] & (tree.tokens == token) & tree.valid & (nodes > 0)
        return matching, row.append(token[None], 1), Verdict(node, token)

    start = (nodes == 0, row, Verdict(jnp.int32(0), jnp.int32(0)))
    return jax.lax.while_loop(lambda walk: walk[0].any(), draw, start)[2]
