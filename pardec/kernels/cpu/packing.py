"""Lays a weight out as `linear.h` reads it, in memory that XLA adopts without a copy."""

import contextlib
import ctypes
import math
import mmap
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from pardec.errors import require_shapes
from pardec.kernels.blocks import StoredBlocks

PANEL = 32  # kPanel in linear.h
TYPES = ("bfloat16", "float16", "float32")  # WeightType in products.h
FORMS = ("packed", "4 bits", "8 bits", "Q4_0", "Q8_0", "Q5_0", "Q4_K", "Q6_K")  # kForms in products.cc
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


def pack_panels(
    library: ctypes.CDLL, read: Callable[[int], np.ndarray], layers: int
) -> Float[np.ndarray, "L panels padded_inputs PANEL"]:
    """Packs the matrices `read(0)` to `read(layers - 1)`, holding only one of them at a time."""
    weight = read(0)
    outputs, inputs = weight.shape
    packed = _arena.zeros((layers, math.ceil(outputs / PANEL), inputs + -inputs % RUN, PANEL), weight.dtype)
    for layer in range(layers):
        weight = read(layer) if layer else weight
        if weight.dtype != packed.dtype:  # float32 holds every type that a checkpoint may mix
            return pack_panels(library, lambda each: read(each).astype(np.float32), layers)
        require_shapes(weight=(weight, (outputs, inputs)))
        _call(library.pardec_pack, weight, packed[layer], outputs, inputs, weight.itemsize)
    return packed


def quantize_panels(
    library: ctypes.CDLL, stack: Float[np.ndarray, "L panels inputs PANEL"], bits: int, shape: tuple[int, ...]
) -> UInt8[np.ndarray, "L ..."]:
    """Returns the codes of a packed stack, with `shape` for each layer."""
    codes = _arena.zeros((len(stack), *shape), np.dtype(np.uint8))
    layers, panels, inputs, _ = stack.shape
    _call(library.pardec_quantize_panels, stack, codes, layers * panels, inputs, TYPES.index(stack.dtype.name), bits)
    return codes


def pack_block_panels(stored: StoredBlocks) -> UInt8[np.ndarray, "*layers panels blocks bytes"]:
    """Q4_0 and Q8_0 become the codes of `quantized.h` with float16 scales, and the others the planes of `blocks.h`."""
    *layers, outputs, blocks, size = stored.data.shape
    panels = _arena.zeros((*layers, math.ceil(outputs / PANEL), blocks, size * PANEL), np.dtype(np.uint8))
    for layer in np.ndindex(*layers):
        data = np.pad(stored.data[layer], ((0, -outputs % PANEL), (0, 0), (0, 0)))
        if stored.kind not in ("Q4_0", "Q8_0"):
            panels[layer] = _side_by_side(data, "u1")
            continue
        panels[layer][..., : 2 * PANEL] = _side_by_side(data[..., :2], "u2")
        panels[layer][..., 2 * PANEL :] = _side_by_side(_codes(np.ascontiguousarray(data[..., 2:])), "u4")
    return panels


def _codes(stored: UInt8[np.ndarray, "outputs blocks bytes"]) -> UInt8[np.ndarray, "outputs blocks bytes"]:
    """Bytes lose their sign. A word of nibbles gets four neighbours in its low ones, and the next four in the high."""
    if stored.shape[-1] == 32:
        return stored ^ 128
    words = stored.view(np.uint32)
    fours = np.concatenate([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], -1)
    return (fours[..., ::2] | fours[..., 1::2] << 4).view(np.uint8)


def _side_by_side(data: UInt8[np.ndarray, "outputs blocks bytes"], unit: str) -> UInt8[np.ndarray, "panels blocks ..."]:
    """Puts each unit of a block beside that of the panel's other outputs."""
    units = np.ascontiguousarray(data).view(unit)
    units = units.reshape(-1, PANEL, *units.shape[1:])
    return np.ascontiguousarray(units.transpose(0, 2, 3, 1)).view(np.uint8).reshape(len(units), data.shape[1], -1)


def _call(function: Any, source: np.ndarray, target: np.ndarray, *numbers: int) -> None:
    source = np.ascontiguousarray(source)
    function(ctypes.c_void_p(source.ctypes.data), ctypes.c_void_p(target.ctypes.data), *map(ctypes.c_int64, numbers))
