"""The CPU back end: every operation is a call into the C++ beside this file.

Weights stay in their stored type, activations and sums are float32, and padding is skipped.
A token's result has the same bits at any width and batch size. There are no gradients.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.kernels.cpu import build
from pardec.kernels.cpu.packing import PANEL, in_huge_pages, pack_panels
from pardec.kernels.mesh import Axes
from pardec.kernels.operands import Matrix, Past, Rule, Tokens
from pardec.kernels.quantization import GROUP, group_bytes
from pardec.kernels.xla import Kernels

WIDEST_DENSE_MASK = 2048  # up to which a rule is written out, so that padding is skipped
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
# Both are x * sigmoid(slope * x + cubic * x^3).
_ACTIVATIONS = {"silu": (1.0, 0.0), "gelu": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}


def _optional(array: Array | None) -> Array | np.ndarray:
    return np.zeros(0, np.float32) if array is None else array


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
    instruction_set: str

    def __post_init__(self) -> None:
        build.register(self.instruction_set)

    @property
    def name(self) -> str:
        return self.instruction_set

    @property
    def has_equal_bits(self) -> bool:
        return self.attention is None

    @property
    def skips_padding(self) -> bool:
        return True

    def _call(self, operation: str, results: Any, **options: Any) -> Callable[..., Any]:
        return jax.ffi.ffi_call(f"pardec_{operation}_{self.instruction_set}", results, **options)

    def pack(self, weight: np.ndarray, split: Axes = ()) -> Array:
        return jax.device_put(pack_panels(weight), may_alias=True)

    def quantize(self, weight: Array, bits: int) -> Array:
        shape = (len(weight), math.ceil(weight.shape[1] / GROUP), PANEL * group_bytes(bits))
        codes = self._call("quantize", jax.ShapeDtypeStruct(shape, jnp.uint8))(weight)
        return jax.device_put(in_huge_pages(np.asarray(codes)), may_alias=True)

    def lookup(self, table: Array, ids: Array, width: int) -> Array:
        rows = jax.ShapeDtypeStruct((*ids.shape, width), table.dtype)
        return self._call("lookup", rows)(table, ids.astype(jnp.int32)).astype(jnp.float32)

    def linear(self, x: Array, matrices: Sequence[Matrix], live: Array, residual: Array | None = None) -> list[Array]:
        results = [jax.ShapeDtypeStruct((*x.shape[:-1], matrix.outputs), jnp.float32) for matrix in matrices]
        operands = [part for m in matrices for part in (m.weight, _optional(m.bias), _optional(residual))]
        return list(self._call("linear", results)(x, live, *operands))

    def normalize(
        self, x: Array, scale: Array, bias: Array | None, *, epsilon: float, offset: float, center: bool
    ) -> Array:
        call = self._call("normalize", x)
        return call(x, scale, _optional(bias), epsilon=np.float32(epsilon), offset=np.float32(offset), center=center)

    def rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        return self._call("rotate", x)(x, cos, sin)

    def activate(self, name: str, x: Array, factor: Array | None = None) -> Array:
        if name not in _ACTIVATIONS:
            return super().activate(name, x, factor)
        slope, cubic = _ACTIVATIONS[name]
        return self._call("activate", x)(x, _optional(factor), slope=np.float32(slope), cubic=np.float32(cubic))

    def attend(
        self, queries: Array, keys: Array, values: Array, new: Tokens, past: Past, *, scale: float, window: int | None
    ) -> Array:
        if self.attention is None and isinstance(new.mask, Rule) and queries.shape[1] <= WIDEST_DENSE_MASK:
            new = new._replace(mask=new.mask.sees(new.mask))
        if self.attention is not None or isinstance(new.mask, Rule):
            return super().attend(queries, keys, values, new, past, scale=scale, window=window)
        call = self._call("attend", queries)
        return call(queries, keys, values, *new, *past, scale=np.float32(scale), window=np.int32(window or 0))

    def store(self, caches: Sequence[Array], entries: Sequence[Array], slots: Array) -> list[Array]:
        in_place = {1 + index: index for index in range(len(caches))}
        return list(self._call("store", list(caches), input_output_aliases=in_place)(slots, *caches, *entries))
