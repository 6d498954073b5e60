"""Lays a weight out as `linear.h` reads it, in memory that XLA adopts without a copy."""

import contextlib
import math
import mmap
import threading
from collections.abc import Callable

import numpy as np
from jaxtyping import ArrayLike, Float, UInt8

PANEL = 32  # kPanel in linear.h
RUN = 16  # kRun in linear.h


class _Arena:
    """Hands out zeroed arrays from large mappings. A mapping is freed with the last array in it.

    Most weights are too small to get huge pages on their own, and small pages slow a pass that reads them all.
    """

    MAPPING_BYTES = 32 << 20
    ALIGNMENT = 64

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._free):
                mapping = mmap.mmap(-1, max(size, self.MAPPING_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):  # only Linux has the advice
                    mapping.madvise(mmap.MADV_HUGEPAGE)
                self._free = np.frombuffer(mapping, np.uint8)
            taken = self._free[:size]
            self._free = self._free[size + -size % self.ALIGNMENT :]
        return taken.view(dtype).reshape(shape)


_arena = _Arena()


def pack_panels(read: Callable[[int], np.ndarray], layers: int) -> Float[np.ndarray, "L panels padded_inputs PANEL"]:
    """Packs the matrices `read(0)` to `read(layers - 1)`, holding only one of them at a time."""
    weight = read(0)
    outputs, inputs = weight.shape
    packed = _arena.zeros((layers, math.ceil(outputs / PANEL), inputs + -inputs % RUN, PANEL), weight.dtype)
    as_bits = f"u{weight.itemsize}"  # NumPy moves its own types much faster than bfloat16
    whole, rest = divmod(outputs, PANEL)
    for layer in range(layers):
        weight = read(layer) if layer else weight
        if weight.dtype != packed.dtype:  # float32 holds every type that a checkpoint may mix
            return pack_panels(lambda each: read(each).astype(np.float32), layers)
        source = weight.view(as_bits)
        target = packed[layer].view(as_bits)
        target[:whole, :inputs] = source[: whole * PANEL].reshape(whole, PANEL, inputs).swapaxes(1, 2)
        target[whole:, :inputs, :rest] = source[whole * PANEL :].T
    return packed


def in_huge_pages(
    read: Callable[[int], ArrayLike], layers: range, shape: tuple[int, ...]
) -> UInt8[np.ndarray, "L ..."]:
    """Stacks the bytes `read(layer)` of that shape, holding only one layer's at a time."""
    stack = _arena.zeros((len(layers), *shape), np.dtype(np.uint8))
    for target, layer in zip(stack, layers, strict=True):
        target[...] = read(layer)
    return stack
