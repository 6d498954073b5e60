"""The transformer's operations on each back end, and the choice between them."""

import functools
import logging

import jax

from pardec.errors import UsageError, unknown
from pardec.kernels.cpu import build
from pardec.kernels.cpu.calls import CpuKernels
from pardec.kernels.xla import Kernels

KERNEL_NAMES = ("auto", "xla", *build.INSTRUCTION_SETS)

log = logging.getLogger(__name__)


@functools.cache
def choose_kernels(name: str = "auto") -> Kernels:
    """The named back end. `auto` is the best one that works here; it says once if that costs something."""
    if name not in KERNEL_NAMES:
        raise unknown("kernels", name, KERNEL_NAMES)
    usable = build.supported_instruction_sets() if jax.default_backend() == "cpu" else []
    if name == "xla" or (name == "auto" and not usable):
        return Kernels()
    if name != "auto":
        if name not in usable:
            raise UsageError(f"The {name} kernels do not run on this device. Choices: {', '.join([*usable, 'xla'])}.")
        return CpuKernels(name)
    try:
        return CpuKernels(usable[0])
    except build.BuildError as error:
        log.warning(
            "%s Until then pardec runs on plain XLA: several times slower, with float32 weights in memory, "
            "and with rounding that depends on the width of a pass.",
            error,
        )
        return Kernels()
