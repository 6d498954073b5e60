"""Which code a benchmark ran, and how much memory it took."""

import contextlib
import ctypes
import hashlib
import inspect
import re
import resource
import sys
from pathlib import Path

import jax

from pardec.core.strategy import Strategy


def source_digest(strategy: Strategy) -> str:
    """A mark of the modules loaded from a strategy's folder, so that an edited one does not resume an old run."""
    digest, loaded = (
        hashlib.sha256(),
        (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())),
    )
    files = sorted({Path(file).absolute() for file in loaded if isinstance(file, str)})
    for part in getattr(strategy, "drafters", (strategy,)):
        try:
            folder = Path(inspect.getfile(type(part))).resolve().parent
            for file in (file for file in files if file.parent.resolve() == folder):
                digest.update(file.read_bytes())
        except (OSError, TypeError):  # a notebook has no file, but keeps the source of each function
            for _, method in inspect.getmembers(type(part), inspect.isfunction):
                with contextlib.suppress(OSError):
                    digest.update(inspect.getsource(method).encode())
    return digest.hexdigest()[:8]


def reset_peak_memory() -> None:
    """Only Linux can; elsewhere the peak is that of the whole run so far."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or what the compiler and other contenders freed would count
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """Bytes: on an accelerator its own, and on a CPU the process's resident memory."""
    if peak := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        return peak
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
