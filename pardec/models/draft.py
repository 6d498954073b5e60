"""A model that drafts for the target: a smaller one, or the target itself with fewer bits or layers."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.operands import Mask
from pardec.kernels.xla import Kernels
from pardec.models.cache import Cache, Pending, chunk_width
from pardec.models.config import ModelConfig
from pardec.models.network import Network
from pardec.models.parameters import Weights

# Their names among the heads. With ":4" or ":8" after it, a name stands for a quantized copy.
DRAFT_MODEL, TARGET = "model", "self"
IMPOSSIBLE = -1e9  # a logit that, unlike -inf, may be multiplied by 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DraftModel:
    """Called like the target, though the two may pad their vocabularies to different sizes."""

    model: Network
    vocab_size: int = dataclasses.field(metadata={"static": True})  # the target's

    @property
    def context(self) -> int:
        return self.model.context

    @property
    def depth(self) -> int:
        return self.model.num_layers

    def quantized(self, bits: int) -> Self:
        return dataclasses.replace(self, model=self.model.quantized(bits))

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return self.model.empty_cache(batch, min(capacity, self.context))

    def __call__(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> tuple[Float[Array, "B T E"], Cache]:
        tokens = tokens.clip(0, self.model.vocab_size - 1)
        return self.model(tokens, positions.clip(0, self.context - 1), mask, cache)

    def logits(
        self, hidden: Float[Array, "B T E"], wanted: Bool[Array, "B T"] | None = None, first: int | None = None
    ) -> Float[Array, "B T V"]:
        logits = self.model.logits(hidden, wanted, min(first or self.vocab_size, self.vocab_size))
        return jnp.pad(logits, [(0, 0), (0, 0), (0, self.vocab_size - logits.shape[2])], constant_values=IMPOSSIBLE)

    def rounding_errors(
        self, logits: Float[Array, "B T V"], hidden: Float[Array, "B T E"], ids: Int[Array, "B T k"]
    ) -> Float[Array, "B T k"]:
        """What the logits of those ids have lost to a quantized head."""
        errors = self.model.rounding_errors(logits, hidden, ids)
        return jnp.where(jnp.take_along_axis(logits, ids, 2) > IMPOSSIBLE, errors, 0)

    def empty_memory(self, batch: int, slots: int) -> Pending:
        return self.model.empty_scratch(batch, slots)

    def extend(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        slots: Int[Array, "B T"],
        sees: Bool[Array, "B T M"],
        cache: Cache,
        memory: Pending,
        skipped: Bool[Array, "B layers 2"] | None = None,
    ) -> tuple[Float[Array, "B T E"], Pending]:
        """See `Network.extend`."""
        tokens = tokens.clip(0, self.model.vocab_size - 1)
        return self.model.extend(tokens, positions.clip(0, self.context - 1), slots, sees, cache, memory, skipped)

    def read_prompts(self, tokens: Int[Array, "B S"], lengths: Int[Array, " B"]) -> Cache:
        return self.read(self.empty_cache(*tokens.shape), tokens, lengths, chunk_width(len(tokens)))

    def read(self, cache: Cache, tokens: Int[Array, "B S"], lengths: Int[Array, " B"], width: int) -> Cache:
        """Brings the cache up to `lengths` tokens, `width` at a time, as far as the context allows."""
        lengths = jnp.minimum(lengths, self.context)

        def read_more(cache: Cache) -> Cache:
            positions = cache.length[:, None] + jnp.arange(width, dtype=jnp.int32)
            valid, chunk = positions < lengths[:, None], jnp.take_along_axis(tokens, positions, 1, mode="clip")
            return self(chunk, positions, jnp.tri(width, dtype=bool) & valid[:, :, None], cache)[1].commit(valid)

        return jax.lax.while_loop(lambda cache: (cache.length < lengths).any(), read_more, cache)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A draft model whose weights are not read yet."""

    kind: ClassVar[str] = DRAFT_MODEL
    config: ModelConfig
    weights: Weights
    vocab_size: int  # the target's
    digest: Callable[[], str] = str

    def build(self, kernels: Kernels) -> DraftModel:
        return DraftModel(Network.read(self.config, kernels, self.weights), self.vocab_size)
