"""The parts of drafters that retrieve: matches in a text, a trie of what followed them, and a table of n-grams."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt

from pardec.core.ranking import top_k
from pardec.drafting.tree import Tree


def suffix_matches(text: Int[Array, " n"], context: Int[Array, " c"]) -> Int[Array, " n"]:
    """Matches the end of a context at every place of a text.

    Args:
        text: The tokens to search.
        context: The latest tokens, newest first, as from `Row.recent`. A negative token matches nothing.

    Returns:
        For each place of the text, the length of the longest suffix of the context that ends there.

    Example:
        >>> pardec.suffix_matches(jnp.array([7, 8, 9, 8]), jnp.array([8, 7])).tolist()
        [0, 2, 0, 1]
    """
    ends = jnp.arange(len(text))
    agrees = jnp.ones(len(text), bool)
    matched = jnp.zeros_like(ends)
    for back, token in enumerate(context):
        agrees &= (ends >= back) & (jnp.roll(text, back) == token) & (token >= 0)
        matched += agrees
    return matched


def continuations(text: Int[Array, " n"], matched: Int[Array, " n"], count: int, depth: int) -> Int[Array, "count d"]:
    """Copies what follows the longest matches in a text. A match with nothing after it does not count.

    Args:
        text: The tokens to copy from.
        matched: What `suffix_matches` returned for them.
        count: How many of the longest matches to take, from the latest back.
        depth: How many tokens to copy after each.

    Returns:
        The continuations, with -1 where there is nothing.

    Example:
        >>> pardec.continuations(jnp.array([8, 9, 8, 5, 8]), jnp.array([1, 0, 1, 0, 1]), count=2, depth=2).tolist()
        [[5, 8], [9, 8]]
    """
    matched = jnp.where(jnp.append(text[1:], -1) >= 0, matched, 0)
    is_longest = (matched == matched.max()) & (matched > 0)
    found, ends = top_k(jnp.where(is_longest, jnp.arange(len(text), dtype=jnp.float32), -1), min(count, len(text)))
    following = text.at[ends[:, None] + 1 + jnp.arange(depth)].get(mode="fill", fill_value=-1)
    return jnp.where(found[:, None] >= 0, following, -1)


def counted_tree(branches: Int[Array, "k d"], nodes: int, weights: Float[Array, " k"] | float = 1.0) -> Tree:
    """Joins branches by their common prefixes, and keeps the nodes that most of them pass (REST, arXiv 2311.08252).

    Args:
        branches: The continuations. One ends at its first negative token.
        nodes: The size of the tree at most.
        weights: What each branch counts.

    Returns:
        The tree. A score is the share of the weight that passes the node, halved at each depth.

    Example:
        >>> pardec.counted_tree(jnp.array([[5, 6], [7, 8], [5, 9]]), nodes=2).tokens[1:].tolist()
        [5]
    """
    valid = (branches >= 0).cumprod(1) == 1
    shares_prefix = ((branches[:, None] == branches).cumprod(2) == 1) & valid
    first = shares_prefix.argmax(1)  # the branch whose node stands for all with that prefix
    weights = weights * valid[:, 0]
    shares = (shares_prefix * weights[:, None]).sum(1) / weights.sum().clip(1e-30)
    depths = jnp.arange(branches.shape[1])
    parents = jnp.where(depths == 0, 0, jnp.roll(first, 1, 1) * len(depths) + depths)
    tree = Tree.branches(branches, valid & (first == jnp.arange(len(branches))[:, None]))
    scores = jnp.append(1.0, shares * 0.5 ** (1 + depths))
    return tree._replace(parents=jnp.append(0, parents), scores=scores).best(nodes)[0]


class NgramTable(NamedTuple):
    """A hash table from a context of any length to its k heaviest successors. A new context evicts another.

    Attributes:
        keys: The hash of the context in each slot.
        tokens: Its successors, heaviest first, and then -1.
        weights: The summed weight of each successor.
        counts: How often the context was added.

    Example:
        >>> table = pardec.NgramTable.empty(slots=64, successors=2)
        >>> table = table.add(jnp.array([[3, 4]]), jnp.array([[9]]), jnp.ones((1, 1)), jnp.array([True]))
        >>> table.get(jnp.array([3, 4]))[0].tolist()
        [9, -1]
    """

    keys: UInt[Array, " slots"]
    tokens: Int[Array, "slots k"]
    weights: Float[Array, "slots k"]
    counts: Int[Array, " slots"]

    @classmethod
    def empty(cls, slots: int, successors: int) -> "NgramTable":
        """Returns a table with room for `slots` contexts, and that many `successors` of each."""
        shape = (slots, successors)
        return cls(jnp.zeros(slots, jnp.uint32), jnp.full(shape, -1), jnp.zeros(shape), jnp.zeros(slots, jnp.int32))

    def get(self, context: Int[Array, " c"]) -> tuple[Int[Array, " k"], Float[Array, " k"], Int[Array, ""]]:
        """Returns the successors or -1, their summed weights in falling order, and how often the context was added."""
        key, slot = self._place(context)
        is_known = self.keys[slot] == key
        return jnp.where(is_known, self.tokens[slot], -1), is_known * self.weights[slot], is_known * self.counts[slot]

    def add(
        self,
        contexts: Int[Array, "n c"],
        tokens: Int[Array, "n j"],
        weights: Float[Array, "n j"],
        wanted: Bool[Array, " n"],
    ) -> "NgramTable":
        """Adds weight to the successors of some contexts, one context after the other.

        Args:
            contexts: The contexts.
            tokens: Distinct successors of each.
            weights: The weight that each successor gains.
            wanted: Which contexts to add.

        Returns:
            The new table.
        """

        def add_one(table: NgramTable, entry: tuple[Array, Array, Array, Array]) -> tuple[NgramTable, None]:
            context, tokens, weights, is_wanted = entry
            old_tokens, old_weights, count = table.get(context)
            same = tokens[:, None] == old_tokens
            sums = jnp.append(weights + (same * old_weights).sum(1), old_weights * ~same.any(0))
            sums, places = jax.lax.top_k(sums, len(old_tokens))
            key, slot = table._place(context)
            new = NgramTable(key, jnp.where(sums > 0, jnp.append(tokens, old_tokens)[places], -1), sums, count + 1)
            slot = jnp.where(is_wanted, slot, len(table.keys))
            return jax.tree.map(lambda field, value: field.at[slot].set(value, mode="drop"), table, new), None

        return jax.lax.scan(add_one, self, (contexts, tokens, weights, wanted))[0]

    def _place(self, context: Int[Array, " c"]) -> tuple[UInt[Array, ""], Int[Array, ""]]:
        key = jnp.uint32(1)
        for token in context.astype(jnp.uint32):
            key = (key + token + 1) * jnp.uint32(0x9E3779B1)
            key ^= key >> 15
        return key, (key % len(self.keys)).astype(jnp.int32)
