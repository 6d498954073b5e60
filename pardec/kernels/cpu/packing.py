"""Lays a weight out as `linear.h` reads it, in memory that XLA adopts without a copy."""

import contextlib
import math
import mmap
import threading

import numpy as np
from jaxtyping import Float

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
            taken, self._free = self._free[:size], self._free[size + -size % self.ALIGNMENT :]
        return taken.view(dtype).reshape(shape)


_arena = _Arena()


def pack_panels(weight: Float[np.ndarray, "outputs inputs"]) -> Float[np.ndarray, "panels padded_inputs PANEL"]:
    outputs, inputs = weight.shape
    packed = _arena.zeros((math.ceil(outputs / PANEL), inputs + -inputs % RUN, PANEL), weight.dtype)
    as_bits = f"u{weight.itemsize}"  # NumPy moves its own types much faster than bfloat16
    source, target = weight.view(as_bits), packed.view(as_bits)
    whole, rest = divmod(outputs, PANEL)
    target[:whole, :inputs] = source[: whole * PANEL].reshape(whole, PANEL, inputs).swapaxes(1, 2)
    target[whole:, :inputs, :rest] = source[whole * PANEL :].T
    return packed


def in_huge_pages(values: np.ndarray) -> np.ndarray:
    moved = _arena.zeros(values.shape, values.dtype)
    moved[...] = values
    return moved
