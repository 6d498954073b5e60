"""A transformer together with its parameters, as the decoding loop takes it."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import UsageError
from pardec.kernels import formats
from pardec.kernels.operands import Mask
from pardec.kernels.xla import Kernels
from pardec.models.cache import Cache, Pending
from pardec.models.config import ModelConfig
from pardec.models.encoders.encoder import Source
from pardec.models.parameters import Params, Weights, check_params, quantize_params, read_params
from pardec.models.slots import empty_scratch
from pardec.models.transformer import Inputs, Transformer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """A `Transformer` bound to its parameters. It is a pytree whose leaves are the parameters.

    Attributes:
        module: The Linen module, which is static.
        params: Its collection `params`, a nested dict.

    Example:
        >>> block = Block(Attention(num_heads=1, num_kv_heads=1, head_size=8), MLP(16))
        >>> model = Transformer(ModelConfig(vocab_size=12, context=16, hidden_size=8, layers=(block,)))
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> network = Network(model, jax.jit(model.init)(jax.random.key(0), tokens)["params"])
        >>> network.embed(tokens).shape
        (1, 3, 8)
    """

    module: Transformer = dataclasses.field(metadata={"static": True})
    params: Params

    @classmethod
    def read(
        cls,
        config: ModelConfig,
        kernels: Kernels,
        weights: Weights,
        scan_layers: bool | None = None,
        bits: int | None = None,
    ) -> Self:
        """Loads a model.

        Args:
            config: The architecture.
            kernels: The back end, which chooses the format of the matrices.
            weights: Yields each tensor, or only its shape.
            scan_layers: See `Transformer`. By default the layers are scanned unless that would copy their weights.
            bits: 4 or 8 quantizes the layers' matrices. The last layer and the LM head then have 8.

        Returns:
            The model, on the back end's devices.
        """
        config = dataclasses.replace(config, tied_embeddings=False) if bits else config
        module = Transformer(config, kernels, kernels.reads_stacks_in_place if scan_layers is None else scan_layers)
        return cls(module, read_params(module, weights, bits))

    @property
    def config(self) -> ModelConfig:
        return self.module.config

    @property
    def kernels(self) -> Kernels:
        return self.module.kernels

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.config.hidden_size

    @property
    def num_layers(self) -> int:
        return len(self.config.layers)

    @property
    def context(self) -> int:
        return self.config.context

    @property
    def is_quantized(self) -> bool:
        return any(map(formats.is_quantized, jax.tree.leaves(self.params, is_leaf=formats.is_formatted)))

    def with_params(self, params: Params) -> Self:
        """Returns the same model with other parameters, whose matrices may have any format."""
        check_params(self.module, params)
        return dataclasses.replace(self, params=params)

    def plain_params(self) -> Params:
        """Returns the parameters as plain float32 arrays, which have gradients where packed matrices do not."""
        return jax.tree.map(lambda x: formats.plain(x).astype(jnp.float32), self.params, is_leaf=formats.is_formatted)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        """Returns a KV cache for `batch` rows of up to `capacity` tokens."""
        return self.module.empty_cache(batch, capacity)

    def __call__(
        self, inputs: Inputs, positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> tuple[Float[Array, "B T E"], Cache]:
        """Returns the final hidden states, and the cache with the new tokens pending; see `Transformer.forward`."""
        return self._apply("forward", inputs, positions, mask, cache)

    def encode(self, source: Source, tokens: Int[Array, "B S"], cache: Cache) -> Cache:
        """Runs the encoder, and returns an empty cache with the result in it. `tokens` are the decoder's prompts."""
        return self._apply("encode", source, tokens, cache)

    def embed(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        """Returns the embeddings of the tokens."""
        return self._apply("embed", tokens)

    def final_norm(self, x: Float[Array, "*rows E"]) -> Float[Array, "*rows E"]:
        """Turns the residual stream at any layer into hidden states for `logits`, as an early exit does."""
        return self._apply("finish", x)

    def logits(
        self, hidden: Float[Array, "B T E"], wanted: Bool[Array, "B T"] | None = None, first: int | None = None
    ) -> Float[Array, "B T V"]:
        """Returns the logits where `wanted` and zeros elsewhere, for the `first` ids only if that is given."""
        return self._apply("logits", hidden, wanted, first)

    def empty_scratch(self, batch: int, slots: int) -> Pending:
        """Returns a scratch cache for `extend`. After `cache.with_pending(scratch)`, any slots can be committed."""
        return empty_scratch(self.empty_cache(batch, 0), slots)

    def extend(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        slots: Int[Array, "B T"],
        sees: Bool[Array, "B T M"],
        cache: Cache,
        scratch: Pending,
        skipped: Bool[Array, "B layers 2"] | None = None,
    ) -> tuple[Float[Array, "B T E"], Pending]:
        """Runs the model on new nodes of a draft tree, whose earlier nodes are in a scratch cache.

        Args:
            tokens: The new nodes' tokens.
            positions: Their positions.
            slots: The slot of the scratch cache that each one takes. A negative slot is padding.
            sees: Which slots each one attends to, its own included.
            cache: The text before the tree, which every node sees.
            scratch: The tree so far, from `empty_scratch` or the last call.
            skipped: Marks each layer's mixer and feed-forward part. What all rows skip is not run.

        Returns:
            The final hidden states, and the scratch cache with the new nodes in it.
        """
        return self._apply("extend", tokens, positions, slots, sees, cache, scratch, skipped)

    def run_layers(
        self, layers: range, inputs: Inputs, positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> Float[Array, "B T E"]:
        """Returns the residual stream after some layers, for the stream before them or for tokens."""
        return self._apply("run_layers", layers, inputs, positions, mask, cache)

    def quantized(self, bits: int) -> Self:
        """Returns a copy with weights of 4 or 8 bits, which can draft for this model from this model's cache."""
        if bits not in (4, 8):
            raise UsageError(f"Weights cannot be quantized to {bits} bits. Use 4 or 8.")
        if self.is_quantized:
            return self
        module = self.module.clone(config=dataclasses.replace(self.config, tied_embeddings=False))
        return dataclasses.replace(self, module=module, params=quantize_params(self.module, self.params, bits))

    def rounding_errors(
        self, logits: Float[Array, "B T V"], hidden: Float[Array, "B T E"], ids: Int[Array, "B T k"]
    ) -> Float[Array, "B T k"]:
        """Returns the exact logits of those ids minus `logits`, or zeros unless the LM head has only 4 bits."""
        if "exact_head" not in self.params:
            return jnp.zeros(ids.shape)
        rows = self.kernels.lookup(self.params["exact_head"]["weight"], ids.reshape(len(ids), -1))
        exact = jnp.einsum("btke,bte->btk", rows.reshape(*ids.shape, -1), hidden)
        if self.config.head_bias:
            exact += self.params["head"]["bias"][ids]
        return self.config.capped(exact) - jnp.take_along_axis(logits, ids, 2)

    def _apply(self, method: Any, *arguments: Any) -> Any:
        return self.module.apply({"params": self.params}, *arguments, method=method)
