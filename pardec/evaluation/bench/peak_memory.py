"""Measures the most memory that a contender's turn takes."""

import contextlib
import ctypes
import re
import resource
import sys
from pathlib import Path

import jax


def reset_peak_memory() -> None:
    """Starts a new peak of the process's memory. Only Linux can; elsewhere it is that of the whole run so far."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or what the compiler and other contenders freed would count
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """Returns the peak in bytes: of an accelerator's memory, or on a CPU of the process's resident memory."""
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        return peak
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
