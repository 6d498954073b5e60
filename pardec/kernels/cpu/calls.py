"""The CPU back end: every operation is a call into the C++ beside this file.

Weights stay in their stored type, activations and sums are float32, and padding is skipped. With the
dtype bfloat16, the operands of the products are rounded to that.
A token's result has the same bits at any width and batch size. A weight that is a plain array is multiplied by
XLA. Gradients flow through packed weights at the kernels' speed, and are XLA's elsewhere.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.errors import UsageError
from pardec.kernels.blocks import StoredBlocks
from pardec.kernels.cpu import build
from pardec.kernels.cpu.linear import (
    ACTIVATIONS,
    SIGMOIDS,
    Products,
    Term,
    activation_attributes,
    form_of,
    optional,
    stack_and_layer,
)
from pardec.kernels.cpu.packing import PANEL, pack_block_panels, pack_panels, quantize_panels
from pardec.kernels.experts import GatedUnit, Routes
from pardec.kernels.formats import Formatted, Packed, PackedBlocks, PackedQuantized, Weight
from pardec.kernels.mesh import Axes
from pardec.kernels.operands import Matrix, Past, Rule, Tokens, dense
from pardec.kernels.quantization import GROUP, group_bytes
from pardec.kernels.recurrence import Writes
from pardec.kernels.xla import Kernels

WIDEST_DENSE_MASK = 2048  # up to which a rule is written out, so that padding is skipped
MANY_ZEROS = 1 << 20
_ALL_ASK = np.zeros(0, np.int32)  # in place of the chosen tokens


def _with_gradient_of(reference: Callable[..., Any], call: Callable[..., Any], *operands: Any) -> Any:
    """Returns `call(*operands)`. Under differentiation, which a custom call lacks, `reference` runs in its place."""
    function = jax.custom_jvp(call)
    function.defjvp(functools.partial(jax.jvp, reference))
    return function(*operands)


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
    """The C++ kernels, as built for one of `build.INSTRUCTION_SETS`."""

    instruction_set: str

    def __post_init__(self) -> None:
        build.register(self.instruction_set)

    @property
    def name(self) -> str:
        return self.instruction_set

    @property
    def cache_dtype(self) -> str:
        return "float32"

    @property
    def has_equal_bits(self) -> bool:
        return self.attention is None

    @property
    def skips_padding(self) -> bool:
        return True

    @property
    def reads_stacks_in_place(self) -> bool:
        return True

    def _call(self, operation: str, results: Any, **options: Any) -> Callable[..., Any]:
        return build.custom_call(operation, self.instruction_set, results, **options)

    def pack(self, weight: np.ndarray, split: Axes = ()) -> Packed:
        panels = self._panels(lambda _: weight, 1)[0]
        return Packed(panels=jax.device_put(panels, may_alias=True), shape=(weight.shape[0], weight.shape[1]))

    def pack_stack(self, read: Callable[[int], np.ndarray], layers: int, split: Axes = ()) -> Packed:
        first = read(0)
        panels = self._panels(lambda layer: read(layer) if layer else first, layers)
        return Packed(panels=jax.device_put(panels, may_alias=True), shape=(first.shape[0], first.shape[1]))

    def pack_blocks(self, stored: StoredBlocks, split: Axes = ()) -> PackedBlocks:
        codes = jax.device_put(pack_block_panels(stored), may_alias=True)
        return PackedBlocks(codes=codes, kind=stored.kind, shape=stored.shape)

    def _panels(self, read: Callable[[int], np.ndarray], layers: int) -> np.ndarray:
        def rounded(layer: int) -> np.ndarray:
            return read(layer).astype(jnp.bfloat16, copy=False)

        return pack_panels(build.register(self.instruction_set), rounded if self.dtype == "bfloat16" else read, layers)

    def quantize(self, weight: Weight, bits: int, layers: range | None = None) -> Formatted:
        if not isinstance(weight, Packed):
            return super().quantize(weight, bits, layers)
        panels, inputs = weight.panels.shape[-3:-1]
        shape = (panels, math.ceil(inputs / GROUP), PANEL * group_bytes(bits))
        call = self._call("quantize", jax.ShapeDtypeStruct(shape, jnp.uint8))

        def of_layer(layer: Any) -> Array:
            return call(weight.panels, layer, bits=np.int32(bits))

        wanted = range(1) if layers is None else layers
        codes: Any
        if isinstance(jax.device_put(weight.panels, may_alias=True), jax.core.Tracer):  # also a constant in a trace
            codes = jax.lax.map(of_layer, jnp.arange(wanted.start, wanted.stop))
        else:
            stack = np.asarray(weight.panels).reshape(-1, *weight.panels.shape[-3:])[wanted.start : wanted.stop]
            codes = quantize_panels(build.register(self.instruction_set), stack, bits, shape)
        codes = jax.device_put(codes[0] if layers is None else codes, may_alias=True)
        return PackedQuantized(codes=codes, bits=bits, shape=weight.shape)

    def untouched(self, zeros: Sequence[Array]) -> Sequence[Array]:
        if zeros[0].size < MANY_ZEROS:
            return zeros
        return self._call("zeros", [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in zeros])()

    def lookup(self, table: Weight, ids: Array) -> Array:
        if not isinstance(table, Packed):
            return super().lookup(table, ids)
        rows = jax.ShapeDtypeStruct((*ids.shape, table.shape[1]), table.panels.dtype)
        return self._call("lookup", rows)(table.panels, ids.astype(jnp.int32)).astype(jnp.float32)

    def _multiplies(self, weight: Weight) -> bool:
        return form_of(weight) is not None

    def _activated(self, name: str, x: Array, matrices: Sequence[Matrix], live: Array) -> Array:
        """A unit is one call with its activation, so that no product passes from one core to another."""
        kinds = {(form_of(each.weight), jax.tree.leaves(each.weight)[-1].dtype, each.outputs) for each in matrices}
        if not (self._multiplies(matrices[0].weight) and len(kinds) == 1 and name in ACTIVATIONS):
            return super()._activated(name, x, matrices, live)
        return self._products(x, matrices, live, None, name)[0]

    def _linear(self, x: Array, matrices: Sequence[Matrix], live: Array, residual: Array | None) -> list[Array]:
        is_own = [self._multiplies(matrix.weight) for matrix in matrices]
        if not any(is_own):
            return super()._linear(x, matrices, live, residual)
        if not all(is_own):
            return [self._linear(x, [matrix], live, residual)[0] for matrix in matrices]
        return self._products(x, matrices, live, residual)

    def _products(
        self, x: Array, matrices: Sequence[Matrix], live: Array, residual: Array | None, activation: str | None = None
    ) -> list[Array]:
        adapters = [matrix.low_rank for matrix in matrices if matrix.low_rank]
        gated = live if not adapters or adapters[0].gate is None else live & adapters[0].gate  # they all have one gate
        narrowed = iter(self._linear(x, [Matrix(down, None, down.shape[0]) for down, *_ in adapters], gated, None))
        terms = []
        for weight, bias, outputs, low_rank in matrices:
            added = residual
            if low_rank is not None:
                up = Matrix(low_rank.up, None, outputs)
                (added,) = self._linear(next(narrowed), [up], gated if residual is None else live, residual)
            terms.append(Term(weight, bias, added))
        products = Products(self.instruction_set, self.dtype, tuple(each.outputs for each in matrices), activation)
        return products(x, terms, live)

    def normalize(
        self, x: Array, scale: Array, bias: Array | None, *, epsilon: float, offset: float, center: bool
    ) -> Array:
        def call(x: Array, scale: Array, bias: Array | None) -> Array:
            options = {"epsilon": np.float32(epsilon), "offset": np.float32(offset), "center": center}
            return self._call("normalize", x)(x, scale, optional(bias), **options)

        reference = functools.partial(super().normalize, epsilon=epsilon, offset=offset, center=center)
        return _with_gradient_of(reference, call, x, scale, bias)

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        return _with_gradient_of(super().rotate, lambda x, cos, sin: self._call("rotate", x)(x, cos, sin), x, cos, sin)

    def activate(self, name: str, x: Array, factor: Array | None = None) -> Array:
        reference = functools.partial(super().activate, name)
        if name not in ACTIVATIONS:
            return reference(x, factor)

        def call(x: Array, factor: Array | None) -> Array:
            return self._call("activate", x)(x, optional(factor), **activation_attributes(name))

        return _with_gradient_of(reference, call, x, factor)

    def _mix_experts(self, x: Array, matrices: Sequence[Matrix], routes: Routes, unit: GatedUnit) -> Array:
        if any(form_of(matrix.weight) is None for matrix in matrices):
            return super()._mix_experts(x, matrices, routes, unit)
        count = matrices[2].outputs // x.shape[-1]
        if unit.activation not in SIGMOIDS or any(matrix.outputs % (count * PANEL) for matrix in matrices):
            raise UsageError(
                f"The CPU kernels take experts whose sizes are multiples of {PANEL}, with SiLU or GELU's tanh form. "
                "Use --kernels xla."
            )
        slope, cubic = SIGMOIDS[unit.activation]
        numbers = {"slope": slope * unit.sharpness, "cubic": cubic * unit.sharpness**3}
        numbers |= {"limit": unit.limit, "offset": unit.offset}
        return self._call("mix_experts", x)(
            x,
            *routes,
            *(operand for matrix in matrices for operand in (*stack_and_layer(matrix.weight), optional(matrix.bias))),
            forms=np.array([form_of(matrix.weight) for matrix in matrices], np.int32),
            count=np.int32(count),
            rounds=self.dtype == "bfloat16",
            **{name: np.float32(number) for name, number in numbers.items()},
        )

    def softmax(self, x: Array) -> Array:
        return _with_gradient_of(super().softmax, self._call("softmax", x), x)

    def convolve(self, inputs: Array, sources: Array, weight: Array) -> Array:
        result = jax.ShapeDtypeStruct((*sources.shape[:2], inputs.shape[2]), jnp.float32)
        return _with_gradient_of(super().convolve, self._call("convolve", result), inputs, sources, weight)

    def delta_rule(
        self, queries: Array, wanted: Writes, rates: Array, mask: Array, states: Array, layer: Array
    ) -> tuple[Array, Array]:
        def call(*operands: Any) -> Any:
            return tuple(self._call("delta_rule", [operands[1].values] * 2)(*jax.tree.leaves(operands)))

        return _with_gradient_of(super().delta_rule, call, queries, wanted, rates, mask, states, layer)

    def replay(self, states: Array, writes: Writes, kept: Array) -> Array:
        return self._call("replay", states, input_output_aliases={0: 0})(states, *writes, kept)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        new: Tokens,
        past: Past,
        *,
        scale: float,
        window: int | None,
        sinks: Array | None = None,
        bias: Array | None = None,
    ) -> Array:
        xla_attend = functools.partial(super().attend, scale=scale, window=window)

        def reference(*operands: Any) -> Array:
            return xla_attend(*operands[:-1], **operands[-1])

        extras = {"sinks": sinks, "bias": bias}
        if self.attention is None and queries.shape[1] <= WIDEST_DENSE_MASK:
            new = new._replace(mask=dense(new.mask))
        if self.attention is not None or isinstance(new.mask, Rule):
            return reference(queries, keys, values, new, past, extras)

        def call(queries: Array, keys: Array, values: Array, new: Tokens, past: Past, extras: Any) -> Array:
            return self._attend(queries, keys, values, new, past, _ALL_ASK, scale=scale, window=window, **extras)

        past = past._replace(layer=jnp.asarray(past.layer, jnp.int32))
        return _with_gradient_of(reference, call, queries, keys, values, new, past, extras)

    def attend_to_source(
        self, queries: Array, positions: Array, live: Array, source: Past, *, scale: float, bias: Array | None = None
    ) -> Array:
        xla_attend = functools.partial(super().attend_to_source, scale=scale)

        def reference(*operands: Any) -> Array:
            return xla_attend(*operands[:-1], bias=operands[-1])

        def call(queries: Array, positions: Array, live: Array, source: Past, bias: Array | None) -> Array:
            none: Any = optional(None)
            new = Tokens(positions, live)
            return self._attend(queries, none, none, new, source, _ALL_ASK, scale=scale, window=None, bias=bias)

        source = source._replace(layer=jnp.asarray(source.layer, jnp.int32))
        return _with_gradient_of(reference, call, queries, positions, live, source, bias)

    def attend_chosen(
        self, queries: Array, keys: Array, values: Array, new: Tokens, past: Past, chosen: Array, **options: Any
    ) -> Array:
        attend = self._attend if self.attention is None else super().attend_chosen
        return attend(queries, keys, values, new, past, chosen.astype(jnp.int32), **options)

    def _attend(
        self, queries: Array, keys: Array, values: Array, new: Tokens, past: Past, chosen: Any, **options: Any
    ) -> Array:
        shared: Any = np.zeros(0, np.int32) if past.shared is None else past.shared
        past = past._replace(layer=jnp.asarray(past.layer, jnp.int32), shared=shared)
        attributes = {"scale": np.float32(options["scale"]), "window": np.int32(options["window"] or 0)}
        extras = [optional(options.get(name)) for name in ("sinks", "bias")]
        return self._call("attend", queries)(queries, keys, values, *new, *past, chosen, *extras, **attributes)

    def store(self, caches: Sequence[Array], entries: Sequence[Array], slots: Array) -> list[Array]:
        in_place = {1 + index: index for index in range(len(caches))}
        return list(self._call("store", list(caches), input_output_aliases=in_place)(slots, *caches, *entries))
