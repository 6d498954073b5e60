import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.api import Chunk, Head, HeadDrafter, Outcome, Row, Tree, UsageError, Verifier, best_first_tree, option
from pardec.strategies.options import min_score_option, nodes_option


def medusa(head: Head, hidden: Float[Array, "*rows E"]) -> Float[Array, "*rows heads W"]:
    """Returns logits for each token after the root, each from a residual block and an LM head of its own."""

    def logits(ahead: int) -> Array:
        return head.linear(f"{ahead}.output", hidden + jax.nn.silu(head.linear(f"{ahead}.block", hidden)))

    return jnp.stack([logits(ahead) for ahead in range(head.sizes["heads"])], -2)


class MedusaState(NamedTuple):
    hidden: Float[Array, " E"]
    shape: Tree  # with a rank in place of each token


@dataclasses.dataclass(frozen=True)
class Medusa(HeadDrafter):
    """Independent heads fill the tree that their measured accuracies make best (Cai et al. 2024, arXiv 2401.10774).

    The tree is static. The node with ranks (i_1, ..., i_k) has the score a_1(i_1) ... a_k(i_k), where a_j(i) is the
    held-out accuracy of head j's choice of rank i.
    """

    head_kind = "medusa"

    nodes: int = nodes_option(accelerator=64)
    min_score: float = min_score_option()
    accept: Literal["exact", "typical"] = option("exact", "typical is lossy: the same as verifier=typical.")

    def init(self, row: Row) -> MedusaState:
        accuracies = jnp.pad(self.head.arrays["accuracies"], ((0, 1), (0, 0)))  # by head and rank
        ranks = jnp.arange(accuracies.shape[1])

        def expand(depth: Array) -> tuple[Array, Array, Array]:
            return ranks, accuracies[depth], jnp.full_like(ranks, depth + 1)

        return MedusaState(super().init(row), best_first_tree(expand, jnp.int32(0), self.nodes, self.min_score))

    def absorb(self, state: MedusaState, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> MedusaState:
        return state._replace(hidden=self.newest(state.hidden, seen.hidden, final))

    def propose(self, state: MedusaState, row: Row) -> Tree:
        tokens, _ = self.likeliest(medusa(self.head, state.hidden), self.head.arrays["accuracies"].shape[1])
        return state.shape._replace(tokens=tokens[state.shape.depths() - 1, state.shape.tokens])

    def verifier_spec(self) -> str | Verifier:
        if self.accept == "exact":
            return super().verifier_spec()
        if self.verifier != "exact":
            raise UsageError("accept and verifier both choose the verifier. Leave one out.")
        return self.accept
