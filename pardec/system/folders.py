"""Where compiled kernels and XLA programs are kept between runs."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from numpy._core._multiarray_umath import __cpu_features__

from pardec.system.notices import Notices

MIN_COMPILE_SECONDS = 0.1
CACHE_TROUBLE = re.compile(r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*?)(?:: '|$)")

_notices = Notices(__name__)
_config_lock = threading.RLock()  # or a thread might take another's settings for the user's, and restore those


def cpu_features() -> frozenset[str]:
    """Returns the instruction sets that this processor and its operating system support, in NumPy's names."""
    return frozenset(name for name, present in __cpu_features__.items() if present)


def cache_folder(name: str, writable: bool = True) -> Path | None:
    """Returns a folder under the user's cache, or None where there is none that can be used as asked."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("PARDEC_CACHE") or Path(home, "pardec"), name)
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # what lies here gets executed
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK if writable else os.R_OK) else None


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """Keeps on disk what is compiled within, and then restores JAX's config. The user's own cache takes precedence."""
    with contextlib.ExitStack() as stack:
        with _config_lock:
            if jax.config.values["jax_compilation_cache_dir"] is None and (folder := _programs_folder()):
                stack.callback(_configure_cache, None, jax.config.values["jax_persistent_cache_min_compile_time_secs"])
                _configure_cache(str(folder), MIN_COMPILE_SECONDS)
                stack.callback(setattr, warnings, "showwarning", warnings.showwarning)
                warnings.showwarning = functools.partial(_mend_or_show, folder, warnings.showwarning)
                warnings.filterwarnings("always", CACHE_TROUBLE.pattern)
        yield


@contextlib.contextmanager
def no_compilation_cache() -> Iterator[None]:
    """Compiles afresh: an executable that came from JAX's cache lacks its machine code when it is stored again."""
    names = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
    with _config_lock:
        folder, min_compile_seconds = (jax.config.values[name] for name in names)
        _configure_cache(None, min_compile_seconds)
        try:
            yield
        finally:
            _configure_cache(folder, min_compile_seconds)


def _mend_or_show(folder: Path, show: Callable[..., None], message: Warning | str, *where: Any, **more: Any) -> None:
    """JAX only warns of an entry that was cut off, and never replaces it. It warns before it compiles and writes."""
    if (found := CACHE_TROUBLE.match(str(message))) is None:
        show(message, *where, **more)
        return
    action, program, reason = found.groups()
    traceback = sys.exc_info()[2]  # the warning names the program, and only JAX's frame the entry
    entry = traceback.tb_frame.f_locals.get("cache_key", program) if traceback else program
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{entry}-*"):
            path.unlink()
    if action == "writing":
        warn_of_full_cache(folder, reason)


def executables_folder() -> Path | None:
    """Returns where whole executables are kept, unless the user has set up JAX's cache in another way."""
    folder = _programs_folder()
    is_ours = jax.config.values["jax_compilation_cache_dir"] in (None, str(folder))
    return folder if is_ours and jax.config.values["jax_enable_compilation_cache"] else None


def warn_of_full_cache(folder: Path, reason: str | None) -> None:
    if os.access(folder, os.W_OK):
        _notices.warn(f"Compiled programs cannot be kept in {folder} ({reason}). Make room, or set PARDEC_CACHE.")


def _programs_folder() -> Path | None:
    # Machines that share a home folder must not load each other's machine code.
    processor = hashlib.sha256(" ".join(sorted(cpu_features())).encode()).hexdigest()[:8]
    return cache_folder(f"xla-{processor}", writable=False)


def _configure_cache(folder: str | None, min_compile_seconds: float) -> None:
    with _config_lock:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", min_compile_seconds)
        reset_cache()  # JAX opens its cache once, and would keep it whatever the config says
