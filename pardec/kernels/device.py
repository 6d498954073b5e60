"""The processor or accelerator, in words."""

import contextlib
import platform
import re
from pathlib import Path

import jax

from pardec.kernels.cpu.build import thread_count


def describe_device() -> str:
    if jax.default_backend() != "cpu":
        return jax.local_devices()[0].device_kind
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        if "model name" in fields:  # clouds give processors of several generations one name
            name = f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return f"{name}, {thread_count()} threads"
