"""EAGLE-3's one decoder layer (Li et al. 2025, arXiv 2503.01840), made of the transformer's own blocks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.kernels.attention import xla
from pardec.kernels.operands import Mask, Matrix, Past, Rule, Tokens
from pardec.kernels.xla import Kernels
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Block, Pass
from pardec.models.blocks.mlp import MLP
from pardec.models.blocks.primitives import Norm, NormConfig
from pardec.models.cache import Entries
from pardec.models.heads.head import Head, multiply_rows
from pardec.models.rope import Rope

MODULES = {
    "mixer": ("token_norm", "state_norm", "query", "key", "value", "attention_output"),
    "feed_forward": ("mlp_norm", "gate", "up", "down"),
}
KeysAndValues = tuple[Float[Array, "B T G D"], Float[Array, "B T G D"]]


def usual_taps(layers: int) -> tuple[int, int, int]:
    """Returns the layers whose inputs EAGLE-3 reads."""
    return min(2, layers - 1), layers // 2, max(layers - 3, 0)


@dataclasses.dataclass(frozen=True)
class EagleLayer:
    """The draft network of EAGLE-3. At position t it reads a state and token t + 1, and drafts token t + 2.

    A state is the target's fused features where the target has run, and otherwise the layer's own last output.
    All methods work under `jax.vmap`.

    Attributes:
        head: The trained head, of the kind `eagle`.

    Example:
        >>> layer = pardec.EagleLayer(head)
        >>> states, _ = layer.advance(layer.fuse(tapped), tokens, positions, mask)
        >>> first_draft_logits = layer.logits(states)
    """

    head: Head

    def fuse(self, tapped: Sequence[Float[Array, "*rows E"]]) -> Float[Array, "*rows E"]:
        """Returns the states for the inputs of the target's layers `head.sizes["taps"]`."""
        if self.head.sizes["norm_taps"]:
            tapped = [self.head.norm(None, x) for x in tapped]
        return self.head.linear("fuse", jnp.concatenate(tapped, -1))

    def entries(
        self, states: Float[Array, "B T E"], tokens: Int[Array, "B T"], positions: Int[Array, "B T"]
    ) -> KeysAndValues:
        """Returns the keys and values at some positions. With only one layer, they need no attention."""
        causal = Tokens(positions, Rule.causal(positions, positions >= 0))
        _, (keys, values) = self._apply(lambda block, x, now: block.mixer(x, now, None), states, tokens, causal)
        return keys, values

    def advance(
        self,
        states: Float[Array, "B t E"],
        tokens: Int[Array, "B t"],
        positions: Int[Array, "B T"],
        mask: Mask,
        earlier: KeysAndValues | None = None,
        cached: tuple[Float[Array, "B G S D"], Float[Array, "B G S D"]] | None = None,
        length: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B t E"], KeysAndValues]:
        """Runs the layer on t new draft tokens.

        Args:
            states: The state before each new token.
            tokens: The new tokens.
            positions: The positions of the `earlier` tokens and then of the new ones, T in all.
            mask: Which of those T tokens each one sees, as [B, T, T]. Only the new tokens' rows count.
            earlier: The keys and values of earlier draft tokens, as the last call returned them.
            cached: The keys and values of the accepted text by position, which every token sees.
            length: How many positions of `cached` each row has filled.

        Returns:
            The new tokens' states, and the keys and values of all T tokens.
        """
        batch = len(tokens)
        heads = self.head.sizes["kv_heads"]
        size = self.head.sizes["head_size"]
        if earlier is None:
            earlier = (jnp.zeros((batch, 0, heads, size)), jnp.zeros((batch, 0, heads, size)))
        if cached is None:
            cached = (jnp.zeros((batch, heads, 0, size)), jnp.zeros((batch, heads, 0, size)))
        capacity = cached[0].shape[2]
        length = jnp.full(batch, capacity) if length is None else length
        past = Past(cached[0][None], cached[1][None], jnp.tile(jnp.arange(capacity), (batch, 1)), length)
        states, new = self._apply(
            lambda block, x, now: block(x, now, (earlier, past)), states, tokens, Tokens(positions, mask)
        )
        return states, _joined(earlier, new)

    def logits(self, states: Float[Array, "*rows E"]) -> Float[Array, "*rows W"]:
        """Returns the draft logits over `head.vocabulary`."""
        return self.head.linear("output", self.head.norm("final_norm", states))

    def _apply(self, method: Any, states: Array, tokens: Array, so_far: Tokens) -> Any:
        arrays = self.head.arrays
        sizes = self.head.sizes
        norm = NormConfig(epsilon=sizes.get("epsilon", 1e-6))
        frequencies, magnitude = sizes["rope"]
        heads = arrays["query.weight"].shape[0] // sizes["head_size"]
        mixer = _EagleAttention(
            heads, sizes["kv_heads"], sizes["head_size"], Rope(tuple(frequencies), magnitude), norm=norm
        )
        block = Block(mixer, MLP(arrays["up.weight"].shape[0], norm=norm))
        params = {
            part: {name: {"weight": arrays[f"{name}.weight"]} for name in names} for part, names in MODULES.items()
        }
        rotation = mixer.encode_positions(so_far.positions[:, -tokens.shape[1] :])
        now = Pass(_RowKernels(self.head.kernels), so_far, jnp.ones(tokens.shape, bool), None, rotation)
        x = jnp.concatenate([self.head.embed(tokens), states], -1)
        return block.apply({"params": params}, x, now, method=method)


class _EagleAttention(Attention):
    """Reads a token's embedding and a state side by side. The state is the residual stream."""

    def branch(self, x: Float[Array, "B T 2*E"], now: Pass) -> tuple[Array, Array]:
        assert self.norm is not None
        embedded, states = jnp.split(x, 2, -1)
        embedded = Norm(self.norm, name="token_norm")(embedded, now.kernels)
        return states, jnp.concatenate([embedded, Norm(self.norm, name="state_norm")(states, now.kernels)], -1)

    def attend(self, queries: Array, entries: Entries, now: Pass, cache: Any) -> Array:
        if cache is None:  # only the entries are wanted
            return queries
        earlier, past = cache
        keys, values = _joined(earlier, entries)
        return xla.attend(queries, keys, values, now.tokens, past, scale=self.head_size**-0.5, window=None)


@dataclasses.dataclass(frozen=True)
class _RowKernels(Kernels):
    """Plain XLA, but for the products. Those are the head's own, which work under `vmap`."""

    products: Kernels

    def _linear(self, x: Array, matrices: Sequence[Matrix], live: Array, residual: Array | None) -> list[Array]:
        results = [multiply_rows(self.products, x, matrix) for matrix in matrices]
        return results if residual is None else [residual + y for y in results]


def _joined(earlier: KeysAndValues, new: KeysAndValues) -> KeysAndValues:
    return jnp.concatenate([earlier[0], new[0]], 1), jnp.concatenate([earlier[1], new[1]], 1)
