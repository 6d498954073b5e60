"""The benchmark as a command. Scripts can add contenders of their own."""

import contextlib
import functools
import os
import sys

from absl import flags

from pardec.cli import decoding_flags, host_flags, inputs, model_flags
from pardec.cli.output import OutputFile, check_writable
from pardec.cli.terminal import tell, write
from pardec.errors import LARGEST_COUNT, UsageError
from pardec.evaluation.bench import protocol
from pardec.evaluation.bench.line_up import entries_for
from pardec.evaluation.bench.match import BUILT_IN_PROMPTS, Match, Peers, choose_questions
from pardec.evaluation.bench.report import Benchmark
from pardec.evaluation.bench.store import PASS_COST, RECORDS, RUN
from pardec.evaluation.trace.page import render_page, save_page, trace_request
from pardec.runtime import hosts
from pardec.runtime.resources import paths_read_by

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.adopt_module_key_flags(decoding_flags)
flags.DEFINE_multi_string(
    "strategy", [], "A strategy to measure, as NAME[+NAME][:key=value,...]. By default, every one that can run."
)
flags.DEFINE_multi_string(
    "sweep",
    [],
    "Measure at each value of key=value,value,... The key is an option, a sampling setting, seed or batch_size.",
)
flags.DEFINE_integer(
    "limit", None, "Use this many prompts, spread evenly over the set.", lower_bound=1, upper_bound=LARGEST_COUNT
)
flags.DEFINE_integer(
    "turns", None, "Use only this many first turns of each conversation.", lower_bound=1, upper_bound=LARGEST_COUNT
)
flags.DEFINE_string("reference", None, "An autoregressive model whose plain decoding is the baseline for speed.")
flags.DEFINE_float("holes", None, "For an encoder: hide this share of each prompt's tokens, and score their recovery.")
flags.DEFINE_multi_string("scorer", [], "A further measure of quality: maths, or a plugin's @pardec.scorer.")
flags.DEFINE_bool("passes_only", False, "Count passes, and time nothing.")
flags.DEFINE_string("out", None, "A folder for records, plots and tables (Markdown, LaTeX, CSV). A run resumes there.")


def run_benchmark(peers: Peers = lambda *_: ()) -> tuple[Benchmark, protocol.Questions]:
    settings = decoding_flags.settings()
    sweep = _sweep()
    if FLAGS.output and not (os.path.splitext(FLAGS.output)[1] or os.path.exists(FLAGS.output)):
        raise UsageError(f"--output is a file of records, such as x.jsonl. For a folder, use --out {FLAGS.output}.")
    model = model_flags.open_model()
    entries = entries_for(model, FLAGS.strategy, sweep, FLAGS.batch_size)
    model_flags.match_heads(model, (entry.strategy for entry in entries))
    traced = {entry.label: entry.strategy for entry in entries if FLAGS.trace}
    hosts.require_same(model, traced)
    host_flags.leave_to_first("out", "output", "trace")
    kept = [os.path.join(FLAGS.out, name) for name in (RUN, RECORDS, PASS_COST)] if FLAGS.out else []
    corpora = [path for entry in entries for path in paths_read_by(entry.strategy)]
    read = [*inputs.files(), *model_flags.files(model), *corpora]
    check_writable({"output": FLAGS.output, "trace": FLAGS.trace}, *read, *kept)
    with contextlib.ExitStack() as stack:
        prompts = stack.enter_context(inputs.conversations(BUILT_IN_PROMPTS))
        questions = choose_questions(model, prompts, FLAGS.limit, FLAGS.turns, FLAGS.holes)
        match = Match(model, settings, questions, entries, FLAGS.reference, peers, FLAGS.scorer, FLAGS.passes_only)
        output = functools.cache(lambda: stack.enter_context(OutputFile(FLAGS.output)))  # late: it may lie in --out
        with match.played(FLAGS.out, (lambda *record: output().add(*record)) if FLAGS.output else None) as result:
            write(result.markdown(result.overview()), sys.stdout)
            for note in result.notes:
                tell(note)
        first = protocol.request(model, settings, next(iter(questions)), ())
    if FLAGS.out:
        tell(f"\nRecords, tables and plots are in {FLAGS.out}.")
    # Apart from the timed turns, since tracing slows decoding.
    rows = [trace_request(model, first, each, settings)._replace(title=label) for label, each in traced.items()]
    if FLAGS.trace:
        save_page(render_page(model, rows), FLAGS.trace)
    return result, questions


def _sweep() -> dict[str, list[str]]:
    values = {}
    for sweep in FLAGS.sweep:
        key, _, points = (part.strip() for part in sweep.partition("="))
        if not points or key in values:
            raise UsageError(f"Cannot sweep {sweep!r}. Give each option once, as key=value,value,...")
        values[key] = [point.strip() for point in points.split(",")]
    return values
