"""Compiles every strategy's loop for a GPU without one, and reports its memory, its waits and any copy of the cache.

pip install "jax[cuda12]"
JAX_PLATFORMS=cpu python scripts/compile_for_gpu.py --gpu L4 --architecture Llama-3.2-1B

Nothing is tuned without the device, so it may get other products. Exits with 1 for a copied cache or too little memory.
"""

import jax
from absl import flags
from jax.experimental import topologies

from pardec.cli.command import run_command
from pardec.errors import UsageError
from pardec.evaluation import compiling, lowering, training_memory
from pardec.kernels import DTYPE_NAMES
from pardec.kernels.attention.choice import Attention
from pardec.kernels.mesh import make_mesh
from pardec.kernels.target import as_if_on
from pardec.kernels.xla import Kernels
from pardec.runtime.settings import Settings

# The name, compute capability, multiprocessors, KiB of shared memory for a program, GB/s, and GiB of memory.
GPUS = {
    "T4": ("Tesla T4", (7, 5), 40, 64, 320, 14.5),
    "L4": ("NVIDIA L4", (8, 9), 58, 99, 300, 22),
    "A100": ("NVIDIA A100-SXM4-40GB", (8, 0), 108, 163, 1555, 39.4),
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 227, 3350, 79),
}

FLAGS = flags.FLAGS
flags.DEFINE_enum("gpu", "L4", GPUS, "The device.")
flags.DEFINE_enum("architecture", "Llama-3-8B", lowering.ARCHITECTURES, "Whose sizes the model has.")
flags.DEFINE_integer("layers", None, "Keep only this many layers, which is quicker.", lower_bound=1)
flags.DEFINE_enum("attention", "xla", ["xla", "pallas_gpu", "mosaic_gpu"], "The attention to compile.")
flags.DEFINE_enum("dtype", "auto", DTYPE_NAMES, "Of the cache and the products.")
flags.DEFINE_integer("batch_size", 1, "Rows.", lower_bound=1)
flags.DEFINE_integer("capacity", 8192, "Slots of the cache.", lower_bound=2)
flags.DEFINE_float("temperature", 0.0, "0 is greedy.")
flags.DEFINE_multi_string("strategy", [], "By default every one, with its options for an accelerator.")
flags.DEFINE_list("configs", [], "In place of the strategies, report the memory of these configs' :accelerator.")


def described_device(gpu: str) -> jax.Device:
    name, (major, minor), cores, shared, bandwidth, memory = GPUS[gpu]
    limits = {
        "core_count": cores,
        "fpus_per_core": 64,
        "clock_rate_ghz": 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1024,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared << 10,
        "shared_memory_per_core": shared << 10,
        "l2_cache_size": 4 << 20,
        "memory_bandwidth": bandwidth * 10**9,
        "device_memory_size": int(memory * 2**30),
        "driver_version": '"12.9.0"',
    }
    fields = " ".join(f"{field}: {value}" for field, value in limits.items())
    target = (
        f"gpu_device_info {{ {fields} cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
        f'platform_name: "CUDA" device_description_str: "{name}" '
        "runtime_version { major: 12 minor: 9 } dnn_version_info { major: 9 minor: 10 }"
    )
    try:
        return topologies.get_topology_desc(gpu, "cuda", target_config=target, topology="1x1x1").devices[0]
    except (NotImplementedError, RuntimeError) as error:
        raise UsageError(f"JAX cannot compile for CUDA ({error}). Install the packages that --help names.") from None


def main() -> int:
    jax.devices()  # loads the plugins
    device = described_device(FLAGS.gpu)
    dtype = FLAGS.dtype if FLAGS.dtype != "auto" else "float16" if FLAGS.gpu == "T4" else "bfloat16"
    kernels = Kernels(dtype=dtype, attention=Attention(FLAGS.attention), mesh=make_mesh("model=1", 1, [device]))
    memory = 0.95 * GPUS[FLAGS.gpu][-1] * 2**30
    with as_if_on("gpu"):
        if FLAGS.configs:
            return int(not training_memory.report_configs(FLAGS.configs, kernels, memory))
        config = lowering.architecture(FLAGS.architecture, FLAGS.layers)
        strategies = lowering.accelerator_strategies(FLAGS.strategy)
        sizes = FLAGS.batch_size, FLAGS.capacity, Settings(temperature=FLAGS.temperature), memory
        return int(not compiling.report_loops(config, kernels, strategies, *sizes))


if __name__ == "__main__":
    run_command(main)
