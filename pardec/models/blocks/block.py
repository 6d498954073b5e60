"""A layer of the transformer, and what its two parts are given."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.operands import Tokens
from pardec.kernels.xla import Kernels
from pardec.models.blocks.primitives import Linear, Norm, NormConfig
from pardec.models.cache import LayerCache, StackCache
from pardec.models.slots import Slots, select


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pass:
    """What the layers of one forward pass share.

    Attributes:
        kernels: The back end.
        tokens: The positions of the new tokens, and their attention mask.
        live: Which of them are not padding.
        slots: Where they go in a draft tree's scratch cache, if the pass extends one.
        position_encoding: What the layer's `Mixer.encode_positions` returned.
        shared: For each layer that a `Mixer.reads_layer` names, its entries in this pass and its cache.
        per_layer_inputs: The layer's own embedding of the tokens, if the model has those.
        position_bias: What attention adds to its scores by head and distance, if the model has that.
        learning: The tokens that depend on what is being learnt, if not all do. The backward pass skips the others.
    """

    kernels: Kernels = dataclasses.field(metadata={"static": True})
    tokens: Tokens
    live: Bool[Array, "B T"]
    slots: Slots | None = None
    position_encoding: Any = None
    shared: dict[int, tuple[Any, LayerCache]] = dataclasses.field(default_factory=dict)
    per_layer_inputs: Float[Array, "B T *L P"] | None = None
    position_bias: Float[Array, "H distances"] | None = None
    learning: Bool[Array, "B T"] | None = None


class Mixer(nn.Module):
    """The part of a block through which tokens see each other, with its own norms and residual connection.

    A subclass defines `__call__` and `empty_cache`, as `Attention` does.
    """

    def __call__(self, x: Float[Array, "B T E"], now: Pass, cache: LayerCache) -> tuple[Float[Array, "B T E"], Any]:
        """Mixes the new tokens with each other and with the cached ones.

        Args:
            x: The residual stream.
            now: What the layers of this pass share.
            cache: This layer's cache, which a pass only reads.

        Returns:
            The new residual stream, and the new tokens' cache entries as arrays of shape [B, T, ...].
        """
        raise NotImplementedError

    @nn.nowrap
    def empty_cache(self, layers: int, batch: int, capacity: int, dtype: str) -> StackCache:
        """Returns the cache of a stack of such layers, for `batch` rows of up to `capacity` tokens."""
        raise NotImplementedError

    @nn.nowrap
    def encode_positions(self, positions: Int[Array, "B T"]) -> Any:
        """Returns what depends on the positions alone. It is computed once for all such layers of a stack."""
        return None

    @nn.nowrap
    def reads_layer(self) -> int | None:
        """Returns the layer of an earlier stack whose entries and cache it wants in `Pass.shared`, if any."""
        return None


class Block(nn.Module):
    """One layer: a mixer, and then a feed-forward part. Each adds its own output to the residual stream.

    A block is also the layer's config: `ModelConfig.layers` holds one for each layer.

    Attributes:
        mixer: `Attention`, or any other `Mixer`.
        feed_forward: `MLP`, or any module that maps the residual stream and the `Pass` to the new residual stream.

    Example:
        >>> block = Block(Attention(num_heads=4, num_kv_heads=2, head_size=16), MLP(intermediate_size=128))
    """

    mixer: Mixer
    feed_forward: nn.Module

    def __call__(
        self, x: Float[Array, "B T E"], now: Pass, cache: LayerCache, skipped: Bool[Array, "B 2"] | None = None
    ) -> tuple[Float[Array, "B T E"], Any]:
        """Runs the layer.

        Args:
            x: The residual stream.
            now: What the layers of this pass share.
            cache: This layer's cache.
            skipped: Whether each row skips the mixer and the feed-forward part. What all rows skip is not run.

        Returns:
            The new residual stream, and the mixer's cache entries, which are zeros where it was skipped.
        """
        if skipped is None:
            x, entries = self.mixer(x, now, cache)
            return self.feed_forward(x, now), entries
        runs = ~skipped & now.live.any(1, keepdims=True)
        entries = jax.tree.map(lambda stacked: stacked[0], cache.stack.empty_entries(x.shape[1]))
        x, entries = _where_it_runs(runs[:, 0], self.mixer, (x, now, cache), otherwise=(x, entries))
        return _where_it_runs(runs[:, 1], self.feed_forward, (x, now), otherwise=x), entries


def _where_it_runs(runs: Bool[Array, " B"], part: nn.Module, arguments: tuple[Any, ...], otherwise: Any) -> Any:
    def run(part: nn.Module) -> Any:
        return jax.tree.map(lambda new, old: select(runs, new, old), part(*arguments), otherwise)

    return nn.cond(jnp.any(runs), run, lambda _: otherwise, part)


def post_normed(x: Float[Array, "B T E"], now: Pass, norm: NormConfig | None, name: str) -> Float[Array, "B T E"]:
    """Within a compact module, applies the norm that follows a residual connection, if there is one."""
    return x if norm is None else Norm(norm, name=name)(x, now.kernels)


def add_to_residual(residual: Array, x: Array, now: Pass, output: Linear, norm: Norm | None) -> Array:
    """Returns `residual + norm(output(x))`. Without a norm, the product's kernel does the addition."""
    if norm is None:
        return output(x, now.kernels, now.live, residual)
    return residual + norm(output(x, now.kernels, now.live), now.kernels)
