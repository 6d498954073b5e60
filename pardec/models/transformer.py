"""The one transformer. Positions and mask are arguments, so a chain, a tree and a block are all one call."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import UsageError, require_shapes
from pardec.kernels.mesh import BY_ROW, constrain
from pardec.kernels.operands import Mask, Rule, Tokens
from pardec.kernels.xla import Kernels
from pardec.models.blocks.block import Pass
from pardec.models.blocks.cross_attention import BiasTable
from pardec.models.blocks.primitives import Linear, Norm
from pardec.models.cache import Cache, ImageStates, KeyValueCache, LayerCache, LayerInputs, Pending, StackCache
from pardec.models.config import ModelConfig
from pardec.models.encoders.encoder import Source
from pardec.models.slots import Slots
from pardec.models.stack import Stack, StackOutput, find_stacks

Inputs = Int[Array, "B T"] | Float[Array, "B T E"]  # tokens, or their embeddings


class Transformer(nn.Module):
    """A transformer language model, which serves as target, as draft model and in training.

    Attributes:
        config: The architecture.
        kernels: The back end. The default is plain XLA in float32.
        scan_layers: Whether like layers share stacked parameters and one compiled body. If not, each is a stack of one.
        remat: Whether the backward pass computes each layer again, to save memory.

    Example:
        >>> block = Block(Attention(num_heads=4, num_kv_heads=2, head_size=16, rope=Rope.of(16)), MLP(128))
        >>> model = Transformer(ModelConfig(vocab_size=256, context=512, hidden_size=64, layers=(block,) * 6))
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> variables = jax.jit(model.init)(jax.random.key(0), tokens)
        >>> jax.jit(model.apply)(variables, tokens).shape
        (1, 3, 256)
    """

    config: ModelConfig
    kernels: Kernels = dataclasses.field(default_factory=Kernels)
    scan_layers: bool = True
    remat: bool = False

    def setup(self) -> None:
        config = self.config
        self.embedding = Linear(config.vocab_size)
        self.position_embedding = Linear(config.context) if config.learned_positions else None
        self.embedding_norm = Norm(config.norm) if config.embedding_norm else None
        self.per_layer_embedding = Linear(config.vocab_size)
        self.per_layer_projection = Linear(len(config.layers) * config.per_layer_size)
        self.per_layer_norm = Norm(config.norm)
        for name, layers in self.stacks().items():
            setattr(self, name, Stack(config, layers, self.remat))
        self.final_norm = Norm(config.norm)
        bias = config.position_bias
        self.position_bias = None if bias is None else BiasTable(bias, config.attentions[0].num_heads)
        self.encoder = None if config.encoder is None else config.encoder.clone()
        self.head_dense = Linear(config.hidden_size, config.head_dense_bias)
        self.head_norm = Norm(config.norm)
        self.head = _Bias(config.vocab_size) if config.tied_embeddings else Linear(config.vocab_size, config.head_bias)

    @nn.nowrap
    def stacks(self) -> dict[str, range]:
        """Returns the layers of each stack by its name: `layers`, and from there on `layers_N` if it starts at N."""
        singles = [range(layer, layer + 1) for layer in range(len(self.config.layers))]
        runs = find_stacks(self.config) if self.scan_layers else singles
        return {f"layers_{run.start}" if run.start else "layers": run for run in runs}

    @nn.nowrap
    def empty_cache(self, batch: int, capacity: int) -> Cache:
        """Makes an empty KV cache. This needs no parameters, so call it on the module itself.

        Args:
            batch: The number of rows.
            capacity: The most tokens that a row can hold.

        Returns:
            The cache, for the argument `cache` of a pass.
        """
        encoder = self.config.encoder
        source = None if encoder is None else encoder.empty(self, batch, capacity)
        return dataclasses.replace(self.cache_without_source(batch, capacity), source=source)

    @nn.nowrap
    def cache_without_source(self, batch: int, capacity: int) -> Cache:
        """Returns an empty KV cache of the layers alone, without room for an encoder's result."""
        stacks: list[StackCache] = []
        for layers in self.stacks().values():
            mixer = self.config.layers[layers.start].mixer
            stack = mixer.empty_cache(len(layers), batch, capacity, self.kernels.cache_dtype)
            stacks.append(KeyValueCache(*self.kernels.untouched(stack)) if isinstance(stack, KeyValueCache) else stack)
        return Cache.of_stacks(self.kernels, batch, capacity, stacks)

    def __call__(
        self,
        inputs: Inputs,
        positions: Int[Array, "B T"] | None = None,
        mask: Mask | None = None,
        cache: Cache | None = None,
    ) -> Float[Array, "B T V"] | tuple[Float[Array, "B T V"], Cache]:
        """Computes the logits of the next token at every position.

        Args:
            inputs: The tokens, or their embeddings.
            positions: Their positions. By default they follow the cached tokens, in order.
            mask: `mask[b, i, j]` says that token i sees token j. By default it is causal.
            cache: The earlier tokens, which every new token sees.

        Returns:
            The logits; if a cache was given, also that cache with the new tokens pending.
        """
        inputs = jnp.asarray(inputs)
        _check_arguments(self.config, inputs, positions, mask, cache)
        batch, tokens = inputs.shape[:2]
        earlier = self.empty_cache(batch, 1) if cache is None else cache
        if self.config.encoder is not None and self.is_initializing():
            blank = jax.tree.map(lambda x: jnp.asarray(x)[None], self.config.encoder.blank())
            self.encode(blank, jnp.zeros((1, 1), jnp.int32), self.empty_cache(1, 1))
        in_order = earlier.length[:, None] + jnp.arange(tokens)
        mask = Rule.causal(in_order, in_order >= 0) if mask is None else mask
        hidden, passed = self.forward(inputs, in_order if positions is None else positions, mask, earlier)
        logits = self.logits(hidden)
        return logits if cache is None else (logits, passed)

    def encode(self, source: Source, tokens: Int[Array, "B S"], cache: Cache) -> Cache:
        """Runs the encoder, and returns an empty cache with the result in it. `tokens` are the decoder's prompts."""
        if self.encoder is None:
            raise UsageError("This model has no encoder. Give it only tokens.")
        return dataclasses.replace(cache, source=self.encoder(self, source, tokens, cache.source))

    def finish(self, x: Float[Array, "*rows E"]) -> Float[Array, "*rows E"]:
        """Turns the residual stream into hidden states."""
        return self.final_norm(x, self.kernels) if self.config.final_norm else x

    def embed(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        """Returns the embeddings of the tokens."""
        return self._lookup(self.embedding, tokens) * self.config.embedding_scale

    def forward(
        self,
        inputs: Inputs,
        positions: Int[Array, "B T"],
        mask: Mask,
        cache: Cache,
        learning: Bool[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T E"], Cache]:
        """Runs the layers, without the LM head.

        A token that does not see itself is padding: the CPU kernels spend nothing on it, and its result means nothing.

        Args:
            inputs: The tokens, or their embeddings.
            positions: Their positions.
            mask: Which new tokens each one sees. With a `Rule`, no array grows with the square of a long pass's length.
            cache: The earlier tokens, which every new token sees.
            learning: The tokens that depend on what is being learnt; see `Pass`.

        Returns:
            The final hidden states, and the cache with the new tokens pending.
        """
        x = self.embed(inputs) if inputs.ndim == 2 else inputs
        shape = (len(cache.length), x.shape[1])
        marks = (mask.document, shape) if isinstance(mask, Rule) else (mask, (*shape, shape[1]))
        require_shapes(inputs=(x, (*shape, self.config.hidden_size)), positions=(positions, shape), mask=marks)
        tokens = Tokens(positions, mask)
        now = Pass(self.kernels, tokens, tokens.live(), learning=learning)
        hidden, pending = self._through_layers(inputs, x, now, cache)
        return hidden, cache.with_pending(pending)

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
        """Runs the model on new nodes of a draft tree; see `Network.extend`."""
        placed = Slots.of(slots, positions, sees, scratch.positions)
        live = slots >= 0
        each_alone = Tokens(positions, jnp.eye(tokens.shape[1], dtype=bool) & live[..., None])
        now = Pass(self.kernels, each_alone, live, placed)
        hidden, new = self._through_layers(tokens, self.embed(tokens), now, cache, scratch, skipped)
        return hidden, placed.extended(scratch, new)

    def run_layers(
        self, layers: range, inputs: Inputs, positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> Float[Array, "B T E"]:
        """Returns the residual stream after some layers, for the stream before them or for tokens."""
        if self.config.per_layer_size or any(block.mixer.reads_layer() is not None for block in self.config.layers):
            raise UsageError("This model's layers share inputs or caches, so it runs only as a whole. Use another.")
        tokens = Tokens(positions, mask)
        now = self._with_bias(Pass(self.kernels, tokens, tokens.live()))
        x = self._entering(self.embed(inputs), now, cache) if inputs.ndim == 2 else inputs
        for number, (name, own) in enumerate(self.stacks().items()):
            if part := range(max(layers.start, own.start) - own.start, min(layers.stop, own.stop) - own.start):
                x = getattr(self, name)(x, now, cache.of_stack(number), None, part).x
        return x

    def logits(
        self, hidden: Float[Array, "B T E"], wanted: Bool[Array, "B T"] | None = None, first: int | None = None
    ) -> Float[Array, "B T V"]:
        """Returns the logits where `wanted` and zeros elsewhere, for the `first` ids only if that is given."""
        config = self.config
        wanted = jnp.ones(hidden.shape[:2], bool) if wanted is None else wanted.astype(bool)
        require_shapes(hidden=(hidden, (*hidden.shape[:2], config.hidden_size)), wanted=(wanted, hidden.shape[:2]))
        hidden = hidden.astype(jnp.float32)
        if config.head_activation:
            hidden = self.kernels.activate(config.head_activation, self.head_dense(hidden, self.kernels, wanted))
            hidden = self.head_norm(hidden, self.kernels)
        if isinstance(self.head, Linear):
            head = self.head.matrix(config.hidden_size)
        else:
            head = self.embedding.matrix(config.hidden_size)._replace(bias=self.head() if config.head_bias else None)
        head = head._replace(outputs=min(head.outputs, first or head.outputs))
        (logits,) = self.kernels.linear(hidden, [head], wanted)
        return constrain(self.kernels.mesh, config.capped(logits), BY_ROW)

    @nn.nowrap
    def _through_layers(
        self,
        inputs: Inputs,
        x: Array,
        now: Pass,
        cache: Cache,
        scratch: Pending | None = None,
        skipped: Array | None = None,
    ) -> tuple[Float[Array, "B T E"], Pending]:
        now = self._with_bias(now)
        x = self._entering(x, now, cache)
        per_layer_inputs = self._per_layer_inputs(inputs, x, now) if self.config.per_layer_size else None
        sources = {block.mixer.reads_layer() for block in self.config.layers}
        outputs = []
        for number, (name, layers) in enumerate(self.stacks().items()):
            first_layer = cache.of_stack(number, None if scratch is None else scratch.entries[number])
            skips = None if skipped is None else skipped[:, layers.start : layers.stop]
            if per_layer_inputs is not None:
                now = dataclasses.replace(now, per_layer_inputs=per_layer_inputs[:, :, layers.start : layers.stop])
            output = getattr(self, name)(x, now, first_layer, skips)
            outputs.append(output)
            shared = {
                layer: _of_layer(output, first_layer, layer - layers.start) for layer in layers if layer in sources
            }
            now = dataclasses.replace(now, shared=now.shared | shared)
            x = output.x
        layer_inputs = jnp.moveaxis(jnp.concatenate([output.layer_inputs for output in outputs]), 0, 2)
        entries = tuple(output.entries for output in outputs)
        pending = Pending(entries, now.tokens.positions, x[:, :, 0], LayerInputs(layer_inputs))
        return self.finish(x), pending

    @nn.nowrap
    def _entering(self, x: Float[Array, "B T E"], now: Pass, cache: Cache) -> Float[Array, "B T E"]:
        """Turns embeddings into the residual stream before the first layer."""
        if isinstance(cache.source, ImageStates):
            x = cache.source.placed_in(x, now.tokens.positions)
        if self.position_embedding is not None:
            x += self._lookup(self.position_embedding, now.tokens.positions)
        return x if self.embedding_norm is None else self.embedding_norm(x, self.kernels)

    @nn.nowrap
    def _with_bias(self, now: Pass) -> Pass:
        return now if self.position_bias is None else dataclasses.replace(now, position_bias=self.position_bias())

    @nn.nowrap
    def _per_layer_inputs(self, inputs: Inputs, embedded: Float[Array, "B T E"], now: Pass) -> Float[Array, "B T L P"]:
        if inputs.ndim != 2:
            raise UsageError("Each layer of this model embeds the tokens itself. Give it tokens, not embeddings.")
        config = self.config
        shape = (*inputs.shape, len(config.layers), config.per_layer_size)
        table = self.per_layer_embedding.matrix(len(config.layers) * config.per_layer_size).weight
        looked_up = self.kernels.lookup(table, inputs).reshape(shape) * config.per_layer_size**0.5
        projected = self.per_layer_projection(embedded, self.kernels, now.live) * config.hidden_size**-0.5
        return (self.per_layer_norm(projected.reshape(shape), self.kernels) + looked_up) * 0.5**0.5

    @nn.nowrap
    def _lookup(self, table: Linear, ids: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        return self.kernels.lookup(table.matrix(self.config.hidden_size).weight, ids)


def _of_layer(output: StackOutput, first_layer: LayerCache, index: int) -> tuple[Any, LayerCache]:
    """Returns the new entries and the cache of one layer of a stack."""
    entries, scratch = jax.tree.map(lambda stacked: stacked[index], (output.entries, first_layer.scratch))
    return entries, first_layer._replace(layer=jnp.int32(index), scratch=scratch)


def _check_arguments(
    config: ModelConfig, inputs: Array, positions: Array | None, mask: Mask | None, cache: Cache | None
) -> None:
    is_tokens = inputs.ndim == 2 and jnp.issubdtype(inputs.dtype, jnp.integer)
    if not is_tokens and inputs.shape[2:] != (config.hidden_size,):
        raise UsageError(
            f"The inputs are {inputs.dtype}{list(inputs.shape)}. "
            f"Give integer tokens [B, T], or embeddings [B, T, {config.hidden_size}]."
        )
    batch, tokens = inputs.shape[:2]
    if positions is None and tokens > config.context:
        raise UsageError(f"{tokens} tokens do not fit the context of {config.context}. Give fewer, or raise it.")
    if positions is not None and jnp.shape(positions) != (batch, tokens):
        raise UsageError(f"The positions have shape {list(jnp.shape(positions))}. Give [{batch}, {tokens}].")
    if mask is not None and not isinstance(mask, Rule) and (mask.dtype, mask.shape) != (bool, (batch, tokens, tokens)):
        raise UsageError(f"The mask is {mask.dtype}{list(mask.shape)}. Give booleans [{batch}, {tokens}, {tokens}].")
    if cache is not None and len(cache.length) != batch:
        raise UsageError(f"The cache has {len(cache.length)} rows, not {batch}. Use empty_cache({batch}, capacity).")


class _Bias(nn.Module):
    """All that an LM head has of its own if its weight is the embedding table."""

    outputs: int

    @nn.compact
    def __call__(self) -> Any:
        return self.param("bias", nn.initializers.zeros, (self.outputs,))
