"""The one decoder layer of EAGLE-3 (Li et al. 2025, arXiv 2503.01840), of EAGLE-1 and of multi-token prediction."""

import dataclasses
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.kernels.operands import Mask, Tokens
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.experts import Experts
from pardec.models.blocks.mlp import MLP
from pardec.models.heads.head import Head
from pardec.models.heads.layer import Cached, HeadLayer, KeysAndValues, Shapes, layer_shapes


def usual_taps(layers: int) -> tuple[int, int, int]:
    """Returns the layers whose inputs EAGLE-3 reads."""
    return min(2, layers - 1), layers // 2, max(layers - 3, 0)


def eagle_shapes(attention: Attention, hidden_size: int, intermediate_size: int) -> Shapes:
    """Returns the shapes of an EAGLE-3 head without its LM head."""
    norms = dict.fromkeys(("token_norm", "state_norm", "final_norm"), (hidden_size,))
    return {
        **norms,
        "fuse": (hidden_size, 3 * hidden_size),
        **layer_shapes(attention, hidden_size, intermediate_size, 2 * hidden_size),
    }


@dataclasses.dataclass(frozen=True)
class EagleLayer:
    """The draft network of EAGLE and MTP. At position t it reads a state and token t + 1, and drafts token t + 2.

    A state is the target's fused features where the target has run, and otherwise the layer's own last output.
    A head without `taps` takes the target's final hidden state in place of fused features.
    All methods work under `jax.vmap`.

    Attributes:
        head: The trained head, of the kind `eagle` or `mtp`.

    Example:
        >>> layer = pardec.EagleLayer(head)
        >>> states, _ = layer.advance(layer.fuse(tapped), tokens, positions, mask)
        >>> first_draft_logits = layer.logits(states)
    """

    head: Head

    def fuse(self, tapped: Sequence[Float[Array, "*rows E"]]) -> Float[Array, "*rows E"]:
        """Fuses the target's features into states.

        Args:
            tapped: The inputs of the target's layers `head.sizes["taps"]`, in that order.

        Returns:
            A state for each position.
        """
        if self.head.sizes["norm_taps"]:
            names = (f"tap_norm_{number}" for number in range(len(tapped)))
            tapped = [
                self.head.norm(name if self.head.has(name) else None, x) for name, x in zip(names, tapped, strict=True)
            ]
        return self.head.linear("fuse", self._normed("fuse_norm", jnp.concatenate(tapped, -1)))

    def slots(self, tokens: Int[Array, "*B S"]) -> tuple[Int[Array, "*B S"], Float[Array, "*B S"]]:
        """Places a text with images in the head's KV cache, for a head that `pools_images`.

        Text has a slot for each token. Neighbouring image tokens are averaged into one (SpecVLM, arXiv 2509.11815).

        Args:
            tokens: The text, from its start.

        Returns:
            Each token's slot, which is also its position for the head, and its weight in that slot's average.
        """
        pool = self.head.sizes["image_pool"]
        is_image = tokens == self.head.sizes["image_token"]
        opens_slot = ~is_image | ((is_image.cumsum(-1) - 1) % pool == 0)
        return opens_slot.cumsum(-1) - 1, jnp.where(is_image, 1 / pool, 1.0)

    @property
    def pools_images(self) -> bool:
        """Whether neighbouring image tokens share a slot of its KV cache; see `slots`."""
        return "image_token" in self.head.sizes

    def entries(
        self, states: Float[Array, "B T E"], tokens: Int[Array, "B T"], positions: Int[Array, "B T"]
    ) -> KeysAndValues:
        """Computes what the head's KV cache holds for accepted tokens. With only one layer, that needs no attention.

        Args:
            states: The state before each token.
            tokens: The tokens.
            positions: The position of each state.

        Returns:
            The keys and the values.
        """
        return self._layer.entries(self._inputs(states, tokens)[1], positions)

    def advance(
        self,
        states: Float[Array, "B t E"],
        tokens: Int[Array, "B t"],
        positions: Int[Array, "B T"],
        mask: Mask,
        earlier: KeysAndValues | None = None,
        cached: Cached | None = None,
        length: Int[Array, " B"] | None = None,
    ) -> tuple[Float[Array, "B t E"], KeysAndValues]:
        """Runs the layer on new draft tokens.

        Args:
            states: The state before each new token.
            tokens: The new tokens.
            positions: The positions of the `earlier` tokens and then of the new ones, T in all.
            mask: Which of those T tokens each one sees. Only the new tokens' rows count.
            earlier: The keys and values of earlier draft tokens, as the last call returned them.
            cached: The keys and values of the accepted text by position, which every token sees.
            length: How many positions of `cached` each row has filled.

        Returns:
            The new tokens' states, and the keys and values of all T tokens.
        """
        residual, normed = self._inputs(states, tokens)
        attended, entries = self._layer.attend(normed, Tokens(positions, mask), earlier, cached, length)
        states = self._layer.feed_forward(self._feed_forward(), residual + attended)
        return self.head.norm("final_norm", states) if self.head.sizes.get("normed_state") else states, entries

    def logits(self, states: Float[Array, "*rows E"]) -> Float[Array, "*rows W"]:
        """Returns the draft logits over `head.vocabulary`, for the states that `advance` returned."""
        return self.head.logits(states if self.head.sizes.get("normed_state") else self._normed("final_norm", states))

    @property
    def _layer(self) -> HeadLayer:
        return HeadLayer(self.head, self.head.sizes)

    def _inputs(self, states: Array, tokens: Array) -> tuple[Array, Array]:
        """Returns the residual stream, and what attention reads. EAGLE-3's reads token and state side by side."""
        normed_states = self._normed("state_norm", states)
        both = jnp.concatenate([self._normed("token_norm", self.head.embed(tokens)), normed_states], -1)
        if not self.head.has("join"):
            return normed_states if self.head.sizes.get("normed_residual") else states, both
        joined = self.head.linear("join", both)
        return joined, self._normed("attention_norm", joined)

    def _feed_forward(self) -> nn.Module:
        size = self.head.arrays["up.weight"].shape[0]
        if experts := self.head.sizes.get("experts"):
            count, per_token, expert_size = experts
            return Experts(count, per_token, expert_size, shared_size=size, norm=self._layer.norm)
        return MLP(size, use_bias="up.bias" in self.head.arrays, norm=self._layer.norm)

    def _normed(self, name: str, x: Array) -> Array:
        """Applies a norm that only some of the layouts have."""
        return self.head.norm(name, x) if self.head.has(name) else x
