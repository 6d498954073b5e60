import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from pardec.core.options import min_score_option, option
from pardec.core.row import Row
from pardec.drafting.tree import Tree
from pardec.drafting.verification import Verdict, longest_tolerated
from pardec.models.heads.networks import blockwise
from pardec.strategies.heads import HeadDrafter


@dataclasses.dataclass(frozen=True)
class Blockwise(HeadDrafter):
    """Predicts a block with a head, in the pass that verifies the last one (Stern et al. 2018, arXiv 1811.03115)."""

    head_kind = "blockwise"

    min_score: float = min_score_option()
    accept_top: int | None = option(
        None, "Lossy: a guess stands if it is among the model's likeliest this many.", low=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accept_top is not None:
            object.__setattr__(self, "guarantee", "lossy")

    @property
    def keeps_verifier(self) -> bool:
        return self.accept_top is None and type(self).verify is Blockwise.verify

    def propose(self, state: Float[Array, " E"], row: Row) -> Tree:
        tokens, chances = self.likeliest(blockwise(self.head, state), 1)
        tree = Tree.chain(tokens[:, 0], chances=chances[:, 0])
        return tree.keeping(tree.scores >= self.min_score)

    def verify(self, tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
        if (top := self.accept_top) is None:
            return super().verify(tree, logits, row)

        def is_near_the_top(before: Row, logits: Float[Array, " V"], token: Array) -> Array:
            penalised = before.penalised(logits)
            return jnp.sum(penalised > penalised[token]) < top

        return longest_tolerated(tree, logits, row, is_near_the_top)
