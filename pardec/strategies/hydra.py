import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.core.options import min_score_option, nodes_option, option
from pardec.core.row import Row
from pardec.drafting.beam import beam_tree
from pardec.drafting.tree import Tree
from pardec.models.heads.networks import hydra
from pardec.strategies.heads import HeadDrafter


@dataclasses.dataclass(frozen=True)
class Hydra(HeadDrafter):
    """Heads that each read the guesses before their own (Ankner et al. 2024, arXiv 2402.05109), in a dynamic tree."""

    head_kind = "hydra"

    nodes: int = nodes_option(accelerator=64)
    min_score: float = min_score_option()
    beam: int = option(4, "Nodes expanded at each depth, and children of each.", accelerator=10, low=1, high=32)

    def propose(self, state: Float[Array, " E"], row: Row) -> Tree:
        def expand(tokens: Int[Array, " k"], origins: Int[Array, " k"], paths: Array) -> tuple[Array, Array, Array]:
            paths = jnp.column_stack([paths[origins], tokens])
            return *self.likeliest(hydra(self.head, jnp.tile(state, (len(tokens), 1)), paths), self.beam), paths

        no_path = jnp.zeros((1, 0), jnp.int32)
        tree = beam_tree(expand, row.root, no_path, depth=self.head.sizes["heads"], beam=self.beam, nodes=self.nodes)
        return tree.keeping(tree.scores >= self.min_score)
