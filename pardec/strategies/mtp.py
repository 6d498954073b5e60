"""Multi-token prediction with the heads that come with a model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.api import (
    AssistantNetwork,
    BatchDrafter,
    Cache,
    Chunk,
    HeadDrafter,
    Outcome,
    Proposal,
    Resource,
    Row,
    TrainedHead,
    Tree,
    beam_tree,
    top_k,
)
from pardec.strategies.eagle import Eagle
from pardec.strategies.options import beam_option, depth_option, min_score_option, nodes_option

Hidden = Float[Array, "B E"]  # from which the target predicted each root


@dataclasses.dataclass(frozen=True)
class Mtp(Eagle):
    """One layer drafts from the target's last hidden state, as Qwen3.5's own does (DeepSeek-V3, arXiv 2412.19437).

    A draft token's state is `h_{t+1} = norm(layer(W [norm(embedding(x_{t+1})); norm(h_t)]))`, and the target's LM head
    maps it to logits for `x_{t+2}`. The tree is EAGLE-2's.

    Example:
        >>> result = pardec.load("Qwen/Qwen3.5-0.8B").generate("What is 12 + 7?", "mtp")
    """

    head_kind = "mtp"


@dataclasses.dataclass(frozen=True)
class Assistant(BatchDrafter):
    """Gemma 4's assistant drafts from the target's last hidden state and the target's own KV cache.

    A draft token's state is `h_{t+1} = assistant([embedding(x_{t+1}); h_t])`. It does not attend to the draft tokens
    before it. The tree is EAGLE-2's.

    Example:
        >>> result = pardec.load("google/gemma-4-E2B-it").generate("What is 12 + 7?", "assistant")
    """

    nodes: int = nodes_option(accelerator=60)
    min_score: float = min_score_option()
    beam: int = beam_option(3)
    depth: int = depth_option()

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (TrainedHead("assistant"),)

    def start(self, rows: Row) -> Hidden:
        return jnp.zeros((len(rows.tokens), rows.hidden_size))

    def read(self, state: Hidden, rows: Row, chunk: Chunk) -> Hidden:
        return jax.vmap(HeadDrafter.newest)(state, chunk.hidden, chunk.valid)

    def update(self, state: Hidden, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> Hidden:
        return jax.vmap(HeadDrafter.newest)(state, outcome.hidden, outcome.accepted)

    def propose(self, state: Hidden, rows: Row, cache: Cache) -> tuple[Proposal, Hidden]:
        network = AssistantNetwork(rows.resources[TrainedHead("assistant")])

        def draft(hidden: Float[Array, " E"], root: Int[Array, ""], sources: Any) -> Tree:
            def expand(
                tokens: Int[Array, " k"], origins: Int[Array, " k"], states: Array
            ) -> tuple[Array, Array, Array]:
                operands = jax.tree.map(lambda x: x[None], (states[origins], tokens, sources))
                (states,), (ids,), (logits,) = network.advance(*operands)
                probabilities, places = top_k(jax.nn.softmax(logits), min(self.beam, logits.shape[-1]))
                return jnp.take_along_axis(ids, places, -1), probabilities, states

            return beam_tree(
                expand, root, hidden[None], depth=self.depth, beam=self.beam, nodes=self.nodes, min_score=self.min_score
            )

        trees = jax.vmap(draft)(state, rows.root, network.sources(cache))
        passes = jnp.where(self.min_score > 0, jax.vmap(Tree.levels)(trees).clip(max=self.depth), self.depth)
        return Proposal(trees, draft_passes=passes), state
