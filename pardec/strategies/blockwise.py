import dataclasses

import jax
from jaxtyping import Array, Float

from pardec.api import Head, HeadDrafter, Row, Tree, UsageError, Verifier, option
from pardec.strategies.options import min_score_option


def blockwise(head: Head, hidden: Float[Array, "*rows E"]) -> Float[Array, "*rows heads W"]:
    """Returns logits for each token after the root: one feed-forward layer for all offsets, and one LM head."""
    changes = head.linear("down", jax.nn.relu(head.linear("up", head.norm(None, hidden))))
    return head.linear("output", hidden[..., None, :] + changes.reshape(*hidden.shape[:-1], -1, hidden.shape[-1]))


@dataclasses.dataclass(frozen=True)
class Blockwise(HeadDrafter):
    """Predicts a block with a head, in the pass that verifies the last one (Stern et al. 2018, arXiv 1811.03115).

    Draft token i is argmax LM(h + FFN_i(h)), where h is the hidden state that predicted the root.

    Example:
        >>> model = pardec.load(draft="runs/blockwise")
        >>> result = model.generate("What is 12 + 7?", pardec.Blockwise())
    """

    head_kind = "blockwise"

    min_score: float = min_score_option()
    accept_top: int | None = option(None, "Lossy: the same as verifier=top_k:NUMBER.", low=1)

    def propose(self, state: Float[Array, " E"], row: Row) -> Tree:
        tokens, probabilities = self.likeliest(blockwise(self.head, state), 1)
        tree = Tree.chain(tokens[:, 0], chances=probabilities[:, 0])
        return tree.keeping(tree.scores >= self.min_score)

    def verifier_spec(self) -> str | Verifier:
        if self.accept_top is None:
            return super().verifier_spec()
        if self.verifier != "exact":
            raise UsageError("accept_top and verifier both choose the verifier. Leave one out.")
        return f"top_k:{self.accept_top}"
