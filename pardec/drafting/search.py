"""Two searches for one row's draft tree: best first where a node is cheap, and by level where a network expands it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import is_traced
from pardec.drafting.tree import Tree
from pardec.kernels.operands import max_of_rows
from pardec.kernels.target import platform

ExpandNode = Callable[[Any], tuple[Int[Array, " k"], Float[Array, " k"], Any]]
ExpandLevel = Callable[[Int[Array, " k"], Int[Array, " k"], Any], tuple[Int[Array, "k c"], Float[Array, "k c"], Any]]


class _Frontier(NamedTuple):
    """Row i holds the children of node i. A child that has joined the tree has the score 0."""

    tokens: Int[Array, "N k"]
    scores: Float[Array, "N k"]
    contexts: Any


def best_first_tree(expand: ExpandNode, root: Any, nodes: int, min_score: float = 0, levels: int = 8) -> Tree:
    """Finds the likeliest nodes, always adding the best child of those found so far.

    Args:
        expand: Takes a node's context, and returns its children's tokens, draft probabilities and contexts.
        root: The root's context, which is any pytree.
        nodes: The size of the tree.
        min_score: The score at or below which the search stops.
        levels: An accelerator expands a whole level at once, and finds the same nodes down to this depth.

    Returns:
        The tree.

    Example:
        >>> def expand(token):
        ...     return successors[token], probabilities[token], successors[token]
        >>> tree = pardec.best_first_tree(expand, row.root, nodes=8)
    """

    def has_more(carry: tuple[Array, Tree, _Frontier]) -> Array:
        node, _, frontier = carry
        return (node < nodes) & (frontier.scores.max() > min_score)

    def add_best(carry: tuple[Array, Tree, _Frontier]) -> tuple[Array, Tree, _Frontier]:
        node, tree, frontier = carry
        parent, rank = jnp.unravel_index(frontier.scores.argmax(), frontier.scores.shape)
        token, score, context = jax.tree.map(lambda field: field[parent, rank], frontier)
        tokens, probabilities, contexts = expand(context)
        frontier = frontier._replace(scores=frontier.scores.at[parent, rank].set(0))
        frontier = _with_row(frontier, node, _Frontier(tokens, score * probabilities, contexts))
        return node + 1, _with_row(tree, node, Tree(token, parent, jnp.bool(True), score)), frontier

    first = _Frontier(*expand(root))
    frontier = jax.tree.map(lambda row: jnp.zeros((nodes, *row.shape), row.dtype).at[0].set(row), first)
    if platform() != "cpu" and nodes > 1:
        tree = _by_level(expand, frontier, min(levels, nodes - 1)).best(nodes)[0]
        return tree.keeping(tree.scores > min_score)
    bare = Tree.chain(jnp.zeros(nodes - 1, jnp.int32), valid=False)
    return jax.lax.while_loop(has_more, add_best, (jnp.int32(1), bare, frontier))[1]


def _by_level(expand: ExpandNode, frontier: _Frontier, levels: int) -> Tree:
    """Returns each level's likeliest nodes, as many as the frontier has rows."""
    width, branches = frontier.scores.shape

    def next_level(frontier: _Frontier, first_parent: Array) -> tuple[_Frontier, Tree]:
        origins, ranks = jnp.divmod(jax.lax.top_k(frontier.scores.ravel(), width)[1], branches)
        tokens, scores, contexts = jax.tree.map(lambda field: field[origins, ranks], frontier)
        children, probabilities, contexts = jax.vmap(expand)(contexts)
        level = Tree(tokens, (first_parent + origins).clip(0), scores > 0, scores)
        return _Frontier(children, scores[:, None] * probabilities.clip(0, 1), contexts), level

    frontier = frontier._replace(scores=frontier.scores.clip(0, 1))
    _, found = jax.lax.scan(next_level, frontier, 1 + width * jnp.arange(-1, levels - 1))
    return jax.tree.map(jnp.append, Tree.chain(jnp.zeros(0, jnp.int32)), found)


def beam_tree(
    expand: ExpandLevel, root: Int[Array, ""], carry: Any, *, depth: int, beam: int, nodes: int, min_score: float = 0
) -> Tree:
    """Expands the `beam` likeliest nodes of each level, and keeps the likeliest `nodes` (EAGLE-2, arXiv 2406.16858).

    Args:
        expand: Takes a level's tokens, the place of each one's parent in the level before, and the carry. It returns
            their children's tokens and draft probabilities, and the next carry.
        root: The root's token.
        carry: The first carry, which may change its shapes from level to level.
        depth: The number of levels.
        beam: The nodes to expand in each.
        nodes: The size of the tree.
        min_score: Nodes with a lower score are dropped. If it is above 0, the search ends with the first level that
            adds no node to any row's tree.

    Returns:
        The tree.

    Example:
        >>> def expand(tokens, parents, carry):
        ...     return successors[tokens], probabilities[tokens], carry
        >>> tree = pardec.beam_tree(expand, row.root, (), depth=3, beam=2, nodes=8)
    """
    prunes = is_traced(min_score) or min_score > 0
    tokens = root[None]
    scores = jnp.ones(1)
    parents = jnp.zeros(1, jnp.int32)
    frontier = jnp.zeros(1, jnp.int32)
    origins = jnp.zeros(1, jnp.int32)
    for level in range(depth):
        expand_level = functools.partial(expand, tokens[frontier], origins, carry)
        if level and prunes:
            leader = scores[frontier[0]]
            rank = ((scores >= leader) & (jnp.arange(len(scores)) < frontier[0])).sum()
            children, probabilities, carry = _or_zeros(expand_level, (leader >= min_score) & (rank < nodes))
        else:
            children, probabilities, carry = expand_level()
        level_scores = (scores[frontier, None] * jnp.nan_to_num(probabilities).clip(0, 1)).ravel()
        best = jax.lax.top_k(level_scores, min(beam, len(level_scores)))[1]
        parents = jnp.append(parents, jnp.repeat(frontier, children.shape[1]))
        frontier = len(tokens) + best
        origins = best // children.shape[1]
        tokens = jnp.append(tokens, children)
        scores = jnp.append(scores, level_scores)
    tree = Tree(tokens, parents, scores > 0, scores).best(nodes)[0]
    return tree.keeping(tree.scores >= min_score) if prunes else tree


def product_tree(
    tokens: Int[Array, "depth k"], probabilities: Float[Array, "depth k"], nodes: int, min_score: float = 0
) -> Tree:
    """Finds the likeliest nodes where each depth has the same candidates on every path, as from independent heads.

    Args:
        tokens: The candidates at each depth.
        probabilities: Their draft probabilities. A node's score is the product along its path.
        nodes: The size of the tree.
        min_score: The score at or below which the search stops.

    Returns:
        The tree.

    Example:
        >>> tree = pardec.product_tree(jnp.array([[5, 6], [7, 8]]), jnp.array([[0.9, 0.1], [0.6, 0.4]]), nodes=4)
        >>> tree.tokens[1:].tolist()
        [5, 7, 8]
    """
    padded = jnp.pad(probabilities, ((0, 1), (0, 0)))

    def expand(depth: Array) -> tuple[Array, Array, Array]:
        return tokens[depth], padded[depth], jnp.full(tokens.shape[1], depth + 1)

    return best_first_tree(expand, jnp.int32(0), nodes, min_score, levels=len(tokens))


def _or_zeros(compute: Callable[[], Any], is_needed: Bool[Array, ""]) -> Any:
    compute = jax.jit(compute)  # so that it is traced once
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))
    return jax.lax.cond(max_of_rows(is_needed), compute, lambda: zeros)


def _with_row(arrays: Any, index: Array, row: Any) -> Any:
    return jax.tree.map(lambda array, value: array.at[index].set(value), arrays, row)
