"""One row's candidate nodes while K draft models grow them into a tree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.drafting.tree import Tree

NONE = -1  # in place of a node or a slot


class Pool(NamedTuple):
    tree: Tree
    conditionals: Float[Array, " P"]  # each node's acceptance probability, given its parent
    draft_probabilities: Float[Array, "K P"]  # each draft's, before calibration; 0 where it has given none
    slots: Int[Array, "K P"]  # in each draft's scratch entries, once it has expanded the node

    @classmethod
    def of(cls, seeds: Tree, size: int, drafts: int) -> "Pool":
        def padded(field: Array) -> Array:
            return jnp.pad(field, (0, size - len(field)))

        tree = jax.tree.map(padded, seeds.keeping(seeds.valid))
        pool = cls(tree, padded(seeds.conditionals()), jnp.zeros((drafts, size)), jnp.full((drafts, size), NONE))
        return pool.rescored()

    def rescored(self) -> "Pool":
        return self._replace(tree=self.tree.with_conditionals(self.conditionals * self.tree.valid))

    def children_of(self, nodes: Int[Array, " k"]) -> Bool[Array, "k P"]:
        return ((self.tree.parents == nodes[:, None]) & self.tree.valid).at[:, 0].set(False)

    def path_to(self, node: Int[Array, ""]) -> tuple[Int[Array, " P"], Int[Array, ""]]:
        """Returns the draft tokens that lead to a node, and their number."""
        on_path = self.tree.ancestors()[node].at[0].set(False)
        return self.tree.tokens[jnp.nonzero(on_path, size=len(on_path))[0]], on_path.sum()

    def best_leaf(self) -> tuple[Int[Array, ""], Bool[Array, ""]]:
        """Returns the likeliest node that no draft has expanded and that has no children, and whether there is one."""
        is_parent = self.children_of(jnp.arange(len(self.conditionals))).any(1)
        scores = self.tree.scores * ((self.slots == NONE).all(0) & ~is_parent & self.tree.valid)
        return scores.argmax(), scores.max() > 0

    def slots_of(self, level: int, nodes: Bool[Array, "*rows P"], size: int) -> Bool[Array, "*rows size"]:
        """Returns the scratch slots in which a draft holds those nodes."""
        return (nodes[..., None] & (self.slots[level][:, None] == jnp.arange(size))).any(-2)

    def with_nodes(self, start: Array, tokens: Array, parents: Array, valid: Array, conditionals: Array) -> "Pool":
        """Returns the pool with new nodes, written from `start` on."""
        tree = self.tree._replace(
            tokens=write_at(start, self.tree.tokens, tokens),
            parents=write_at(start, self.tree.parents, parents),
            valid=write_at(start, self.tree.valid, valid),
        )
        return self._replace(tree=tree, conditionals=write_at(start, self.conditionals, conditionals)).rescored()

    def with_children(self, start: Array, parents: Int[Array, " k"], tokens: Array, valid: Array, p: Array) -> "Pool":
        """Returns the pool with a row of children for each parent that is not NONE."""
        parents = jnp.broadcast_to(parents[:, None], tokens.shape)
        return self.with_nodes(start, tokens, parents.clip(0), (parents != NONE) & valid, p)

    def with_subtree(self, start: Int[Array, ""], node: Int[Array, ""], subtree: Tree) -> "Pool":
        """Returns the pool with the draft tokens of a tree whose root is `node`."""
        parents = jnp.where(subtree.parents == 0, node, start + subtree.parents - 1)
        return self.with_nodes(start, subtree.tokens[1:], parents[1:], subtree.valid[1:], subtree.conditionals()[1:])


def write_at(start: Int[Array, ""], old: Array, new: Array) -> Array:
    return jax.lax.dynamic_update_slice(old, new.ravel().astype(old.dtype), (start,))
