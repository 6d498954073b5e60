"""Where compiled kernels and XLA programs are kept between runs."""

import hashlib
import os
from pathlib import Path

import jax
from numpy._core._multiarray_umath import __cpu_features__


def cpu_features() -> frozenset[str]:
    """The instruction sets that this processor and its operating system support, in NumPy's names."""
    return frozenset(name for name, present in __cpu_features__.items() if present)


def cache_folder(name: str) -> Path | None:
    """A folder under the user's cache, or None where that cannot be written."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("PARDEC_CACHE") or Path(home, "pardec"), name)
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # what lies here gets executed
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has already chosen a place for it."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Machines that share a home folder must not load each other's machine code.
    processor = hashlib.sha256(" ".join(sorted(cpu_features())).encode()).hexdigest()[:8]
    if folder := cache_folder(f"xla-{processor}"):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
