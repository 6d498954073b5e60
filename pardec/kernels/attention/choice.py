"""Which attention runs: by name, or for `auto` by device and shape, with XLA as the fall-back."""

import concurrent.futures
import dataclasses
import functools
import importlib
import logging

import jax

from pardec.errors import UsageError, first_line, unknown
from pardec.kernels.attention import xla
from pardec.kernels.attention.cases import TOLERANCES, Kernel, Shape

ATTENTION_NAMES = ("auto", "xla", "pallas_tpu", "pallas_gpu", "mosaic_gpu")
HEAD_SIZES = range(64, 257)
SMALL_CACHE = 512  # up to which XLA has too little to read for a kernel to gain

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Attention:
    """A chosen attention kernel, and the conditions under which XLA runs in its place."""

    name: str = "xla"
    interpreted: bool = False
    tried_first: bool = False  # each shape is compiled and compared with XLA before it is trusted
    optional: bool = False  # what the kernel cannot do, or need not, goes to XLA
    picked: set[str] = dataclasses.field(default_factory=set, compare=False, init=False)  # so far, if optional

    def __str__(self) -> str:
        return " and ".join(sorted(self.picked)) or self.choices

    @property
    def choices(self) -> str:
        """Names what may run, whatever has run so far."""
        return f"{self.name} or xla" if self.optional else self.name + " (interpreted)" * self.interpreted

    def kernel(self, operation: str = "attend") -> Kernel:
        # On demand: no JAX has the back ends of both GPU kernels.
        module = importlib.import_module(f"pardec.kernels.attention.{self.name.removeprefix('pallas_')}")
        if module is xla or not hasattr(module, operation):
            return getattr(xla, operation)
        return functools.partial(getattr(module, operation), interpret=self.interpreted)

    def for_shape(self, shape: Shape, operation: str = "attend") -> Kernel:
        kernel = self.kernel(operation)
        plain = getattr(xla, operation)
        if kernel is plain:
            return plain
        if self.optional and shape.head_size not in HEAD_SIZES:
            reason = f"{self.name} is made for head sizes from 64 to 256, not {shape.head_size}"
        elif self.optional and shape.capacity <= SMALL_CACHE:
            reason = f"a cache of up to {SMALL_CACHE} tokens leaves {self.name} nothing to gain"
        else:
            reason = _fault(self, shape, operation) if self.tried_first else ""
        if self.optional:
            _announce(self.name, reason)
            self.picked.add("xla" if reason else self.name)
        elif reason:
            raise UsageError(f"{reason}. Use --attention auto or xla.")
        return plain if reason else kernel


def compute_capability(device: jax.Device) -> float:
    """Returns that of an NVIDIA GPU, and 0 for any other device."""
    try:
        return float(device.compute_capability)
    except (AttributeError, ValueError):
        return 0.0


def choose_attention(name: str, device: jax.Device) -> Attention | None:
    """Returns the named attention, or None for the back end's own."""
    if name not in ATTENTION_NAMES:
        raise unknown("attention", name, ATTENTION_NAMES)
    if name == "xla":
        return Attention()
    if name == "auto" and device.platform == "cpu":
        return None
    wanted = Attention(_usual(device) if name == "auto" else name)
    if obstacle := _obstacle(wanted, device):
        if name != "auto":
            raise UsageError(f"{obstacle}. Use --attention auto or xla.")
        _announce(wanted.name, obstacle)
        return Attention()
    if device.platform == "cpu":
        _say(f"Attention: {name}, interpreted on the CPU. That is for checking, and slow.")
        return dataclasses.replace(wanted, interpreted=True)
    return dataclasses.replace(wanted, tried_first=True, optional=name == "auto")


def _usual(device: jax.Device) -> str:
    if device.platform == "gpu" and compute_capability(device) >= 8 and _obstacle(Attention("pallas_gpu"), device):
        return "mosaic_gpu"
    return f"pallas_{device.platform}"


def _obstacle(attention: Attention, device: jax.Device) -> str | None:
    if device.platform != "cpu" and not attention.name.endswith(device.platform):
        return f"{attention.name} does not run on a {device.device_kind}"
    if device.platform == "gpu" and attention.name == "mosaic_gpu" and int(compute_capability(device)) != 9:
        return f"mosaic_gpu needs a Hopper GPU, which a {device.device_kind} is not"
    if device.platform == "gpu" and compute_capability(device) < 8:
        return f"pallas_gpu needs an NVIDIA GPU of compute capability 8.0 or more, which a {device.device_kind} is not"
    try:
        attention.kernel()
    except ImportError as error:
        return f"{attention.name} cannot be imported with this JAX ({error})"
    return None


@functools.cache
def _fault(attention: Attention, shape: Shape, operation: str) -> str:
    where = f"{'storing ' * (operation == 'store')}{shape.tokens} new tokens and a cache of {shape.capacity}"
    # Another thread is outside the trace that asks, and so can run programs.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            error = pool.submit(shape.error, attention.kernel(operation), operation).result()
        except Exception as failure:  # each compiler has errors of its own
            reason = first_line(failure)
            return f"{attention.name} fails for {where} ({type(failure).__name__}: {reason:.200})"
    return "" if error < TOLERANCES[shape.dtype] else f"{attention.name} is off by {error:.2g} for {where}"


def _announce(name: str, obstacle: str) -> None:
    _say(f"Attention: xla, because {obstacle}." if obstacle else f"Attention: {name}.")


@functools.cache
def _say(message: str) -> None:
    """Logs a message once, as a warning, because a notebook would not show less."""
    log.warning("%s", message)
