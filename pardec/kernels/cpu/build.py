"""Compiles the C++ kernels at first use, for this processor and this jaxlib, and registers them with XLA."""

import concurrent.futures
import contextlib
import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib

from pardec.errors import UsageError
from pardec.system.folders import cache_folder, cpu_features
from pardec.system.storage import write_whole

SOURCES = Path(__file__).parent
OPERATIONS = (
    *("zeros", "lookup", "linear", "quantize", "attend", "store", "normalize", "rotate", "activate"),
    *("softmax", "mix_experts", "convolve", "delta_rule", "replay", "transpose", "nonzero", "outer", "attend_backward"),
)
FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "-ffp-contract=off", "-fPIC", "-pthread", "-fvisibility=hidden")
# Best first: the processor features that each form needs, and the flags that build it.
INSTRUCTION_SETS: dict[str, tuple[set[str], tuple[str, ...]]] = {
    "avx512": ({"AVX512F", "FMA3", "F16C"}, ("-mavx512f", "-mfma", "-mf16c")),
    "avx2": ({"AVX2", "FMA3", "F16C"}, ("-mavx2", "-mfma", "-mf16c")),
    "portable": (set(), ()),
}

log = logging.getLogger(__name__)


class BuildError(UsageError):
    """The kernels cannot be had on this machine."""


def supported_instruction_sets() -> list[str]:
    return [name for name, (needs, _) in INSTRUCTION_SETS.items() if needs <= cpu_features()]


def thread_count() -> int:
    """Returns `PARDEC_THREADS`, or else the cores that this process may use within a container's quota."""
    if chosen := os.environ.get("PARDEC_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise UsageError(f"PARDEC_THREADS must be a whole number from 1 to 1024, not {chosen!r}.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such file, or a quota of "max"
        return cores


@functools.cache
def register(instruction_set: str) -> ctypes.CDLL:
    """Makes the custom calls `pardec_<operation>_<instruction_set>` available to XLA."""
    threads = thread_count()
    flags = (*FLAGS, *INSTRUCTION_SETS[instruction_set][1])
    sources = sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")])
    recipe = [jaxlib.__version__, platform.machine(), platform.libc_ver(), flags, *(s.read_bytes() for s in sources)]
    name = f"{instruction_set}-{_digest(repr(recipe).encode())}"
    with contextlib.ExitStack() as stack:
        if (path := _kept(name)) is None:
            path = Path(stack.enter_context(_scratch_folder()), f"{name}.so")
            _compile(flags, path)
            path = _keep(name, path)
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"The CPU kernels do not load ({error}). Delete that file to rebuild them.") from None
    library.pardec_start(threads)
    for operation in OPERATIONS:
        handler = jax.ffi.pycapsule(getattr(library, f"pardec_{operation}"))
        jax.ffi.register_ffi_target(f"pardec_{operation}_{instruction_set}", handler, platform="cpu")
    return library


def custom_call(operation: str, instruction_set: str, results: Any, **options: Any) -> Callable[..., Any]:
    return jax.ffi.ffi_call(f"pardec_{operation}_{instruction_set}", results, **options)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _kept(name: str) -> Path | None:
    """A library's name ends in its checksum, since one that is cut off would crash the process."""
    folder = cache_folder("kernels", writable=False)
    for path in folder.glob(f"{name}-*.so") if folder else ():
        with contextlib.suppress(OSError):
            if path.stem.endswith(_digest(path.read_bytes())):
                return path
            path.unlink()
    return None


def _keep(name: str, built: Path) -> Path:
    """Returns the library's copy in the cache, or the library itself where none can be kept."""
    if (folder := cache_folder("kernels")) is None:
        return built
    content = built.read_bytes()
    path = folder / f"{name}-{_digest(content)}.so"
    try:
        write_whole(path, content)
    except OSError as error:
        log.warning("The kernels cannot be kept in %s (%s). Make room, or set PARDEC_CACHE.", folder, error.strerror)
        return built
    return path


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory()
    except OSError as error:
        raise BuildError(f"There is no place to build the CPU kernels ({error.strerror}). Set TMPDIR.") from None


def _compile(flags: tuple[str, ...], target: Path) -> None:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if words and shutil.which(words[0])), None)
    if compiler is None:
        raise BuildError(
            "No C++ compiler was found for the CPU kernels. Install one (`apt install g++`, "
            "`xcode-select --install`), or name it in CXX."
        )
    log.info("Building the CPU kernels; this happens once.")
    sources = sorted(SOURCES.glob("*.cc"))
    objects = [str(target.with_name(f"{source.stem}.o")) for source in sources]

    def run(*arguments: str) -> None:
        _run_compiler([*compiler, *flags, *arguments], target)

    def compile_one(source: Path, output: str) -> None:
        run("-isystem", jax.ffi.include_dir(), "-c", str(source), "-o", output)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(compile_one, sources, objects))
    run("-shared", *objects, "-o", str(target))


def _run_compiler(command: list[str], target: Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if not result.returncode:
        return
    if full := re.search("No space left|quota exceeded|File size limit|too large", result.stderr):
        raise BuildError(f"The CPU kernels cannot be built in {target.parent} ({full[0]}). Make room, or set TMPDIR.")
    reason = next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
    raise BuildError(f"{command[0]} could not build the CPU kernels ({reason}). Name a C++17 compiler in CXX.")
