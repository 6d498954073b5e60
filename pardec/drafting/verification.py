"""Decides how much of a draft tree stands."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.drafting.tree import Tree


class Verdict(NamedTuple):
    """What a verifier returns: the last accepted `node`, and the `token` after it."""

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


def longest_tolerated(
    tree: Tree, logits: Float[Array, "N V"], row: Row, tolerates: Callable[[Row, Array, Array], Bool[Array, ""]]
) -> Verdict:
    """Lossy: the longest path of guesses that `tolerates(row so far, logits, guess)` lets pass, then the likeliest."""
    paths, depths = tree.paths(), tree.depths()

    def judge(parent: Array, token: Array) -> tuple[Array, Array]:
        likelihood = jax.nn.log_softmax(logits[parent])[token]
        return tolerates(row.append(paths[parent], depths[parent]), logits[parent], token), likelihood

    tolerated, likelihoods = jax.vmap(judge)(tree.parents, tree.tokens)
    lengths = jnp.where(tree.keeping(tolerated).valid, depths, -1)
    totals = jnp.where(tree.ancestors(), likelihoods.at[0].set(0), 0).sum(1)
    node = jnp.where(lengths == lengths.max(), totals, -jnp.inf).argmax().astype(jnp.int32)
    row = row.append(paths[node], depths[node])
    return Verdict(node, row.sample(logits[node], row.length))
