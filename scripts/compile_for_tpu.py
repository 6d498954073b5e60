"""Compiles every strategy's loop for a TPU v5e-4 without one, and reports its memory and any copy of the cache.

pip install libtpu==0.0.42  # the release that suits JAX 0.10.2
python scripts/compile_for_tpu.py --architecture Llama-3-8B --mesh model=4

libtpu would ask a cloud metadata address about its host. So this runs only in a network namespace without
interfaces, which it enters by itself through `unshare`. It exits with 1 for a copied cache or too little memory.
"""

import dataclasses
import importlib.util
import os
import shutil
import socket
import subprocess
import sys

ISOLATION = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
TOPOLOGY = "v5e:2x2"
CHIP_BYTES = 15.75 * 2**30


def isolate() -> None:
    """Returns only in a process that can reach no network. JAX must not be imported before."""
    os.environ.update(ISOLATION)
    if {name for _, name in socket.if_nameindex()} <= {"lo"}:
        return
    if shutil.which("unshare") and not os.environ.get("PARDEC_UNSHARED"):
        for unshare in (["unshare", "-n"], ["unshare", "-rn"]):
            if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode == 0:
                os.execvpe(unshare[0], [*unshare, sys.executable, *sys.argv], os.environ | {"PARDEC_UNSHARED": "1"})
    sys.exit("error: Cannot leave the network. Run this on Linux where `unshare -n` works, or with `--network none`.")


if __name__ == "__main__":
    isolate()

from absl import flags  # noqa: E402
from jax.experimental import topologies  # noqa: E402

from pardec.cli.command import run_command  # noqa: E402
from pardec.errors import UsageError  # noqa: E402
from pardec.evaluation import compiling, lowering, training_memory  # noqa: E402
from pardec.kernels.attention.choice import Attention  # noqa: E402
from pardec.kernels.mesh import make_mesh  # noqa: E402
from pardec.kernels.target import as_if_on  # noqa: E402
from pardec.kernels.xla import Kernels  # noqa: E402
from pardec.runtime.settings import Settings  # noqa: E402

FLAGS = flags.FLAGS
flags.DEFINE_enum("architecture", "Llama-3-8B", lowering.ARCHITECTURES, "Whose sizes the model has.")
flags.DEFINE_integer("layers", None, "Keep only this many layers, which is quicker.", lower_bound=1)
flags.DEFINE_string("mesh", "model=4", "data=N,model=M over the four chips.")
flags.DEFINE_enum("attention", "pallas_tpu", ["pallas_tpu", "xla"], "The attention to compile.")
flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "Of the cache and the products.")
flags.DEFINE_integer("batch_size", 1, "Rows.", lower_bound=1)
flags.DEFINE_integer("capacity", 8192, "Slots of the cache.", lower_bound=2)
flags.DEFINE_float("temperature", 0.0, "0 is greedy.")
flags.DEFINE_multi_string("strategy", [], "By default every one, with its options for an accelerator.")
flags.DEFINE_list("configs", [], "In place of the strategies, report the memory of these configs' :accelerator.")


def main() -> int:
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError("libtpu is not installed. Install the release that your JAX names in its `tpu` extra.")
    config = lowering.architecture(FLAGS.architecture, FLAGS.layers)
    devices = topologies.get_topology_desc(TOPOLOGY, "tpu").devices
    mesh = make_mesh(FLAGS.mesh, config.kv_heads, devices)
    kernels = Kernels(dtype=FLAGS.dtype, attention=Attention(FLAGS.attention), mesh=mesh)
    with as_if_on("tpu"):
        if FLAGS.configs:
            one_chip = dataclasses.replace(kernels, mesh=make_mesh("model=1", 1, devices[:1]))
            return int(not training_memory.report_configs(FLAGS.configs, one_chip, CHIP_BYTES))
        strategies = lowering.accelerator_strategies(FLAGS.strategy)
        sizes = FLAGS.batch_size, FLAGS.capacity, Settings(temperature=FLAGS.temperature), CHIP_BYTES
        return int(not compiling.report_loops(config, kernels, strategies, *sizes))


if __name__ == "__main__":
    run_command(main)
