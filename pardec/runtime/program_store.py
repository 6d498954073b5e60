"""Keeps compiled programs, and releases the least recently used before the process runs out of memory mappings."""

import collections
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import jax

MAX_PROGRAMS = 256  # in a process, over all models
# On a CPU a program holds up to some thousand mappings, and XLA crashes when Linux refuses one more.
MAPPINGS_SHARE = 0.6

_lock = threading.RLock()
_by_last_use: collections.OrderedDict[tuple[weakref.ref["ProgramStore"], Hashable], None] = collections.OrderedDict()


class ProgramStore:
    """One model's programs. They go with it."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self._programs)

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._programs.values()))

    def get(self, key: Hashable, compile: Callable[[], Any]) -> Any:
        program = self._programs.get(key)
        if program is None:
            _make_room()
            program = compile()
        with _lock:
            self._programs[key] = program
            _by_last_use[weakref.ref(self), key] = None
            _by_last_use.move_to_end((weakref.ref(self), key))
        return program

    def release(self, key: Hashable) -> None:
        self._programs.pop(key, None)


def _make_room() -> None:
    with _lock:
        for entry in [entry for entry in _by_last_use if entry[0]() is None]:
            del _by_last_use[entry]
        is_crowded = _share_of_mappings() > MAPPINGS_SHARE
        for _ in range(len(_by_last_use) // 2 if is_crowded else len(_by_last_use) + 1 - MAX_PROGRAMS):
            (owner, key), _ = _by_last_use.popitem(last=False)
            if (store := owner()) is not None:
                store.release(key)
    if is_crowded:
        jax.clear_caches()  # which hold on to them too
        gc.collect()


def _share_of_mappings() -> float:
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n") / int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:  # only Linux has this limit
        return 0
