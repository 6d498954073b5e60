"""Checks that a strategy keeps its guarantee: on tiny models, or with --model or --draft on real weights.

python -m pardec.check --plugin my_method.py --strategy my_method
"""

import sys

from absl import flags

from pardec.cli import model_flags
from pardec.cli.command import run_command
from pardec.cli.terminal import write
from pardec.errors import UsageError
from pardec.evaluation.checker.report import CHECK_NAMES, run_checks
from pardec.runtime.registry import STRATEGIES, parse_strategy, usual_strategy

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.DEFINE_multi_string("strategy", [], "NAME[+NAME][:key=value,...]. By default, those of --plugin.")
flags.DEFINE_list("only", [], f"Run just these checks, of {', '.join(CHECK_NAMES)}.")
FLAGS.set_default("dtype", "float32")  # in bfloat16, near ties would pass for faults


def main(plugins: list[str]) -> int:
    model, failures = model_flags.open_model() if FLAGS.model is not None or FLAGS.draft else None, 0
    usual = (
        [head if head in STRATEGIES else usual_strategy(model.masking, [head]) for head in model.heads] if model else []
    )
    strategies = [parse_strategy(spec) for spec in FLAGS.strategy or plugins or usual]
    if not strategies:
        raise UsageError("There is nothing to check. Give --strategy NAME or --plugin FILE; --list shows the names.")
    if model is not None:
        model_flags.match_heads(model, strategies)
    for strategy in strategies:
        write(f"{strategy} ({strategy.guarantee})\n", sys.stdout)
        statuses = []
        for result in run_checks(strategy, model, FLAGS.only, **model_flags.backend()):
            write(f"{result}\n", sys.stdout)
            statuses.append(result.status)
        failures += (failed := statuses.count("FAILED"))
        write(f"{strategy.name}: {statuses.count('ok')} ok, {failed} failed\n", sys.stdout)
    return 1 if failures else 0


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
