"""A second, smaller model that a strategy may call, with the target's vocabulary."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.operands import Mask
from pardec.kernels.xla import Kernels
from pardec.models.cache import Cache
from pardec.models.config import ModelConfig
from pardec.models.transformer import Transformer, Weights

DRAFT_MODEL = "model"  # its name among the heads
IMPOSSIBLE = -1e9  # a logit that, unlike -inf, may be multiplied by 0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DraftModel:
    """Called like the target, though the two may pad their vocabularies to different sizes."""

    model: Transformer
    vocab_size: int = dataclasses.field(metadata={"static": True})  # the target's

    @property
    def context(self) -> int:
        return self.model.config.context

    def over(self, embed: Callable[[Array], Array]) -> Self:
        """Unlike a head, it has its own embedding."""
        return self

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return self.model.empty_cache(batch, min(capacity, self.context))

    def __call__(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> tuple[Float[Array, "B T E"], Cache]:
        tokens = tokens.clip(0, self.model.config.vocab_size - 1)
        return self.model(tokens, positions.clip(0, self.context - 1), mask, cache)

    def logits(self, hidden: Float[Array, "B T E"], wanted: Bool[Array, "B T"] | None = None) -> Float[Array, "B T V"]:
        logits = self.model.logits(hidden, wanted)[..., : self.vocab_size]
        return jnp.pad(logits, [(0, 0), (0, 0), (0, self.vocab_size - logits.shape[2])], constant_values=IMPOSSIBLE)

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
        return DraftModel(Transformer(self.config, kernels, self.weights), self.vocab_size)
