"""Compares strategies with the compiled autoregressive baseline, taking turns prompt by prompt.

python -m pardec.bench --strategy jacobi --strategy lookup+recycling --prompts spec_bench --limit 24 --out results
python -m pardec.bench --strategy lookup --sweep nodes=4,8,16 --sweep batch_size=1,4
"""

from absl import flags

from pardec.cli import bench_flags, model_flags
from pardec.cli.command import run_command

flags.adopt_module_key_flags(bench_flags)


def main(_: list[str]) -> None:
    bench_flags.run_benchmark()


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
