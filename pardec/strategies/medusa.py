import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.core.options import min_score_option, nodes_option, option
from pardec.core.row import Row
from pardec.core.strategy import Chunk
from pardec.drafting.drafter import Outcome
from pardec.drafting.tree import Tree, grow
from pardec.drafting.verification import Verdict, longest_tolerated
from pardec.models.heads.networks import medusa
from pardec.strategies.heads import HeadDrafter, newest

EPSILON, DELTA = 0.09, 0.3  # of typical acceptance, as in the paper


class MedusaState(NamedTuple):
    hidden: Float[Array, " E"]
    shape: Tree  # with a rank in place of each token


@dataclasses.dataclass(frozen=True)
class Medusa(HeadDrafter):
    """Independent heads fill the tree that their measured accuracies make best (Cai et al. 2024, arXiv 2401.10774)."""

    head_kind = "medusa"

    nodes: int = nodes_option(accelerator=64)
    min_score: float = min_score_option()
    accept: Literal["exact", "typical"] = option(
        "exact", "typical is lossy: when sampling, any guess stands that is likely enough for the entropy."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accept != "exact":
            object.__setattr__(self, "guarantee", "lossy")

    @property
    def keeps_verifier(self) -> bool:
        return self.accept == "exact" and type(self).verify is Medusa.verify

    def init(self, row: Row) -> MedusaState:
        accuracies = jnp.pad(self.head.arrays["accuracies"], ((0, 1), (0, 0)))  # by head and rank
        ranks = jnp.arange(accuracies.shape[1])

        def expand(depth: Array) -> tuple[Array, Array, Array]:
            return ranks, accuracies[depth], jnp.full_like(ranks, depth + 1)

        return MedusaState(super().init(row), grow(expand, jnp.int32(0), self.nodes, self.min_score))

    def absorb(self, state: MedusaState, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> MedusaState:
        return state._replace(hidden=newest(state.hidden, seen.hidden, final))

    def propose(self, state: MedusaState, row: Row) -> Tree:
        tokens, _ = self.likeliest(medusa(self.head, state.hidden), self.head.arrays["accuracies"].shape[1])
        return state.shape._replace(tokens=tokens[state.shape.depths() - 1, state.shape.tokens])

    def verify(self, tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
        if self.accept == "exact":
            return super().verify(tree, logits, row)

        def is_typical(before: Row, logits: Float[Array, " V"], token: Array) -> Array:
            law = before.probabilities(logits)
            return law[token] > jnp.minimum(EPSILON, DELTA * jnp.exp(-jax.scipy.special.entr(law).sum()))

        return longest_tolerated(tree, logits, row, is_typical)
