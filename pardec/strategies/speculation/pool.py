"""One row's candidates while a draft model grows them into a tree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.engine.tree import Tree
from pardec.strategies.speculation.calibration import chances_of, scored

UNEXPANDED = -1


class Pool(NamedTuple):
    tree: Tree
    chances: Float[Array, " P"]  # given the parent
    claims: Float[Array, " P"]  # the draft model's, before calibration; 0 where it has not spoken
    slots: Int[Array, " P"]  # in the draft's memory, once it has read the node

    @classmethod
    def of(cls, seeds: Tree, size: int) -> "Pool":
        def padded(field: Array) -> Array:
            return jnp.pad(field, (0, size - len(field)))

        tree, chances = jax.tree.map(padded, seeds.keeping(seeds.valid)), padded(chances_of(seeds))
        return cls(tree, chances, jnp.zeros(size), jnp.full(size, UNEXPANDED)).rescored()

    def rescored(self) -> "Pool":
        return self._replace(tree=scored(self.tree, self.chances * self.tree.valid))

    def children_of(self, nodes: Int[Array, " k"]) -> Bool[Array, "k P"]:
        return ((self.tree.parents == nodes[:, None]) & self.tree.valid).at[:, 0].set(False)

    def path_to(self, node: Int[Array, ""]) -> tuple[Int[Array, " P"], Int[Array, ""]]:
        """The guesses that lead to it, and their number."""
        guesses = self.tree.ancestors()[node].at[0].set(False)
        return self.tree.tokens[jnp.nonzero(guesses, size=len(guesses))[0]], guesses.sum()

    def with_nodes(
        self, start: Int[Array, ""], tokens: Array, parents: Array, valid: Array, chances: Array, claims: Array
    ) -> "Pool":
        """Written from `start` on, and not yet scored."""

        def write(old: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice(old, new.ravel().astype(old.dtype), (start,))

        tree = Tree._make([*map(write, self.tree[:3], (tokens, parents, valid)), self.tree.scores])
        return Pool(tree, write(self.chances, chances), write(self.claims, claims), self.slots)

    def grafted(self, start: Int[Array, ""], node: Int[Array, ""], twig: Tree) -> "Pool":
        """With the guesses of `twig`, whose root is `node`."""
        parents, chances = jnp.where(twig.parents == 0, node, start + twig.parents - 1), chances_of(twig)
        return self.with_nodes(
            start, twig.tokens[1:], parents[1:], twig.valid[1:], chances[1:], 0 * chances[1:]
        ).rescored()
