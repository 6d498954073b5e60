"""Draft trees of fixed size, and how several merge under one node budget."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int


class Tree(NamedTuple):
    """Draft tokens that may follow a row's newest token. Node 0 is that token, the root, which the step fills in.

    Attributes:
        tokens: The token of each node.
        parents: The parent of each node, which comes before it.
        valid: False for a node that is not verified; nor are its descendants.
        scores: The probability that the path to each node is accepted. Merges and budgets keep the highest.

    Example:
        >>> tree = pardec.Tree.branches(jnp.array([[5, 6], [7, 8]]))  # root -> 5 -> 6, and root -> 7 -> 8
        >>> tree.parents.tolist()
        [0, 0, 1, 0, 3]
    """

    tokens: Int[Array, " N"]
    parents: Int[Array, " N"]
    valid: Bool[Array, " N"]
    scores: Float[Array, " N"]

    @classmethod
    def chain(cls, guesses: Int[Array, " n"], valid: ArrayLike = True, chances: ArrayLike = 0.5) -> "Tree":
        """Builds the tree of one continuation.

        Args:
            guesses: The draft tokens after the root.
            valid: Which of them are drafted, or one value for all.
            chances: Each one's acceptance probability, given those before it, or one value for all.

        Returns:
            The tree, with the root as node 0 and then the draft tokens.

        Example:
            >>> pardec.Tree.chain(jnp.array([5, 6]), chances=0.5).scores.tolist()
            [1.0, 0.5, 0.25]
        """
        guesses = jnp.asarray(guesses)
        if guesses.ndim != 1:
            raise ValueError(f"Tree.chain takes the tokens of one row, with shape [n], not {list(guesses.shape)}.")
        return cls.branches(guesses[None], valid, chances)

    @classmethod
    def branches(cls, guesses: Int[Array, "k n"], valid: ArrayLike = True, chances: ArrayLike = 0.5) -> "Tree":
        """Builds the tree of several chains from the root. Equal prefixes stay apart; `merge_trees` joins them.

        Args:
            guesses: The draft tokens of each chain.
            valid: Which of them are drafted. It is broadcast to their shape.
            chances: Each one's acceptance probability, given those before it. It is broadcast too.

        Returns:
            The tree, with the root as node 0 and then the chains, one after the other.

        Example:
            >>> pardec.Tree.branches(jnp.array([[5, 6], [7, 8]])).tokens[1:].tolist()
            [5, 6, 7, 8]
        """
        guesses = jnp.asarray(guesses)
        parents = jnp.arange(guesses.size, dtype=jnp.int32).reshape(guesses.shape).at[:, :1].set(0)
        scores = jnp.broadcast_to(jnp.asarray(chances, jnp.float32), guesses.shape).cumprod(1)
        return cls(
            tokens=jnp.insert(guesses.ravel(), 0, 0),
            parents=jnp.insert(parents.ravel(), 0, 0),
            valid=jnp.insert(jnp.broadcast_to(valid, guesses.shape).ravel(), 0, True),
            scores=jnp.insert(scores.ravel(), 0, 1),
        )

    def ancestors(self) -> Bool[Array, "N N"]:
        """Returns the tree's attention mask: row i marks node i and its ancestors."""
        return _ancestors(self.parents)

    def depths(self) -> Int[Array, " N"]:
        """Returns each node's distance from the root."""
        return self.ancestors().sum(1, jnp.int32) - 1

    def levels(self) -> Int[Array, ""]:
        """Returns the number of nodes on the longest valid path, the root included."""
        return 1 + jnp.where(self.valid, self.depths(), 0).max()

    def paths(self) -> Int[Array, "N N"]:
        """Returns in row i the draft tokens that lead to node i, its own included, and then -1."""
        at_depth = self.depths()[:, None] == 1 + jnp.arange(len(self.tokens))
        return jnp.where(self.ancestors()[:, :, None] & at_depth, self.tokens[:, None], -1).max(1)

    def keeping(self, wanted: Bool[Array, " N"]) -> "Tree":
        """Returns the tree, valid only where a node and all its ancestors are valid and wanted."""
        unfit = ~(self.valid & wanted).at[0].set(True)
        return self._replace(valid=~(self.ancestors() & unfit).any(1))

    def best(self, budget: int) -> tuple["Tree", Int[Array, " budget"]]:
        """Returns the nodes with the highest scores, and where they were. No child may outrank its parent."""
        scores = jnp.where(self.valid, self.scores, 0)
        kept = jnp.sort(jax.lax.top_k(scores, min(budget, len(scores)))[1])  # a tie goes to the earlier node
        parents = (self.parents[kept, None] == kept).argmax(1)
        return Tree(self.tokens[kept], parents, scores[kept] > 0, scores[kept]), kept

    def conditionals(self) -> Float[Array, " N"]:
        """Returns each node's acceptance probability, given that its parent is accepted."""
        scores = self.scores.at[0].set(1)
        return (scores / scores[self.parents].clip(1e-9)).clip(0, 1).at[0].set(1)

    def with_conditionals(self, conditionals: Float[Array, " N"]) -> "Tree":
        """Returns the tree with the products of these probabilities along each path as its scores."""
        return self._replace(scores=jnp.where(self.ancestors(), conditionals.at[0].set(1), 1).prod(1))

    def with_falling_scores(self) -> "Tree":
        """Returns the tree with scores from 0 to 1, and no child that outranks its parent or outlives it."""
        scores = jnp.nan_to_num(self.scores).clip(0, 1).at[0].set(1)
        return self.keeping(self.valid)._replace(scores=jnp.where(self.ancestors(), scores, 1).min(1))


def merge_trees(trees: Sequence[Tree], budget: int) -> tuple[Tree, list[Int[Array, " n"]]]:
    """Merges one row's trees. Equal paths become one node, with the best of their scores.

    Args:
        trees: The trees, which share their root.
        budget: The size of the result, which holds the likeliest distinct nodes.

    Returns:
        The merged tree, and for each tree the new place of each node, or -1.

    Example:
        >>> tree, places = pardec.merge_trees([pardec.Tree.chain([5, 6]), pardec.Tree.chain([5, 7])], budget=4)
        >>> tree.tokens[1:].tolist(), tree.parents[1:].tolist()
        ([5, 6, 7], [0, 1, 1])
    """
    sizes = [len(tree.tokens) for tree in trees]
    starts = list(itertools.accumulate(sizes[:-1], initial=0))
    trees = [tree.with_falling_scores() for tree in trees]
    tokens, _, valid, scores = (jnp.concatenate(field) for field in zip(*trees, strict=True))
    parents = jnp.concatenate([start + tree.parents.at[0].set(0) for start, tree in zip(starts, trees, strict=True)])
    paths = jnp.concatenate(
        [jnp.pad(tree.paths(), ((0, 0), (0, max(sizes) - len(tree.tokens))), constant_values=-1) for tree in trees]
    )

    # The first node with a path stands for all that have it.
    same = (paths[:, None] == paths).all(-1) & valid
    first = same.argmax(1)
    scores = jnp.where(same, scores, 0).max(1)

    # No node outranks its parent, so the best ones are connected.
    order = jnp.arange(len(tokens))
    distinct = valid & (first == order)
    outranked = distinct & ((scores > scores[:, None]) | ((scores == scores[:, None]) & (order < order[:, None])))
    kept = distinct & (outranked.sum(1) < budget)
    places = jnp.where(valid & kept[first], kept.cumsum(dtype=jnp.int32)[first] - 1, -1)
    sources = jnp.nonzero(kept, size=budget)[0]
    merged = Tree(tokens[sources], places[parents[sources]], jnp.arange(budget) < kept.sum(), scores[sources])
    return merged, jnp.split(places, starts[1:])


def new_places(kept: Int[Array, "B k"], count: int) -> Int[Array, "B count"]:
    """Returns where each of the first `count` nodes stands among those that `Tree.best` kept, or -1."""
    is_kept = kept[:, None] == jnp.arange(count)[:, None]
    return jnp.where(is_kept.any(2), is_kept.argmax(2), -1)


@jax.jit  # so that a step, which asks many times, traces it once
def _ancestors(parents: Int[Array, " N"]) -> Bool[Array, "N N"]:
    """Doubles pointers, on sets as bits, since a pool of candidates has over a hundred nodes."""
    size = len(parents)
    nodes = jnp.arange(size, dtype=jnp.uint32)
    marks = jnp.where(nodes[:, None] // 32 == nodes[::32] // 32, 1 << nodes[:, None] % 32, 0)
    jumps = parents.at[0].set(0)
    for _ in range((size - 1).bit_length()):
        marks = marks | marks[jumps]
        jumps = jumps[jumps]
    return (marks[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(size, -1)[:, :size] == 1
