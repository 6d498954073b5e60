"""Grows a draft tree level by level, for drafters whose network is best called on several nodes at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.drafting.tree import Tree

# From a level's tokens, each one's parent within the level before, and a carry: children's tokens and chances.
Expand = Callable[[Int[Array, " k"], Int[Array, " k"], Any], tuple[Int[Array, "k c"], Float[Array, "k c"], Any]]


def beam_tree(expand: Expand, root: Int[Array, ""], carry: Any, *, depth: int, beam: int, nodes: int) -> Tree:
    """Expands the `beam` likeliest of each level, and keeps the likeliest `nodes` (EAGLE-2, arXiv 2406.16858)."""
    first = jnp.zeros(1, jnp.int32)
    tokens, parents, scores = root[None], first, jnp.ones(1)
    edge, origins = first, first
    for _ in range(depth):
        children, chances, carry = expand(tokens[edge], origins, carry)
        level = (scores[edge, None] * jnp.nan_to_num(chances).clip(0, 1)).ravel()
        best = jax.lax.top_k(level, min(beam, len(level)))[1]
        parents = jnp.append(parents, jnp.repeat(edge, children.shape[1]))
        edge, origins = len(tokens) + best, best // children.shape[1]
        tokens, scores = jnp.append(tokens, children), jnp.append(scores, level)
    return Tree(tokens, parents, scores > 0, scores).best(nodes)[0]
