"""One row's candidates while K draft models grow them into a tree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.drafting.tree import Tree
from pardec.strategies.speculation.calibration import chances_of, scored

UNEXPANDED = -1


class Pool(NamedTuple):
    tree: Tree
    chances: Float[Array, " P"]  # given the parent
    claims: Float[Array, "K P"]  # each draft's, before calibration; 0 where it has not spoken
    slots: Int[Array, "K P"]  # in each draft's memory, once it has read the node

    @classmethod
    def of(cls, seeds: Tree, size: int, drafts: int) -> "Pool":
        def padded(field: Array) -> Array:
            return jnp.pad(field, (0, size - len(field)))

        tree, chances = jax.tree.map(padded, seeds.keeping(seeds.valid)), padded(chances_of(seeds))
        return cls(tree, chances, jnp.zeros((drafts, size)), jnp.full((drafts, size), UNEXPANDED)).rescored()

    def rescored(self) -> "Pool":
        return self._replace(tree=scored(self.tree, self.chances * self.tree.valid))

    def children_of(self, nodes: Int[Array, " k"]) -> Bool[Array, "k P"]:
        return ((self.tree.parents == nodes[:, None]) & self.tree.valid).at[:, 0].set(False)

    def path_to(self, node: Int[Array, ""]) -> tuple[Int[Array, " P"], Int[Array, ""]]:
        """The guesses that lead to it, and their number."""
        guesses = self.tree.ancestors()[node].at[0].set(False)
        return self.tree.tokens[jnp.nonzero(guesses, size=len(guesses))[0]], guesses.sum()

    def best_leaf(self) -> tuple[Int[Array, ""], Bool[Array, ""]]:
        """The likeliest node that no draft has read and that has no children, and whether there is one."""
        is_parent = self.children_of(jnp.arange(len(self.chances))).any(1)
        scores = self.tree.scores * ((self.slots == UNEXPANDED).all(0) & ~is_parent & self.tree.valid)
        return scores.argmax(), scores.max() > 0

    def slots_of(self, level: int, nodes: Bool[Array, "*rows P"], size: int) -> Bool[Array, "*rows size"]:
        """Where a draft's memory holds those nodes."""
        return (nodes[..., None] & (self.slots[level][:, None] == jnp.arange(size))).any(-2)

    def with_nodes(self, start: Int[Array, ""], tokens: Array, parents: Array, valid: Array, chances: Array) -> "Pool":
        """Written from `start` on."""
        fields = zip((*self.tree[:3], self.chances), (tokens, parents, valid, chances), strict=True)
        *written, chances = (write_at(start, old, new) for old, new in fields)
        return self._replace(tree=Tree._make([*written, self.tree.scores]), chances=chances).rescored()

    def grafted(self, start: Int[Array, ""], node: Int[Array, ""], twig: Tree) -> "Pool":
        """With the guesses of `twig`, whose root is `node`."""
        parents, chances = jnp.where(twig.parents == 0, node, start + twig.parents - 1), chances_of(twig)
        return self.with_nodes(start, twig.tokens[1:], parents[1:], twig.valid[1:], chances[1:])


def write_at(start: Int[Array, ""], old: Array, new: Array) -> Array:
    return jax.lax.dynamic_update_slice(old, new.ravel().astype(old.dtype), (start,))
