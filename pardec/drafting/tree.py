"""Draft trees of fixed size: chains, best-first growth, and merging under one budget."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int


class Tree(NamedTuple):
    """Guesses at what follows a row's newest token. Node 0 is that token, which the engine fills in.

    Every other node comes after its parent. A node that is not valid is not fed, nor are its descendants.
    A score is the chance that the node is accepted; merging keeps the highest.
    """

    tokens: Int[Array, " N"]
    parents: Int[Array, " N"]
    valid: Bool[Array, " N"]
    scores: Float[Array, " N"]

    @classmethod
    def chain(cls, guesses: Int[Array, " n"], valid: ArrayLike = True, chances: ArrayLike = 0.5) -> "Tree":
        """One guessed continuation. `chances` says how likely each guess is right if those before it are."""
        guesses = jnp.asarray(guesses)
        if guesses.ndim != 1:
            raise ValueError(f"Tree.chain takes the guesses of one row, with shape [n], not {list(guesses.shape)}.")
        return cls.branches(guesses[None], valid, chances)

    @classmethod
    def branches(cls, guesses: Int[Array, "k n"], valid: ArrayLike = True, chances: ArrayLike = 0.5) -> "Tree":
        """Several chains from the root, one after the other."""
        nodes = jnp.arange(guesses.size, dtype=jnp.int32).reshape(guesses.shape)
        scores = jnp.broadcast_to(jnp.asarray(chances, jnp.float32), guesses.shape).cumprod(1)
        fields = guesses, nodes.at[:, :1].set(0), jnp.broadcast_to(valid, guesses.shape), scores
        return cls(*(jnp.insert(field.ravel(), 0, root) for field, root in zip(fields, (0, 0, True, 1), strict=True)))

    def ancestors(self) -> Bool[Array, "N N"]:
        """Row i marks node i and its ancestors, which is what node i may attend to."""
        nodes, jumps = jnp.arange(len(self.parents), dtype=jnp.uint32), self.parents.at[0].set(0)
        # As bits, since a pool of candidates has over a hundred nodes.
        marks = jnp.where(nodes[:, None] // 32 == nodes[::32] // 32, 1 << nodes[:, None] % 32, 0)
        for _ in range((len(nodes) - 1).bit_length()):
            marks, jumps = marks | marks[jumps], jumps[jumps]
        return (marks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(nodes), -1)[:, : len(nodes)] == 1

    def depths(self) -> Int[Array, " N"]:
        return self.ancestors().sum(1, jnp.int32) - 1

    def paths(self) -> Int[Array, "N N"]:
        """Row i holds the guesses that lead to node i, its own included, and then -1."""
        at_depth = self.depths()[:, None] == 1 + jnp.arange(len(self.tokens))
        return jnp.where(self.ancestors()[:, :, None] & at_depth, self.tokens[:, None], -1).max(1)

    def best(self, budget: int) -> tuple["Tree", Int[Array, " budget"]]:
        """Its likeliest nodes, and where they were. No child may outrank its parent; a tie goes to the earlier node."""
        scores = jnp.where(self.valid, self.scores, 0)
        kept = jnp.sort(jax.lax.top_k(scores, min(budget, len(scores)))[1])
        return Tree(
            self.tokens[kept], (self.parents[kept, None] == kept).argmax(1), scores[kept] > 0, scores[kept]
        ), kept

    def keeping(self, wanted: Bool[Array, " N"]) -> "Tree":
        """Valid only where a node and all guesses before it are valid and wanted."""
        unfit = ~(self.valid & wanted).at[0].set(True)
        return self._replace(valid=~(self.ancestors() & unfit).any(1))


def grow(
    expand: Callable[[Any], tuple[Int[Array, " k"], Float[Array, " k"], Any]], root: Any, budget: int, floor: float = 0
) -> Tree:
    """The `budget` likeliest nodes with scores above `floor`, found best first.

    `expand` takes a node's context, starting with `root`, and returns its children's tokens, chances and contexts.
    """
    tokens, chances, contexts = expand(root)
    # Row i of the frontier holds the children of node i; a child that has joined the tree has the score 0.
    frontier = jax.tree.map(
        lambda row: jnp.zeros((budget, *row.shape), row.dtype).at[0].set(row), (tokens, chances, contexts)
    )

    def add_best(carry: tuple[Array, Tree, Any]) -> tuple[Array, Tree, Any]:
        node, tree, frontier = carry
        parent, rank = jnp.unravel_index(frontier[1].argmax(), frontier[1].shape)
        token, score, context = jax.tree.map(lambda field: field[parent, rank], frontier)
        tokens, chances, contexts = expand(context)
        frontier = frontier[0], frontier[1].at[parent, rank].set(0), frontier[2]
        rows = (token, parent, True, score), (tokens, score * chances, contexts)
        fields, frontier = jax.tree.map(lambda field, row: field.at[node].set(row), (tuple(tree), frontier), rows)
        return node + 1, Tree(*fields), frontier

    def has_more(carry: tuple[Array, Tree, Any]) -> Array:
        return (carry[0] < budget) & (carry[2][1].max() > floor)

    bare = Tree.chain(jnp.zeros(budget - 1, jnp.int32), valid=False)
    return jax.lax.while_loop(has_more, add_best, (jnp.int32(1), bare, frontier))[1]


def merge(trees: Sequence[Tree], budget: int) -> tuple[Tree, list[Int[Array, " n"]]]:
    """The `budget` likeliest distinct nodes, and where each tree's nodes went (-1 if nowhere)."""
    starts = [sum(len(tree.tokens) for tree in trees[:index]) for index in range(len(trees))]
    trees = [tree.keeping(tree.valid) for tree in trees]
    tokens, _, valid, _ = (jnp.concatenate(field) for field in zip(*trees, strict=True))
    parents = jnp.concatenate([start + tree.parents.at[0].set(0) for start, tree in zip(starts, trees, strict=True)])
    depth = max(len(tree.tokens) for tree in trees)
    paths = jnp.concatenate(
        [jnp.pad(t.paths(), ((0, 0), (0, depth - len(t.tokens))), constant_values=-1) for t in trees]
    )

    # Nodes with one path are one guess: the first of them stands for it, with the best of their scores.
    same = (paths[:, None] == paths).all(-1) & valid
    first = same.argmax(1)
    scores = jnp.where(same, jnp.concatenate([_falling_scores(tree) for tree in trees]), 0).max(1)

    # No node outranks its parent, so the best ones are connected.
    order = jnp.arange(len(tokens))
    distinct = valid & (first == order)
    outranked = distinct & ((scores > scores[:, None]) | ((scores == scores[:, None]) & (order < order[:, None])))
    kept = distinct & (outranked.sum(1) < budget)
    places = jnp.where(valid & kept[first], kept.cumsum(dtype=jnp.int32)[first] - 1, -1)
    sources = jnp.nonzero(kept, size=budget)[0]
    merged = Tree(tokens[sources], places[parents[sources]], jnp.arange(budget) < kept.sum(), scores[sources])
    return merged, jnp.split(places, starts[1:])


def _falling_scores(tree: Tree) -> Float[Array, " N"]:
    scores = jnp.nan_to_num(tree.scores).clip(0, 1).at[0].set(1)
    return jnp.where(tree.ancestors(), scores, 1).min(1)
