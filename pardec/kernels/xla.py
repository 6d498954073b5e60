"""The operations that the transformer is made of, in plain XLA: the reference for every other back end."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import unknown
from pardec.kernels import experts, formats, quantization, recurrence
from pardec.kernels import mesh as meshes
from pardec.kernels.attention import xla
from pardec.kernels.attention.cases import Kernel, Shape
from pardec.kernels.attention.choice import Attention
from pardec.kernels.blocks import StoredBlocks
from pardec.kernels.experts import GatedUnit, Routes
from pardec.kernels.formats import Blocks, Formatted, MixedPrecision, Quantized, Weight
from pardec.kernels.mesh import BY_ROW, CACHED_HEADS, MODEL, NEW_HEADS, STACKED_HEADS, Axes
from pardec.kernels.operands import LowRank, Matrix, Past, Rule, Tokens
from pardec.kernels.products import mixed_linear, product
from pardec.kernels.recurrence import Writes
from pardec.kernels.target import platform

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "erf_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """A back end: the operations that the layers are made of. This one is plain XLA; subclasses replace some.

    Attributes:
        dtype: The type of the KV cache and of the products' operands. All else is float32.
        attention: A Pallas kernel to use in place of the back end's own attention.
        mesh: The devices over which weights and rows are split.

    Example:
        >>> Kernels(dtype="bfloat16").activate("silu", jnp.zeros((1, 1, 2))).tolist()
        [[[0.0, 0.0]]]
    """

    dtype: str = "float32"
    attention: Attention | None = None
    mesh: Mesh | None = None

    @property
    def name(self) -> str:
        return "xla"

    @property
    def cache_dtype(self) -> str:
        """The type of the KV cache and of attention's operands."""
        return self.dtype

    @property
    def has_equal_bits(self) -> bool:
        """Whether a position's logits are the same whatever else the pass holds."""
        return False

    @property
    def skips_padding(self) -> bool:
        """Whether a token that is not live costs next to nothing."""
        return False

    @property
    def reads_stacks_in_place(self) -> bool:
        """Whether a product can read one layer of a stacked weight. For a CPU or GPU, XLA copies the layer first."""
        return platform() == "tpu"

    def describe(self) -> dict[str, Any]:
        """Returns the fields that a record states about its back end."""
        attention = str(self.attention or self.name)
        mesh = meshes.describe(self.mesh)
        return {"kernels": self.name, "attention": attention, "dtype": self.dtype, "mesh": mesh}

    def pack(self, weight: Float[np.ndarray, "outputs inputs"], split: Axes = ()) -> Weight:
        """Puts a matrix on the devices, in the format that this back end multiplies fastest."""
        return meshes.place(self.mesh, weight, jnp.dtype(self.dtype), split)

    def pack_stack(self, read: Callable[[int], np.ndarray], layers: int, split: Axes = ()) -> Weight:
        """Packs the matrices `read(0)` to `read(layers - 1)` as one stack."""
        return self.pack(stack_layers(read, layers), (None, *split))

    def pack_blocks(self, stored: StoredBlocks, split: Axes = ()) -> Formatted:
        """Puts a GGUF file's matrix or stack on the devices, without widening it."""
        return Blocks(codes=meshes.place(self.mesh, stored.data, np.uint8, split), kind=stored.kind, shape=stored.shape)

    def quantize(self, weight: Weight, bits: int, layers: range | None = None) -> Formatted:
        """Returns a copy of a matrix, or of those `layers` of a stack, with 4 or 8 bits. Only `linear` takes it."""
        values = formats.plain(weight)
        codes = quantization.quantize(values, bits) if layers is None else _quantize_layers(values, bits, layers)
        return Quantized(codes=codes, bits=bits, shape=(values.shape[-2], values.shape[-1]))

    def untouched(self, zeros: Sequence[Array]) -> Sequence[Array]:
        """Returns arrays of zeros like these, which where the back end can do it take no memory until they change."""
        return zeros

    def lookup(self, table: Weight, ids: Int[Array, "B T"]) -> Float[Array, "B T E"]:
        """Returns the rows of an embedding table."""
        if isinstance(table, Blocks):
            rows = dataclasses.replace(table, codes=table.codes[ids]).plain()
        else:
            rows = formats.plain(table)[ids]
        return meshes.constrain(self.mesh, rows.astype(jnp.float32), BY_ROW)

    def linear(
        self,
        x: Float[Array, "B T inputs"],
        matrices: Sequence[Matrix],
        live: Bool[Array, "B T"],
        residual: Float[Array, "B T outputs"] | None = None,
        activation: str | None = None,
    ) -> list[Float[Array, "B T outputs"]]:
        """Returns `x @ weight.T + bias + residual` for each matrix. Rows that are not `live` come out as zeros.

        With an `activation` in place of a residual, the only result is `activate` of those one or two.
        """

        def multiply(matrices: Sequence[Matrix]) -> list[Array]:
            if activation:
                return [self._activated(activation, x, matrices, live)]
            return self._linear(x, matrices, live, residual)

        return _in_this_layers_format(multiply, matrices)

    def mix_experts(
        self, x: Float[Array, "B T E"], matrices: Sequence[Matrix], routes: Routes, unit: GatedUnit
    ) -> Float[Array, "B T E"]:
        """Returns the weighted sum of each token's experts, and reads no others; see `experts.mix`."""
        return _in_this_layers_format(functools.partial(self._mix_experts, x, routes=routes, unit=unit), matrices)

    def _mix_experts(self, x: Array, matrices: Sequence[Matrix], routes: Routes, unit: GatedUnit) -> Array:
        return experts.mix(self._multiply, ACTIVATIONS[unit.activation], x, matrices, routes, unit)

    def _activated(self, name: str, x: Array, matrices: Sequence[Matrix], live: Array) -> Array:
        return self.activate(name, *self._linear(x, matrices, live, None))

    def _linear(self, x: Array, matrices: Sequence[Matrix], live: Array, residual: Array | None) -> list[Array]:
        results = []
        for weight, bias, outputs, low_rank in matrices:
            y = self._multiply(x, formats.plain(weight)[:outputs])
            y = y if low_rank is None else y + self._low_rank_update(x, low_rank, outputs)
            y = y if bias is None else y + bias[:outputs]
            y = y if residual is None else y + residual
            results.append(jnp.where(live[..., None], y, 0))
        return results

    def normalize(
        self,
        x: Float[Array, "*rows E"],
        scale: Float[Array, " E"],
        bias: Float[Array, " E"] | None,
        *,
        epsilon: float,
        offset: float,
        center: bool,
    ) -> Float[Array, "*rows E"]:
        """Applies RMSNorm, or with `center` LayerNorm, and multiplies by `offset + scale`."""
        x = x - x.mean(-1, keepdims=True) if center else x
        y = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * (offset + scale)
        return y if bias is None else y + bias

    def rotate(
        self, x: Float[Array, "B T H D"], cos: Float[Array, "B T D/2"], sin: Float[Array, "B T D/2"]
    ) -> Float[Array, "B T H D"]:
        """Applies RoPE, which pairs each dimension of a head's first half with one of its second."""
        first, second = jnp.split(x, 2, axis=-1)
        cos = cos[:, :, None]
        sin = sin[:, :, None]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def activate(
        self, name: str, x: Float[Array, "B T F"], factor: Float[Array, "B T F"] | None = None
    ) -> Float[Array, "B T F"]:
        """Returns `silu`, `gelu` (its tanh form), `erf_gelu` or `relu` of x, times a gated unit's `factor`."""
        if name not in ACTIVATIONS:
            raise unknown("activation", name, ACTIVATIONS)
        y = ACTIVATIONS[name](x)
        return y if factor is None else y * factor

    def softmax(self, x: Float[Array, "B T N"]) -> Float[Array, "B T N"]:
        """Applies the softmax to the last axis."""
        return jax.nn.softmax(x)

    def convolve(self, inputs: Array, sources: Array, weight: Array) -> Array:
        """See `recurrence.convolve`."""
        return recurrence.convolve(inputs, sources, weight)

    def delta_rule(
        self, queries: Array, wanted: Writes, rates: Array, mask: Array, states: Array, layer: Array
    ) -> tuple[Array, Array]:
        """See `recurrence.delta_rule`."""
        return recurrence.delta_rule(queries, wanted, rates, mask, states, layer)

    def replay(self, states: Array, writes: Writes, kept: Array) -> Array:
        """See `recurrence.replay`."""
        return recurrence.replay(states, writes, kept)

    def attend(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T G D"],
        values: Float[Array, "B T G D"],
        new: Tokens,
        past: Past,
        *,
        scale: float,
        window: int | None,
        sinks: Float[Array, " H"] | None = None,
        bias: Float[Array, "H distances"] | None = None,
    ) -> Float[Array, "B T H D"]:
        """See `attention.xla.attend`."""
        # A hidden value gets the weight 0, and 0 times NaN is NaN. In the key, the mask hides a NaN.
        is_finite = jnp.isfinite(values).all(-1, keepdims=True)
        keys = jnp.where(is_finite, keys, jnp.nan)
        values = jnp.where(is_finite, values, 0)

        past = past.unshared()
        kernel: Kernel = xla.attend
        if self.attention is not None and not isinstance(new.mask, Rule) and sinks is None and bias is None:
            kernel = self.attention.for_shape(self._shape(queries, past.keys, window))

        def on_device(fresh: list[Array], new: Tokens, cached: Any, filling: Any, layer: Array, more: Any) -> Array:
            return kernel(*fresh, new, Past._make((*cached, *filling, layer, None)), scale=scale, window=window, **more)

        return meshes.on_shards(
            self.mesh,
            on_device,
            ([x.astype(self.cache_dtype) for x in (queries, keys, values)], NEW_HEADS),
            (new, BY_ROW),
            ((past.keys, past.values), CACHED_HEADS),
            ((past.positions, past.length), BY_ROW),
            (jnp.asarray(past.layer, jnp.int32), ()),
            ({name: x for name, x in (("sinks", sinks), ("bias", bias)) if x is not None}, (MODEL,)),
            like=0,
        )

    def attend_to_source(
        self,
        queries: Float[Array, "B T H D"],
        positions: Int[Array, "B T"],
        live: Bool[Array, "B T"],
        source: Past,
        *,
        scale: float,
        bias: Float[Array, "H distances"] | None = None,
    ) -> Float[Array, "B T H D"]:
        """Attends to all of `source` and to no new token, as cross-attention does. Padding comes out as zeros."""
        attended = xla.attend_to_source(queries.astype(self.cache_dtype), positions, source, scale=scale, bias=bias)
        return jnp.where(live[..., None, None], attended, 0)

    def attend_chosen(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B M G D"],
        values: Float[Array, "B M G D"],
        new: Tokens,
        past: Past,
        chosen: Int[Array, "B T"],
        **options: Any,
    ) -> Float[Array, "B T H D"]:
        """Attends as `attend` does for the `chosen` of M new tokens, which are all that are live. Negative is none."""
        rows = jnp.arange(len(chosen))[:, None]
        asking = (chosen[:, None] == jnp.arange(keys.shape[1])[:, None]).argmax(2)
        return self.attend(queries[rows, asking], keys, values, new, past, **options)[rows, chosen]

    def store(
        self,
        caches: Sequence[Float[Array, "L B G S D"]],
        entries: Sequence[Float[Array, "L B T G D"]],
        slots: Int[Array, "B T"],
    ) -> list[Float[Array, "L B G S D"]]:
        """See `attention.xla.store`."""
        kernel: Kernel = xla.store
        if self.attention is not None:
            one_layer: Any = jax.ShapeDtypeStruct(entries[0].shape[1:], entries[0].dtype)
            kernel = self.attention.for_shape(self._shape(one_layer, caches[0]), "store")
        operands = (list(caches), CACHED_HEADS), (list(entries), STACKED_HEADS), (slots, BY_ROW)
        return meshes.on_shards(self.mesh, kernel, *operands, like=0)

    def _multiply(self, x: Array, weight: Array) -> Array:
        if self.dtype == "float16" and x.shape[:2] == (1, 1):
            # For a single row, XLA's compiler for a T4 would first widen the whole matrix to float32.
            return product("bti,oi->bto", jnp.pad(x, [(0, 0), (0, 1), (0, 0)]).astype(self.dtype), weight)[:, :1]
        if self.dtype == "bfloat16":
            return mixed_linear(x.astype(self.dtype), weight)
        return product("bti,oi->bto", x.astype(self.dtype), weight)

    def _low_rank_update(self, x: Array, low_rank: LowRank, outputs: int) -> Array:
        down, up, gate = low_rank
        update = self._multiply(self._multiply(x, formats.plain(down)), formats.plain(up)[:outputs])
        return update if gate is None else jnp.where(gate[..., None], update, 0)

    def _shape(
        self, new: Float[Array, "B T H D"], cache: Float[Array, "L B G S D"], window: int | None = None
    ) -> Shape:
        _, _, groups, capacity, size = meshes.local_shape(self.mesh, cache, CACHED_HEADS)
        batch, tokens, heads, _ = meshes.local_shape(self.mesh, new, NEW_HEADS)
        return Shape(batch, tokens, heads, groups, size, capacity, self.cache_dtype, window)


def stack_layers(read: Callable[[int], Any], layers: int) -> Any:
    """Stacks `read(0)` to `read(layers - 1)` on the host, holding one at a time. They may be mere shapes."""
    first = read(0)
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((layers, *first.shape), first.dtype)
    if layers == 1:
        return first[None]
    stack = np.empty((layers, *first.shape), first.dtype)
    for layer in range(layers):
        values = read(layer) if layer else first
        if values.dtype != stack.dtype:  # float32 holds every type that a checkpoint may mix
            stack = stack.astype(np.float32, copy=False)
        stack[layer] = values
    return stack


@functools.partial(jax.jit, static_argnames=("bits", "layers"))
def _quantize_layers(stack: Float[Array, "L outputs inputs"], bits: int, layers: range) -> Array:
    """Goes layer by layer, so that only one is ever widened to float32."""
    return jax.lax.map(lambda layer: quantization.quantize(stack[layer], bits), jnp.arange(layers.start, layers.stop))


def _in_this_layers_format(function: Callable[[Sequence[Matrix]], Any], matrices: Sequence[Matrix]) -> Any:
    """Calls the function with matrices none of which has `MixedPrecision`."""
    mixed = next((matrix.weight for matrix in matrices if isinstance(matrix.weight, MixedPrecision)), None)
    if mixed is None:
        return function(matrices)
    assert mixed.layer is not None

    def with_part(is_upper: bool) -> Any:
        chosen = [matrix._replace(weight=_part(matrix.weight, mixed, is_upper)) for matrix in matrices]
        return _in_this_layers_format(function, chosen)

    return jax.lax.cond(mixed.layer >= mixed.boundary, lambda: with_part(True), lambda: with_part(False))


def _part(weight: Weight, like: MixedPrecision, is_upper: bool) -> Weight:
    """Resolves a stack whose formats change in the same layers as those of `like`, and leaves any other as it is."""
    if not isinstance(weight, MixedPrecision) or (weight.boundary, weight.places) != (like.boundary, like.places):
        return weight
    assert weight.layer is not None
    return weight.upper.at_layer(weight.layer - weight.boundary) if is_upper else weight.lower.at_layer(weight.layer)
