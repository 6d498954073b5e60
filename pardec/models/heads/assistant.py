"""Gemma 4's assistant: layers without a cache of their own, which only query the target's."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.kernels.products import product
from pardec.kernels.xla import Kernels
from pardec.models.families.gemma4 import FeedForward
from pardec.models.heads.head import Head
from pardec.models.heads.layer import HeadLayer


class TargetLayer(NamedTuple):
    """One layer of the target's KV cache, in which a slot is a position."""

    keys: Float[Array, "B G S D"]
    values: Float[Array, "B G S D"]
    length: Int[Array, " B"]


@dataclasses.dataclass(frozen=True)
class AssistantNetwork:
    """The draft network of Gemma 4's assistant, whose layers attend to the target's KV cache and keep none.

    It maps a token and the state before it to the next state and to draft logits, always at the root's position.

    Attributes:
        head: The head, of the kind `assistant`.

    Example:
        >>> network = pardec.AssistantNetwork(head)
        >>> states, ids, logits = network.advance(hidden[:, None], rows.root[:, None], network.sources(cache))
    """

    head: Head

    def sources(self, cache: Any) -> list[TargetLayer]:
        """Returns, for each of its layers, the part of the target's KV cache that it reads."""
        pasts = (cache.layer(sizes["source"]) for sizes in self.head.sizes["layers"])
        return [TargetLayer(past.keys[past.layer], past.values[past.layer], past.length) for past in pasts]

    def advance(
        self, states: Float[Array, "B T E"], tokens: Int[Array, "B T"], sources: list[TargetLayer]
    ) -> tuple[Float[Array, "B T E"], Int[Array, "B T C"], Float[Array, "B T C"]]:
        """Runs the layers on some tokens, which do not see each other.

        Args:
            states: The state before each token. For the root, that is the target's hidden state that predicted it.
            tokens: The tokens.
            sources: What `sources` returned.

        Returns:
            The tokens' states, and the ids and draft logits of the candidates for the token after each.
        """
        head = self.head
        x = head.linear("join", jnp.concatenate([head.embed(tokens), states], -1))
        for number, (sizes, past) in enumerate(zip(head.sizes["layers"], sources, strict=True)):
            layer = HeadLayer(head, sizes, f"{number}.")
            attended = self._attend(layer, head.norm(f"{number}.attention_norm", x), past)
            x += head.norm(f"{number}.attention_output_norm", head.linear(f"{number}.attention_output", attended))
            size = head.arrays[f"{number}.up.weight"].shape[0]
            x = layer.feed_forward(FeedForward(size, head.sizes["activation"], layer.norm, None, 0), x)
        x = head.norm("final_norm", x)
        return head.linear("next_state", x), *self._scored(x)

    def _attend(self, layer: HeadLayer, x: Float[Array, "B T own_size"], past: TargetLayer) -> Float[Array, "B T H*D"]:
        batch, groups, slots, size = past.keys.shape
        queries = self.head.linear(f"{layer.prefix}query", x).reshape(*x.shape[:2], -1, size)
        queries = self.head.norm(f"{layer.prefix}query_norm", queries)
        queries = Kernels().rotate(queries, *layer.rope.rotation(jnp.tile(past.length[:, None], x.shape[1])))
        grouped = queries.reshape(batch, x.shape[1], groups, -1, size).astype(past.keys.dtype)
        age = past.length[:, None] - 1 - jnp.arange(slots)
        visible = (age >= 0) & (age <= layer.sizes.get("window", slots))
        weights = jax.nn.softmax(product("btgqd,bgsd->bgqts", grouped, past.keys), where=visible[:, None, None, None])
        values = jnp.where(visible[:, None, :, None], past.values, 0)  # unfilled slots may hold anything
        return product("bgqts,bgsd->btgqd", weights.astype(values.dtype), values).reshape(*x.shape[:2], -1)

    def _scored(self, x: Float[Array, "B T own_size"]) -> tuple[Int[Array, "B T C"], Float[Array, "B T C"]]:
        """With clusters, only the tokens of the best few get a logit."""
        head = self.head
        if not head.has("centroids"):
            logits = head.logits(x)
            return jnp.broadcast_to(head.vocabulary, logits.shape), logits
        _, clusters = jax.lax.top_k(head.linear("centroids", x), head.sizes["clusters"])
        ids = head.arrays["members"][clusters].reshape(*x.shape[:2], -1)
        return ids, product("btce,bte->btc", head.lookup("output", ids), x)
