"""DFlash: a trained network drafts a whole block in one pass."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.api import Chunk, DFlashNetwork, HeadDrafter, Outcome, Row, Tree, best_first_tree, option
from pardec.strategies.options import min_score_option, nodes_option

Entries = list[tuple[Float[Array, "G S D"], Float[Array, "G S D"]]]  # each layer's, for the verified tokens


@dataclasses.dataclass(frozen=True)
class DFlash(HeadDrafter):
    """Drafts a block in one pass (Chen et al. 2026, arXiv 2602.06036), and verifies its likeliest prefixes (DDTree).

    Slot k of the block gives q_k(x), and a prefix has the score q_1(x_1) ... q_k(x_k). With the head of DSpark or of
    DFlash2, q_k also depends on x_{k-1}. In a chain, DSpark's confidence head gives the factors.

    Example:
        >>> model = pardec.load(draft="runs/dflash")
        >>> result = model.generate("What is 12 + 7?", pardec.DFlash(branches=1))
    """

    name = "dflash"
    head_kind = "dflash"

    nodes: int = nodes_option(accelerator=64)
    min_score: float = min_score_option()
    branches: int = option(8, "Children of a node at most; 1 is a chain.", accelerator=16, low=1, high=64)

    def init(self, row: Row) -> Entries:
        shapes = [(each["kv_heads"], len(row.tokens), each["head_size"]) for each in self.head.sizes["layers"]]
        return [(jnp.zeros(shape), jnp.zeros(shape)) for shape in shapes]

    def absorb(self, state: Entries, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> Entries:
        tapped = [seen.layer_inputs[tap][None] for tap in self.head.sizes["taps"]]
        entries = DFlashNetwork(self.head).entries(tapped, seen.positions[None])

        def stored(cache: Float[Array, "G S D"], new: Float[Array, "1 G T D"]) -> Array:
            return self.stored(cache, new[0].swapaxes(0, 1), seen.positions, final)

        return jax.tree.map(stored, state, entries)

    def propose(self, state: Entries, row: Row) -> Tree:
        network = DFlashNetwork(self.head)
        (states,) = network.states(row.root[None], row.length[None] - 1, jax.tree.map(lambda x: x[None], state))
        logits = self.head.logits(states)

        def expand(context: tuple[Array, Array]) -> tuple[Array, Array, tuple[Array, Array]]:
            slot, previous = context
            tokens, probabilities = self.likeliest(network.given(previous, states[slot], logits[slot]), self.branches)
            if self.branches == 1 and self.head.has("confidence"):
                probabilities = jax.nn.sigmoid(network.confidence(previous, states[slot]))[None]
            contexts = jnp.full_like(tokens, slot + 1), tokens
            return tokens, jnp.where(slot < len(states), probabilities, 0), contexts

        nodes = min(self.nodes, 1 + len(states)) if self.branches == 1 else self.nodes
        return best_first_tree(expand, (jnp.int32(0), row.root), nodes, self.min_score, levels=len(states))
