"""What a benchmark ran on, and how much memory it took."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import inspect
import platform
import re
import resource
import sys
from pathlib import Path

import jax

from pardec.engine.strategy import Strategy
from pardec.kernels.cpu.build import thread_count
from pardec.strategies.registry import BUILT_IN


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("pardec", "jax", "jaxlib", "flax", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def device() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        if "model name" in fields:  # clouds give processors of several generations one name
            name = f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return f"{name}, {thread_count()} threads"


def source_digest(strategy: Strategy) -> str:
    """A mark of the files that define a user's strategy, so that an edited one does not resume an old run."""
    digest, parts = hashlib.sha256(), getattr(strategy, "drafters", (strategy,))
    own = [type(part) for part in parts if part.name not in BUILT_IN]
    for cls in own:
        with contextlib.suppress(OSError, TypeError):  # defined in a notebook
            digest.update(Path(inspect.getfile(cls)).read_bytes())
    return f" (source {digest.hexdigest()[:8]})" if own else ""


def reset_peak_memory() -> None:
    """Only Linux can; elsewhere the peak is that of the whole run so far."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or what the compiler and other contenders freed would count
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """Bytes: on an accelerator its own, and on a CPU the process's resident memory."""
    if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        return peak
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
