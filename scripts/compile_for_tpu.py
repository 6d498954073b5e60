"""Compiles every strategy's loop for a TPU v5e-4 without one, and reports its memory and any copy of the cache.

pip install libtpu==0.0.42  # the release that suits JAX 0.10.2
python scripts/compile_for_tpu.py --architecture Llama-3-8B --mesh model=4

libtpu would ask a cloud metadata address about its host. So this runs only in a network namespace without
interfaces, which it enters by itself through `unshare`. It exits with 1 for a copied cache or too little memory.
"""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time

ISOLATION = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
TOPOLOGY = "v5e:2x2"
CHIP_BYTES = 16 << 30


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
from pardec.evaluation import lowering  # noqa: E402
from pardec.kernels.attention.choice import Attention  # noqa: E402
from pardec.kernels.mesh import make_mesh, padded_batch  # noqa: E402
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


def main() -> int:
    if importlib.util.find_spec("libtpu") is None:
        raise UsageError("libtpu is not installed. Install the release that your JAX names in its `tpu` extra.")
    config = lowering.architecture(FLAGS.architecture, FLAGS.layers)
    mesh = make_mesh(FLAGS.mesh, config.kv_heads, topologies.get_topology_desc(TOPOLOGY, "tpu").devices)
    assert mesh is not None
    kernels = Kernels(dtype=FLAGS.dtype, attention=Attention(FLAGS.attention), mesh=mesh)
    size = padded_batch(mesh, FLAGS.batch_size)
    settings = Settings(temperature=FLAGS.temperature)
    cache_per_chip = lowering.cache_shape(config, kernels, size, FLAGS.capacity)

    failed = False
    print("| strategy | program | arguments (GiB a chip) | temporaries | in all | cache copies | compile (s) |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for strategy in lowering.accelerator_strategies(FLAGS.strategy):
        for name, traced in lowering.trace_loop(config, kernels, strategy, size, FLAGS.capacity, settings).items():
            began = time.perf_counter()
            program = traced.lower().compile()
            memory = program.memory_analysis()
            copies = lowering.copies(program.as_text() or "", cache_per_chip)
            assert memory is not None
            held = memory.argument_size_in_bytes, memory.temp_size_in_bytes
            total = sum(held) + memory.output_size_in_bytes - memory.alias_size_in_bytes
            sizes = " | ".join(f"{size / 2**30:.2f}" for size in (*held, total))
            print(
                f"| {strategy.name} | {name} | {sizes} | {len(copies)} | {time.perf_counter() - began:.0f} |",
                flush=True,
            )
            for copy in copies[:3]:
                print(f"copy in {name}: {copy}", file=sys.stderr)
            failed |= bool(copies) or total > CHIP_BYTES
    return int(failed)


if __name__ == "__main__":
    run_command(main)
