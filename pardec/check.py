"""Checks that a strategy keeps its guarantee: on tiny models, or with --model or --draft on real weights.

python -m pardec.check --plugin my_method.py --strategy my_method
"""

import sys
from collections.abc import Iterator

from absl import flags

from pardec.cli import model_flags
from pardec.cli.command import comma_separated, run_command
from pardec.cli.terminal import write
from pardec.core.strategy import Strategy
from pardec.drafting.verifier import BUILT_IN, VERIFIERS
from pardec.errors import UsageError
from pardec.evaluation.checker.report import CHECK_NAMES, Report, run_checks
from pardec.models.draft import DRAFT_MODEL
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.registry import parse_strategy, strategy_named, usual_strategy

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.DEFINE_multi_string(
    "strategy",
    [],
    "A strategy to check, as NAME[+NAME][:key=value,...]. By default, the strategies and verifiers of --plugin.",
)
flags.DEFINE_multi_string("only", [], f"Run just these checks, of {', '.join(CHECK_NAMES)}.")
FLAGS.set_default("dtype", "float32")  # in bfloat16, near ties would pass for faults


def main(plugins: list[str]) -> int:
    model = model_flags.open_model() if FLAGS.model is not None or FLAGS.draft else None
    specs = FLAGS.strategy or [*plugins, *_with_users_verifiers(model)] or _for_drafts(model)
    strategies = [parse_strategy(spec) for spec in specs]
    if not strategies:
        raise UsageError("There is nothing to check. Give --strategy NAME or --plugin FILE; --list shows the names.")
    if model is not None:
        model_flags.match_heads(model, strategies)
    reports = [_check(strategy, model) for strategy in strategies]
    return 0 if all(reports) else 1


def _check(strategy: Strategy, model: LanguageModel | None) -> Report:
    write(f"{strategy} ({strategy.guarantee})\n", sys.stdout)
    results = []
    for result in run_checks(strategy, model, comma_separated(FLAGS.only), **model_flags.backend()):
        write(f"{result}\n", sys.stdout)
        results.append(result)
    report = Report(tuple(results))
    write(f"{strategy.name}: {report.summary()}\n", sys.stdout)
    return report


def _with_users_verifiers(model: LanguageModel | None) -> Iterator[str]:
    """Yields a strategy for each verifier of the plugins. One that reads draft probabilities gets a draft model."""
    has_draft_model = model is None or DRAFT_MODEL in model.heads
    for name, verifier in VERIFIERS.items():
        if name not in BUILT_IN:
            drafter = "draft_chain" if verifier.sampling and has_draft_model else "lookup+recycling"
            yield f"{drafter}:verifier={name}"


def _for_drafts(model: LanguageModel | None) -> list[str]:
    if model is None:
        return []
    return [kind if strategy_named(kind) else usual_strategy(model.masking, [kind]) for kind in model.heads]


if __name__ == "__main__":
    run_command(model_flags.with_plugins(main))
