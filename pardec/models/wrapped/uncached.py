"""A wrapped model without a KV cache. Its cache holds the text itself, and every pass runs on all of it."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import require_shapes
from pardec.kernels.operands import Mask, dense
from pardec.models.slots import Slots
from pardec.models.wrapped.wrapped import Wrapped, require_tokens


class NewText(NamedTuple):
    """The inputs of the last pass, or a draft tree so far."""

    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    mask: Bool[Array, "B T T"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TextCache:
    """The committed tokens, each of which sees those before it."""

    tokens: Int[Array, "B S"]
    positions: Int[Array, "B S"]
    length: Int[Array, " B"]
    pending: NewText | None = None

    @property
    def layer_inputs(self) -> tuple[()]:
        return ()

    def with_pending(self, pending: NewText) -> Self:
        return dataclasses.replace(self, pending=pending)

    def padded(self, width: int) -> Self:
        """Pads the pending pass to `width` tokens."""
        assert self.pending is not None
        missing = (0, width - self.pending.tokens.shape[1])
        return self.with_pending(jax.tree.map(lambda x: jnp.pad(x, [(0, 0)] + [missing] * (x.ndim - 1)), self.pending))

    def commit(self, keep: Bool[Array, "B T"]) -> "TextCache":
        if self.pending is None:
            raise ValueError("Nothing to commit: call this on the cache that the model returned.")
        require_shapes(keep=(keep, self.pending.tokens.shape))
        batch, capacity = self.tokens.shape
        slots = jnp.where(keep, self.length[:, None] + keep.cumsum(1, jnp.int32) - 1, capacity)
        places = jnp.arange(batch)[:, None], slots
        return TextCache(
            tokens=self.tokens.at[places].set(self.pending.tokens, mode="drop"),
            positions=self.positions.at[places].set(self.pending.positions, mode="drop"),
            length=self.length + keep.sum(1, jnp.int32),
        )

    def truncate(self, length: Int[Array, " B"]) -> Self:
        return dataclasses.replace(self, length=jnp.minimum(self.length, length), pending=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uncached(Wrapped):
    """Wraps `apply(params, tokens, positions, mask)`."""

    def empty_cache(self, batch: int, capacity: int) -> TextCache:
        zeros = jnp.zeros((batch, capacity), jnp.int32)
        return TextCache(zeros, zeros, jnp.zeros(batch, jnp.int32))

    def __call__(
        self, inputs: Int[Array, "B T"], positions: Int[Array, "B T"], mask: Mask, cache: TextCache
    ) -> tuple[Float[Array, "B T V"], TextCache]:
        require_tokens(inputs)
        new = NewText(inputs, positions, dense(mask))
        return self._after(cache, new), cache.with_pending(new)

    def empty_scratch(self, batch: int, slots: int) -> NewText:
        zeros = jnp.zeros((batch, slots), jnp.int32)
        return NewText(zeros, zeros, jnp.zeros((batch, slots, slots), bool))

    def extend(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        slots: Int[Array, "B T"],
        sees: Bool[Array, "B T M"],
        cache: TextCache,
        scratch: NewText,
        skipped: None = None,
    ) -> tuple[Float[Array, "B T V"], NewText]:
        """Runs on the text and the whole tree; see `Network.extend`."""
        placed = Slots.of(slots, positions, sees, scratch.positions)
        tree = jax.tree.map(placed.scatter, NewText(tokens, positions, sees), scratch)
        return placed.gather(self._after(cache, tree)), tree

    def _after(self, cache: TextCache, new: NewText) -> Float[Array, "B T V"]:
        """Runs on the cache's S slots followed by the T new tokens, and returns the logits of those."""
        batch, capacity = cache.tokens.shape
        width = capacity + new.tokens.shape[1]
        is_filled = jnp.arange(capacity) < cache.length[:, None]
        sees_text = jnp.tri(width, capacity, dtype=bool) & is_filled[:, None]
        sees_new = jnp.concatenate([jnp.zeros((batch, capacity, width - capacity), bool), new.mask], 1)
        # Padding sees itself, because a softmax over nothing is NaN.
        mask = jnp.concatenate([sees_text, sees_new], 2) | jnp.eye(width, dtype=bool)
        tokens = jnp.hstack([cache.tokens, new.tokens])
        positions = jnp.hstack([cache.positions, new.positions])
        return self._run(tokens, positions, mask)[:, capacity:]
