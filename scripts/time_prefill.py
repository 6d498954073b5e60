"""Compares prefill's arithmetic with the processor's float32 peak. The two take turns, since a shared machine drifts.

python scripts/time_prefill.py --tokens 512
"""

import concurrent.futures
import ctypes
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from absl import flags

from pardec import LanguageModel
from pardec.cli import model_flags
from pardec.cli.command import run_command
from pardec.kernels.cpu.build import thread_count
from pardec.models.parameters import list_parameters
from pardec.models.transformer import Transformer

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.DEFINE_integer("tokens", 512, "The length of the prompt.", lower_bound=2)
flags.DEFINE_integer("repeats", 9, "Turns of each.", lower_bound=1)

# Independent multiply-adds that never leave the registers. It returns the operations that it has done.
MULTIPLY_ADDS = """
typedef float Floats __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
double multiply_adds(long count) {
  volatile Floats opaque = {};
  Floats factor = opaque, sums[12];
  for (int i = 0; i < 12; ++i) sums[i] = opaque;
  for (long n = 0; n < count; ++n)
    for (int i = 0; i < 12; ++i) sums[i] = sums[i] * factor + factor;
  for (int i = 0; i < 12; ++i) opaque = sums[i];
  return 2.0 * count * 12 * sizeof(Floats) / sizeof(float);
}
"""


def peak_rate(library: ctypes.CDLL) -> float:
    library.multiply_adds.restype = ctypes.c_double
    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(thread_count()) as threads:
        operations = sum(threads.map(library.multiply_adds, [ctypes.c_long(1 << 28)] * thread_count()))
    return operations / (time.perf_counter() - began)


def prefill_rate(model: LanguageModel, strategy: str) -> float:
    """Only the layers' weight products count as work: attention does not, though its time does."""
    parameters = list_parameters(Transformer(model.engine.model.config))
    weights = sum(math.prod(each.shape) * len(each.layers) for each in parameters if each.is_matrix and each.layers)
    result = model.generate(list(range(FLAGS.tokens + 1)), strategy, max_new_tokens=1, prefix_cache=0)
    return 2 * weights * FLAGS.tokens / result.prefill_seconds


def main(_: list[str]) -> None:
    model = model_flags.open_model()
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "peak.so"))
        command = ["cc", "-xc", "-", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-o", path]
        subprocess.run(command, input=MULTIPLY_ADDS, text=True, check=True)
        library = ctypes.CDLL(path)
    turns = [
        (peak_rate(library), prefill_rate(model, "autoregressive"), prefill_rate(model, "auto"))
        for _ in range(FLAGS.repeats)
    ]
    peak, plain, auto = map(statistics.median, zip(*turns, strict=True))
    print(f"peak {peak / 1e9:.0f} GFLOP/s; prefill {plain / 1e9:.0f}, which is {plain / peak:.0%}")
    print(f"auto takes {plain / auto:.3f} times as long")


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
