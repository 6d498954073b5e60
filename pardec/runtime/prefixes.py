"""Keeps the keys and values of finished texts, so that a prompt which begins alike prefills only the rest."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from pardec.models.cache import Entries, KeyValueCache

DEFAULT_MEGABYTES = 256
SHORTEST = 8  # tokens; to prefill fewer costs next to nothing


class Prefix(NamedTuple):
    tokens: Int[np.ndarray, " n"]
    stacks: tuple[Entries, ...]  # with arrays of shape [L, n, G, D]

    def first(self, count: int) -> "Prefix":
        return Prefix(self.tokens[:count], jax.tree.map(lambda x: x[:, :count], self.stacks))

    def shared_with(self, tokens: Sequence[int] | np.ndarray) -> int:
        size = min(len(self.tokens), len(tokens))
        return int((self.tokens[:size] == tokens[:size]).cumprod().sum())

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.stacks))


class PrefixStore:
    """One model's texts, on the host. Beyond its bound, those that were used least recently go."""

    def __init__(self) -> None:
        self._prefixes: list[Prefix] = []
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(prefix.nbytes for prefix in self._prefixes)

    def longest(self, tokens: Sequence[int]) -> Prefix | None:
        """Returns the longest opening of these tokens that is known."""
        with self._lock:
            shared = [prefix.shared_with(tokens) for prefix in self._prefixes]
            if max(shared, default=0) < SHORTEST:
                return None
            best = len(shared) - 1 - int(np.argmax(shared[::-1]))
            found = self._prefixes.pop(best)
            self._prefixes.append(found)
            return found.first(shared[best])

    def add(self, tokens: Int[np.ndarray, " n"], cache: Any, row: int, bound: int) -> None:
        """Keeps as many of the tokens that a row of this cache begins with as fit into `bound` bytes."""
        if not cache.stacks or not all(isinstance(stack, KeyValueCache) for stack in cache.stacks):
            return
        token_bytes = sum(array.nbytes // (array.shape[1] * array.shape[3]) for array in jax.tree.leaves(cache.stacks))
        count = min(len(tokens), bound // token_bytes)
        with self._lock:
            if count < SHORTEST or any(prefix.shared_with(tokens) >= count for prefix in self._prefixes):
                return
            self._prefixes = [prefix for prefix in self._prefixes if prefix.shared_with(tokens) < len(prefix.tokens)]
            while self.nbytes + count * token_bytes > bound:
                del self._prefixes[0]
            stacks = jax.tree.map(lambda x: _copied(x, row, count), tuple(Entries(*stack) for stack in cache.stacks))
            self._prefixes.append(Prefix(np.array(tokens[:count]), stacks))


def in_chunks(prefixes: Sequence[Prefix | None], width: int) -> Iterator[tuple[Any, Bool[np.ndarray, "B T"]]]:
    """Yields the arguments of `joining.restore` for a batch whose rows begin with these prefixes."""
    lengths = np.array([len(prefix.tokens) if prefix else 0 for prefix in prefixes])
    known = {row: prefix.stacks for row, prefix in enumerate(prefixes) if prefix}

    for start in range(0, lengths.max(), width):

        def chunk(*arrays: np.ndarray, start: int = start) -> np.ndarray:
            batch = np.zeros((len(arrays[0]), len(prefixes), width, *arrays[0].shape[2:]), np.float32)
            for row, array in zip(known, arrays, strict=True):
                some = array[:, start : start + width]
                batch[:, row, : some.shape[1]] = some
            return batch

        yield jax.tree.map(chunk, *known.values()), start + np.arange(width) < lengths[:, None]


def _copied(array: Any, row: int, count: int) -> np.ndarray:
    is_visible = array.dtype == np.float32 and array.device.platform == "cpu"  # to NumPy, without a copy or a program
    source = np.from_dlpack(array) if is_visible else array
    return np.array(source[:, row][:, :, :count]).swapaxes(1, 2)
