import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.api import Chunk, Head, HeadDrafter, Outcome, Row, Tree, UsageError, Verifier, option, product_tree
from pardec.strategies.options import min_score_option, nodes_option


def medusa(head: Head, hidden: Float[Array, "*rows E"]) -> Float[Array, "*rows heads W"]:
    """Returns logits for each token after the root, each from a residual block and an LM head of its own."""

    def logits(ahead: int) -> Array:
        return head.linear(f"{ahead}.output", hidden + jax.nn.silu(head.linear(f"{ahead}.block", hidden)))

    return jnp.stack([logits(ahead) for ahead in range(head.sizes["heads"])], -2)


class MedusaState(NamedTuple):
    hidden: Float[Array, " E"]
    shape: Tree | None  # with a rank in place of each token


@dataclasses.dataclass(frozen=True)
class Medusa(HeadDrafter):
    """Independent heads fill the tree that their measured accuracies make best (Cai et al. 2024, arXiv 2401.10774).

    The tree is static. The node with ranks (i_1, ..., i_k) has the score a_1(i_1) ... a_k(i_k), where a_j(i) is the
    held-out accuracy of head j's choice of rank i. A published head has no such record, so its probabilities stand in.

    Example:
        >>> model = pardec.load(draft="runs/medusa")
        >>> result = model.generate("What is 12 + 7?", pardec.Medusa(nodes=12))
    """

    head_kind = "medusa"

    nodes: int = nodes_option(accelerator=64)
    min_score: float = min_score_option()
    accept: Literal["exact", "typical"] = option("exact", "typical is lossy: the same as verifier=typical.")

    def init(self, row: Row) -> MedusaState:
        accuracies = self.head.arrays.get("accuracies")
        return MedusaState(super().init(row), None if accuracies is None else self._best_shape(accuracies))

    def absorb(self, state: MedusaState, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> MedusaState:
        return state._replace(hidden=self.newest(state.hidden, seen.hidden, final))

    def propose(self, state: MedusaState, row: Row) -> Tree:
        ranks = 10 if state.shape is None else self.head.arrays["accuracies"].shape[1]
        tokens, probabilities = self.likeliest(medusa(self.head, state.hidden), ranks)
        shape = self._best_shape(probabilities) if state.shape is None else state.shape
        return shape._replace(tokens=tokens[shape.depths() - 1, shape.tokens])

    def _best_shape(self, accuracies: Float[Array, "heads ranks"]) -> Tree:
        return product_tree(jnp.indices(accuracies.shape)[1], accuracies, self.nodes, self.min_score)

    def verifier_spec(self) -> str | Verifier:
        if self.accept == "exact":
            return super().verifier_spec()
        if self.verifier != "exact":
            raise UsageError("accept and verifier both choose the verifier. Leave one out.")
        return self.accept
