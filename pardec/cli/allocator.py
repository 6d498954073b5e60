"""Lets a training process keep the memory that it frees."""

import contextlib
import ctypes

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """XLA's CPU back end allocates gigabytes for each step, and glibc would have the system map and zero them anew.

    Only a command may do this, and before JAX starts its threads. Other C libraries are left as they are.
    """
    with contextlib.suppress(OSError, AttributeError):
        for setting, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(setting, value)
