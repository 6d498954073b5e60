"""The KV cache. A pass only reads it; `commit` then keeps any subset of that pass's tokens.

`Cache` knows which slots are filled. What a slot holds is up to the layers: each stack of them has a `StackCache`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import UsageError, require_shapes
from pardec.kernels.mesh import BY_ROW, CACHED_HEADS, constrain
from pardec.kernels.operands import Past
from pardec.kernels.target import platform
from pardec.kernels.xla import Kernels


class StackCache(Protocol):
    """The part of the KV cache that a stack of L like layers owns. It is a pytree, and `KeyValueCache` is one."""

    def empty_entries(self, tokens: int) -> Any:
        """Returns zeros in the form of the entries of a pass, whose arrays are [L, B, tokens, ...]."""

    def commit(self, entries: Any, slots: Int[Array, "B T"], kernels: Kernels) -> Self:
        """Writes each token's entries to its slot. A token whose slot is beyond the capacity is dropped."""

    def laid_out(self, mesh: Mesh | None) -> Self:
        """Returns it split over the mesh as its layers read it."""


class Entries(NamedTuple):
    """The keys and values of some tokens."""

    keys: Float[Array, "*L B T G D"]
    values: Float[Array, "*L B T G D"]


class KeyValueCache(NamedTuple):
    """The `StackCache` of attention layers.

    Attributes:
        keys: The keys by layer, row, key-value head and slot.
        values: The values, likewise.
    """

    keys: Float[Array, "L B G S D"]
    values: Float[Array, "L B G S D"]

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int, int], dtype: str) -> "KeyValueCache":
        """Returns a cache whose keys and values are zeros of that shape."""
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    def empty_entries(self, tokens: int) -> Entries:
        layers, batch, heads, _, size = self.keys.shape
        zeros = jnp.zeros((layers, batch, tokens, heads, size))
        return Entries(zeros, zeros)

    def commit(self, entries: Entries, slots: Int[Array, "B T"], kernels: Kernels) -> "KeyValueCache":
        return KeyValueCache(*kernels.store(self, entries, slots))

    def laid_out(self, mesh: Mesh | None) -> "KeyValueCache":
        return constrain(mesh, self, CACHED_HEADS)


class NoCache(NamedTuple):
    """The `StackCache` of layers that keep nothing themselves."""

    def empty_entries(self, tokens: int) -> tuple[()]:
        return ()

    def commit(self, entries: tuple[()], slots: Int[Array, "B T"], kernels: Kernels) -> "NoCache":
        return self

    def laid_out(self, mesh: Mesh | None) -> "NoCache":
        return self


class LayerCache(NamedTuple):
    """What one layer's mixer may read of earlier tokens.

    Attributes:
        stack: The cache of the layer's whole stack, as `Mixer.empty_cache` made it.
        layer: The layer's index in the stack.
        positions: The position of the token in each slot.
        length: How many slots each row has filled.
        scratch: The layer's entries for the draft tree so far, if the pass extends one.
        source: The stack's keys and values of the encoder's states, if it has cross-attention.
        shared: The number of first slots that only row 0 holds; see `Cache`.
    """

    stack: StackCache
    layer: Int[Array, ""]
    positions: Int[Array, "B S"]
    length: Int[Array, " B"]
    scratch: Any = None
    source: Past | None = None
    shared: Int[Array, ""] | None = None


class ImageStates(NamedTuple):
    """What takes the place of the embeddings at a prompt's image tokens, by position."""

    embeddings: Float[Array, "B S E"]
    is_image: Bool[Array, "B S"]

    def placed_in(self, embedded: Float[Array, "B T E"], positions: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        rows = jnp.arange(len(positions))[:, None]
        is_image = self.is_image.at[rows, positions].get(mode="fill", fill_value=False)
        return jnp.where(is_image[..., None], self.embeddings[rows, positions], embedded)

    def laid_out(self, mesh: Mesh | None) -> "ImageStates":
        return constrain(mesh, self, BY_ROW)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LayerInputs(Sequence[Array]):
    """The residual stream as it enters each layer. It is one array, so that a program does not grow with depth."""

    stacked: Float[Array, "*tokens layers E"]

    def __len__(self) -> int:
        return self.stacked.shape[-2]

    def __getitem__(self, layer: Any) -> Any:
        chosen = range(len(self))[layer]  # raises IndexError, where an array would clamp
        return tuple(self[each] for each in chosen) if isinstance(chosen, range) else self.stacked[..., chosen, :]


class Pending(NamedTuple):
    """What the last pass computed for its new tokens."""

    entries: tuple[Any, ...]  # of each stack, with arrays of shape [L, B, T, ...]
    positions: Int[Array, "B T"]
    witness: Float[Array, "B T"]  # any value that was computed after the last layer read its cache
    layer_inputs: Sequence[Float[Array, "B T E"]] = ()  # the compiler drops them if nothing reads them


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """The KV cache of a batch, with a length for each row.

    Attributes:
        stacks: The part that each stack of layers owns.
        positions: The position of the token in each slot.
        length: How many tokens each row holds.
        pending: The last pass, until it is committed.
        kernels: The back end that writes to it.
        source: What the model's encoder computed: a KV cache of the source, or `ImageStates`. No pass changes it.
        omitted: How many of a row's tokens were left out, and so have no slot.
        shared: For samples of one prompt, the first slots whose keys and values only row 0 holds.

    Example:
        >>> block = Block(Attention(num_heads=1, num_kv_heads=1, head_size=8), MLP(16))
        >>> model = Transformer(ModelConfig(vocab_size=12, context=16, hidden_size=8, layers=(block,)))
        >>> tokens = jnp.array([[1, 2, 3]])
        >>> variables = jax.jit(model.init)(jax.random.key(0), tokens)
        >>> logits, cache = jax.jit(model.apply)(variables, tokens, cache=model.empty_cache(1, 16))
        >>> cache.commit(jnp.array([[True, True, False]])).length.tolist()
        [2]
    """

    stacks: tuple[StackCache, ...]
    positions: Int[Array, "B S"]
    length: Int[Array, " B"]
    pending: Pending | None
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    source: "Cache | ImageStates | None" = None
    omitted: Int[Array, " B"] | None = None
    shared: Int[Array, ""] | None = None

    @property
    def filled(self) -> Int[Array, " B"]:
        """How many slots each row has filled."""
        return self.length if self.omitted is None else self.length - self.omitted

    @classmethod
    def of_stacks(cls, kernels: Kernels, batch: int, capacity: int, stacks: Sequence[StackCache]) -> Self:
        """Returns an empty cache with the given parts."""
        return cls(tuple(stacks), jnp.zeros((batch, capacity), jnp.int32), jnp.zeros(batch, jnp.int32), None, kernels)

    @classmethod
    def of_sizes(cls, kernels: Kernels, batch: int, capacity: int, layers: int, kv_heads: int, head_size: int) -> Self:
        """Returns an empty cache for a model with its own loop over layers, which uses `layer` and `with_entries`."""
        shape = (1, batch, kv_heads, capacity, head_size)
        stacks = [KeyValueCache.empty(shape, kernels.cache_dtype) for _ in range(layers)]
        return cls.of_stacks(kernels, batch, capacity, stacks)

    def layer(self, index: int) -> Past:
        """Returns the cached keys and values of an attention layer, as `Kernels.attend` takes them."""
        stacks = filter(jax.tree.leaves, self.stacks)  # layers that share another's cache come last
        layers = [(stack, each) for stack in stacks for each in range(len(jax.tree.leaves(stack)[0]))]
        stack, within = layers[index]
        if not isinstance(stack, KeyValueCache):
            raise UsageError(f"Layer {index} of this model caches no keys and values. Use one with attention there.")
        return Past(stack.keys, stack.values, self.positions, self.filled, within, self.shared).unshared()

    def entries_of(self, layer: int) -> Entries:
        """Reads one attention layer's part of the cache.

        Args:
            layer: Its index among the layers that have a cache of their own. A negative one counts from the last.

        Returns:
            The `keys` and `values`, with a token for each slot, and zeros in the slots that are not filled.
        """
        past = self.layer(layer)
        is_filled = (jnp.arange(self.positions.shape[1]) < past.length[:, None])[..., None, None]
        return Entries(*(jnp.where(is_filled, x[past.layer].swapaxes(1, 2), 0) for x in (past.keys, past.values)))

    def of_stack(self, number: int, scratch: Any = None) -> LayerCache:
        """Returns what the first layer of a stack reads."""
        source = None
        if isinstance(encoded := self.source, Cache):
            source = Past(*encoded.stacks[number], encoded.positions, encoded.length)  # type: ignore[misc,call-arg]
        return LayerCache(self.stacks[number], jnp.int32(0), self.positions, self.filled, scratch, source, self.shared)

    def with_entries(
        self,
        keys: Sequence[Float[Array, "B T G D"]],
        values: Sequence[Float[Array, "B T G D"]],
        positions: Int[Array, "B T"],
        witness: Float[Array, "B T"],
        layer_inputs: Sequence[Float[Array, "B T E"]] = (),
    ) -> Self:
        """Records a pass in a cache that `of_sizes` made.

        Args:
            keys: The new tokens' keys in each layer.
            values: Their values.
            positions: Their positions.
            witness: Any value that depends on the last layer's attention, such as `hidden[..., 0]`.
            layer_inputs: The residual stream as it entered each layer, for the strategies that read it.

        Returns:
            The cache with that pass pending.
        """
        if not len(keys) == len(values) == len(self.stacks):
            raise ValueError(f"The cache has {len(self.stacks)} layers, not {len(keys)} keys and {len(values)} values.")
        entries = []
        for stack, key, value in zip(self.stacks, keys, values, strict=True):
            assert isinstance(stack, KeyValueCache)
            _, batch, heads, _, size = stack.keys.shape
            shape = (batch, positions.shape[1], heads, size)
            require_shapes(keys=(key, shape), values=(value, shape))
            entries.append(Entries(key[None].astype(jnp.float32), value[None].astype(jnp.float32)))
        return self.with_pending(Pending(tuple(entries), positions, witness, tuple(layer_inputs)))

    def with_pending(self, pending: Pending) -> Self:
        """Returns the cache with that pass, or the scratch cache of a draft tree, ready to be committed."""
        return dataclasses.replace(self, pending=pending)

    @property
    def layer_inputs(self) -> Sequence[Float[Array, "B T E"]]:
        """The residual stream as it entered each layer in the last pass, until that is committed."""
        return () if self.pending is None else self.pending.layer_inputs

    def padded(self, width: int) -> Self:
        """Pads the pending pass with zeros to `width` tokens."""
        assert self.pending is not None
        missing = width - self.pending.positions.shape[1]

        def pad(tree: Any, axis: int) -> Any:
            return jax.tree.map(
                lambda x: jnp.pad(x, [(0, missing if each == axis else 0) for each in range(x.ndim)]), tree
            )

        entries, *by_token = self.pending
        return self.with_pending(Pending(pad(entries, 2), *pad(by_token, 1)))

    def commit(self, keep: Bool[Array, "B T"]) -> Self:
        """Appends some of the last pass's tokens, in their order, and forgets the others.

        Args:
            keep: Marks the tokens to append.

        Returns:
            The longer cache, with no pass pending.
        """
        pending = self.pending
        if pending is None:
            raise ValueError("Nothing to commit: call this on the cache that the model returned.")
        keep = jnp.asarray(keep)
        require_shapes(keep=(keep, pending.positions.shape))
        if keep.dtype != bool:
            raise ValueError(f"keep must be a mask of booleans, not {keep.dtype}.")
        batch, capacity = self.positions.shape
        # XLA copies a cache unless the write depends on every read, and drops optimization barriers too early.
        never = jnp.isnan(pending.witness) & jnp.isinf(pending.witness)
        slots = jnp.where(keep & ~never, self.filled[:, None] + keep.cumsum(1, jnp.int32) - 1, capacity)
        stacks = zip(self.stacks, pending.entries, strict=True)
        return dataclasses.replace(
            self,
            stacks=tuple(stack.commit(entries, slots, self.kernels) for stack, entries in stacks),
            positions=self.positions.at[jnp.arange(batch)[:, None], slots].set(pending.positions, mode="drop"),
            length=self.length + keep.sum(1, jnp.int32),
            pending=None,
        )

    def rewritten(self, source: Self, slots: Int[Array, "B T"], change: Callable[..., Any] = Entries) -> Self:
        """Overwrites some slots with the keys and values that another cache, or this one, has there.

        Args:
            source: The cache to read, of the same model and capacity.
            slots: The slots of each row. Negative ones are left out.
            change: Maps the keys and the values `[L, B, T, G, D]` that were read to the pair that is written.

        Returns:
            This cache with those slots changed, and with the lengths and positions of `source`.
        """
        batch, capacity = self.positions.shape
        rows = jnp.where(slots < (0 if source.shared is None else source.shared), 0, jnp.arange(batch)[:, None])
        stacks = []
        for own, other in zip(self.stacks, source.stacks, strict=True):
            if isinstance(other, KeyValueCache):
                read = (jnp.moveaxis(each[:, rows, :, slots], 2, 0).astype(jnp.float32) for each in other)
                own = own.commit(Entries(*change(*read)), jnp.where(slots < 0, capacity, slots), self.kernels)
            elif jax.tree.leaves(other):
                raise UsageError("This model caches more than keys and values. Use one with attention in every layer.")
            stacks.append(own)
        return dataclasses.replace(source, stacks=tuple(stacks), shared=self.shared)

    def omit(self, count: Int[Array, " B"]) -> Self:
        """Moves on by that many tokens, which no later token sees."""
        omitted = count if self.omitted is None else self.omitted + count
        return dataclasses.replace(self, length=self.length + count, omitted=omitted)

    def truncate(self, length: Int[Array, " B"]) -> Self:
        """Goes back to at most `length` tokens in each row. A stack may refuse, in its `check_truncation`."""
        for stack in self.stacks:
            getattr(stack, "check_truncation", lambda: None)()
        return dataclasses.replace(self, length=jnp.minimum(self.length, length), pending=None)

    def laid_out(self) -> Self:
        """Returns it split over the mesh as the kernels take it."""
        mesh = self.kernels.mesh
        stacks = tuple(stack.laid_out(mesh) for stack in self.stacks)
        by_row = constrain(mesh, {"positions": self.positions, "length": self.length, "omitted": self.omitted}, BY_ROW)
        source = self.source
        if source is not None:
            source = source.laid_out() if isinstance(source, Cache) else source.laid_out(mesh)
        return dataclasses.replace(self, stacks=stacks, source=source, **by_row)


def chunk_width(batch_size: int) -> int:
    """Returns the tokens in a chunk of prefill: enough to be bound by arithmetic, and few enough for its logits."""
    return min(128, max(16, (128 if platform() == "cpu" else 1024) // batch_size))
