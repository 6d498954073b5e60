"""EAGLE-3: a trained decoder layer drafts a tree from the target's features."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pardec.api import Chunk, EagleLayer, HeadDrafter, Outcome, Row, Tree, beam_tree
from pardec.strategies.options import beam_option, depth_option, min_score_option, nodes_option


class EagleState(NamedTuple):
    """The head's KV cache. It holds only verified tokens, so that a rejected draft leaves nothing to take back."""

    keys: Float[Array, "G S D"]  # a slot is a position, but for pooled images
    values: Float[Array, "G S D"]
    fused: Float[Array, " E"]  # of the position before the root


class Drafted(NamedTuple):
    """The nodes expanded so far, of which the last level has k."""

    entries: tuple[Float[Array, "1 n G D"], Float[Array, "1 n G D"]] | None  # their keys and values
    depths: Int[Array, " n"]
    ancestors: Bool[Array, "k n"]
    states: Float[Array, "k E"]


@dataclasses.dataclass(frozen=True)
class Eagle(HeadDrafter):
    """One layer reads three of the model's, and drafts a dynamic tree (EAGLE-3; Li et al. 2025, arXiv 2503.01840).

    The state of a verified token t is `s_t = W [low_t; middle_t; high_t]`, from the inputs of three of the target's
    layers. A draft token's is `s_{t+1} = layer(s_t, embedding(x_{t+1}))`, and the head's LM head maps it to logits for
    `x_{t+2}`. Each depth expands the `beam` nodes with the highest product of draft probabilities along their path.

    Example:
        >>> model = pardec.load(draft="runs/eagle")
        >>> result = model.generate("What is 12 + 7?", pardec.Eagle(beam=3, depth=4))
    """

    head_kind = "eagle"

    nodes: int = nodes_option(accelerator=60)
    min_score: float = min_score_option()
    beam: int = beam_option(3)
    depth: int = depth_option()

    def head_passes(self) -> int:
        return self.depth

    def head_passes_for(self, tree: Tree) -> ArrayLike:
        return jnp.where(self.min_score > 0, tree.levels().clip(max=self.head_passes()), self.head_passes())

    def init(self, row: Row) -> EagleState:
        empty = jnp.zeros((self.head.sizes["kv_heads"], len(row.tokens), self.head.sizes["head_size"]))
        return EagleState(empty, empty, jnp.zeros(self.head.sizes["width"]))

    def absorb(self, state: EagleState, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> EagleState:
        layer = EagleLayer(self.head)
        tapped = [seen.layer_inputs[tap] for tap in self.head.sizes["taps"]]
        fused = layer.fuse(tapped) if tapped else seen.hidden
        slots = seen.positions
        if layer.pools_images:
            slots, shares = (each[seen.positions] for each in layer.slots(row.tokens))

        def stored(cache: Array, new: Float[Array, "1 T G D"]) -> Array:
            if not layer.pools_images:
                return self.stored(cache, new[0], slots, final)
            pooled = jnp.where(final[:, None, None], new[0] * shares[:, None, None], 0)
            return cache.at[jnp.arange(len(cache)), slots[:, None]].add(pooled)

        keys, values = layer.entries(fused[None], row.tokens[seen.positions + 1][None], slots[None])
        return EagleState(
            keys=stored(state.keys, keys),
            values=stored(state.values, values),
            fused=self.newest(state.fused, fused, final),
        )

    def propose(self, state: EagleState, row: Row) -> Tree:
        layer = EagleLayer(self.head)
        start = jnp.maximum(row.length - 2, 0)
        start = layer.slots(row.tokens)[0][start] if layer.pools_images else start
        cached = (state.keys[None], state.values[None])

        def expand(
            tokens: Int[Array, " k"], origins: Int[Array, " k"], so_far: Drafted
        ) -> tuple[Array, Array, Drafted]:
            depths = jnp.append(so_far.depths, jnp.full(len(tokens), so_far.depths.max(initial=-1) + 1))
            ancestors = jnp.hstack([so_far.ancestors[origins], jnp.eye(len(tokens), dtype=bool)])
            mask = jnp.pad(ancestors, ((len(so_far.depths), 0), (0, 0)))
            parents = so_far.states[origins]
            (states,), entries = layer.advance(
                parents[None], tokens[None], start + depths[None], mask[None], so_far.entries, cached, start[None]
            )
            children, probabilities = self.likeliest(layer.logits(states), self.beam)
            return children, probabilities, Drafted(entries, depths, ancestors, states)

        bare = Drafted(None, jnp.zeros(0, jnp.int32), jnp.zeros((1, 0), bool), state.fused[None])
        return beam_tree(
            expand, row.root, bare, depth=self.depth, beam=self.beam, nodes=self.nodes, min_score=self.min_score
        )
