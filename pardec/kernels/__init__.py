"""The transformer's operations on each back end, and the choice between them."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from pardec.errors import UsageError, unknown
from pardec.kernels.attention.choice import choose_attention, compute_capability
from pardec.kernels.cpu import build
from pardec.kernels.cpu.calls import CpuKernels
from pardec.kernels.xla import Kernels

KERNEL_NAMES = ("auto", "xla", *build.INSTRUCTION_SETS)
DTYPE_NAMES = ("auto", "float32", "bfloat16", "float16")

log = logging.getLogger(__name__)


def choose_dtype(name: str, device: jax.Device) -> str:
    """Returns the named type. `auto` is the 16-bit type that the device multiplies in, or else float32."""
    if name not in DTYPE_NAMES:
        raise unknown("dtype", name, DTYPE_NAMES)
    if name != "auto":
        return name
    if device.platform == "tpu" or compute_capability(device) >= 8:
        return "bfloat16"
    return "float16" if compute_capability(device) >= 7 else "float32"


@functools.cache
def choose_kernels(
    name: str = "auto", attention: str = "auto", dtype: str = "auto", mesh: Mesh | None = None
) -> Kernels:
    """Returns the named back end. `auto` is the best one that works here; it says once if that costs something."""
    if name not in KERNEL_NAMES:
        raise unknown("kernels", name, KERNEL_NAMES)
    device = jax.local_devices()[0]
    plain = Kernels(dtype=choose_dtype(dtype, device), attention=choose_attention(attention, device), mesh=mesh)
    usable = build.supported_instruction_sets() if device.platform == "cpu" else []
    if name == "xla" or (name == "auto" and not usable):
        return plain
    if name not in ("auto", *usable):
        raise UsageError(f"The {name} kernels do not run on this device. Choices: {', '.join([*usable, 'xla'])}.")
    if mesh is not None or plain.dtype == "float16":
        limit = "have no float16" if mesh is None else "run on one device"
        if name != "auto":
            raise UsageError(f"The {name} kernels {limit}. Use --kernels xla.")
        log.warning("The CPU kernels %s, so this runs on plain XLA, which is several times slower.", limit)
        return plain
    try:
        return CpuKernels(usable[0] if name == "auto" else name, dtype=plain.dtype, attention=plain.attention)
    except build.BuildError as error:
        if name != "auto":
            raise
        log.warning(
            "%s Until then pardec runs on plain XLA: several times slower, with float32 weights in memory, "
            "and with rounding that depends on the width of a pass.",
            error,
        )
        return plain


def spell_backend(described: Mapping[str, Any]) -> str:
    """Puts the result of `Kernels.describe` into words."""
    words = [f"{described['kernels']} kernels"]
    if described["attention"] != described["kernels"]:
        words.append(f"{described['attention']} attention")
    words.append(described["dtype"])
    if described["mesh"]:
        words.append(f"mesh {described['mesh']}")
    return ", ".join(words)
