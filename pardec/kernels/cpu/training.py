"""The CPU kernels for training, which also take the weights that are learnt, and attention's backward pass."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from pardec.kernels.attention.blocks import near
from pardec.kernels.cpu.calls import WIDEST_DENSE_MASK, CpuKernels
from pardec.kernels.formats import Weight, is_formatted
from pardec.kernels.operands import Past, Tokens, dense
from pardec.kernels.xla import Kernels


@dataclasses.dataclass(frozen=True)
class TrainingKernels(CpuKernels):
    """Unlike XLA's, their gradients are of the first order and in reverse mode only."""

    def _multiplies(self, weight: Weight) -> bool:
        return not is_formatted(weight) or super()._multiplies(weight)

    def normalize(self, x: Array, scale: Array, bias: Array | None, **options: Any) -> Array:
        return jax.checkpoint(functools.partial(Kernels().normalize, **options), prevent_cse=False)(x, scale, bias)

    def attend(self, queries: Array, keys: Array, values: Array, new: Tokens, past: Past, **options: Any) -> Array:
        has_extras = options.get("sinks") is not None or options.get("bias") is not None
        if has_extras or past.positions.size or queries.shape[1] > WIDEST_DENSE_MASK:
            return super().attend(queries, keys, values, new, past, **options)
        mask = dense(new.mask) & near(new.positions[:, :, None], new.positions[:, None], options["window"])
        return _attend(self, options["scale"], (queries, keys, values), new._replace(mask=mask), past)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernels: CpuKernels, scale: float, heads: Sequence[Array], new: Tokens, past: Past) -> Array:
    queries, keys, values = heads
    return CpuKernels.attend(kernels, queries, keys, values, new, past, scale=scale, window=None)


def _forward(kernels: CpuKernels, scale: float, heads: Sequence[Array], new: Tokens, past: Past) -> tuple[Array, Any]:
    return _attend(kernels, scale, heads, new, past), (heads, new.mask)


def _backward(kernels: CpuKernels, scale: float, residuals: Any, cotangent: Array) -> Any:
    (queries, keys, values), mask = residuals
    call = kernels._call("attend_backward", [queries] * 3)
    for_queries, *by_head = call(queries, keys, values, mask, cotangent, scale=np.float32(scale))
    for_keys, for_values = (each.reshape(*keys.shape[:3], -1, keys.shape[3]).sum(3) for each in by_head)
    return (for_queries, for_keys, for_values), None, None


_attend.defvjp(_forward, _backward)


def kernels_for_training(decoding: Kernels) -> Kernels:
    """Returns the back end that differentiates fastest where that one decodes."""
    if isinstance(decoding, CpuKernels):
        return TrainingKernels(decoding.instruction_set, dtype=decoding.dtype)
    return Kernels(dtype=decoding.dtype, mesh=decoding.mesh)
