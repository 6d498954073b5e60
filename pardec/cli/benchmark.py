"""The benchmark as a command. Scripts can add contenders of their own."""

import contextlib
import dataclasses
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from pardec.cli import decoding_flags, hosts, inputs, model_flags
from pardec.cli.command import torch_hidden
from pardec.cli.output import OutputFile, check_writable
from pardec.cli.terminal import tell, write
from pardec.errors import UsageError, check_range
from pardec.evaluation.bench import contenders as lineup
from pardec.evaluation.bench import machine, pass_cost, protocol, report, tasks
from pardec.evaluation.bench.contenders import Contender, Record, StrategyContender
from pardec.evaluation.bench.metrics import OVERALL, Summary, summarize
from pardec.evaluation.bench.store import PASS_COST, RECORDS, RUN, Store
from pardec.evaluation.trace.page import render_page, save_page, trace_request
from pardec.generation import LanguageModel, load
from pardec.kernels.device import describe_device
from pardec.settings import Settings
from pardec.strategies.files import corpus_paths

FLAGS = flags.FLAGS
flags.adopt_module_key_flags(model_flags)
flags.adopt_module_key_flags(decoding_flags)
flags.DEFINE_multi_string("strategy", [], "NAME[+NAME][:key=value,...]. By default, every one that can run.")
flags.DEFINE_multi_string("sweep", [], "key=value,value,...: batch_size, or an option of the strategies that have it.")
flags.DEFINE_integer("limit", None, "Use this many prompts, spread evenly over the set.", lower_bound=1)
flags.DEFINE_integer("turns", None, "Use only the first turns of each conversation.", lower_bound=1)
flags.DEFINE_string("reference", None, "An autoregressive model whose plain decoding is the baseline for speed.")
flags.DEFINE_float("holes", None, "For an encoder: hide this share of each prompt's tokens, and score their recovery.")
flags.DEFINE_string("out", None, "A folder for records, tables and plots. A stopped run resumes from it.")

BUILT_IN_PROMPTS = Path(protocol.__file__).with_name("prompts.jsonl")

Peers = Callable[[LanguageModel, Settings], Sequence[Contender]]


def benchmark(peers: Peers = lambda *_: ()) -> None:
    settings = decoding_flags.settings()
    if FLAGS["batch_size"].present and any(sweep.partition("=")[0].strip() == "batch_size" for sweep in FLAGS.sweep):
        raise UsageError("Both --batch_size and a sweep set the batch size. Use one of them.")
    model = model_flags.open_model()
    plain = lineup.BASELINE if model.masking.is_causal else lineup.ONE_BY_ONE
    entries = lineup.line_up(FLAGS.strategy or lineup.at_hand(model), FLAGS.sweep, FLAGS.batch_size, plain)
    reference = _reference(model)
    model_flags.match_heads(model, (strategy for _, strategy, _ in entries))
    traced = bool(FLAGS.trace)
    hosts.leave_to_first("out", "output", "trace")
    kept = [os.path.join(FLAGS.out, name) for name in (RUN, RECORDS, PASS_COST)] if FLAGS.out else []
    corpora = corpus_paths(name for _, strategy, _ in entries for name in strategy.head_names())
    check_writable({"output": FLAGS.output, "trace": FLAGS.trace}, FLAGS.prompts, *FLAGS.plugin, *kept, *corpora)
    with contextlib.ExitStack() as stack:
        prompts = stack.enter_context(inputs.conversations(BUILT_IN_PROMPTS))
        total = sum(1 for _ in prompts)
        questions = protocol.Questions(
            prompts,
            total,
            min(total, FLAGS.limit or total),
            1 if model.masking.kind == "encoder" else FLAGS.turns,
            FLAGS.holes,
        )
        if (largest := max(size for *_, size in entries)) > questions.count:
            raise UsageError(f"{questions.count} prompts cannot fill a batch of {largest}. Give more with --prompts.")
        for each in filter(None, (model, reference)):
            protocol.check_fits(each, settings, questions)
        others = peers(model, settings)
        if missing := {peer.batch_size for peer in others} - {size for *_, size in entries}:
            raise UsageError(f"The peers run at batch {missing.pop()}. Include that size, for their baseline.")
        base = None if model.base is None else load(model.base, **model_flags.backend(), lazy=True)
        contenders = lineup.reference(reference, dict.fromkeys(e[2] for e in entries), settings) if reference else []
        contenders += [*(StrategyContender(*entry, model, settings) for entry in entries), *others]
        contenders += lineup.untuned(entries, base, settings) if base else ()
        judge = _judge(model, base or reference, contenders, questions)

        folder = Path(os.path.expanduser(FLAGS.out or stack.enter_context(tempfile.TemporaryDirectory())))
        store = stack.enter_context(Store(folder, _describe_run(model, settings, questions, contenders)))
        hosts.require_same(model, settings, questions.digest(), entries, traced)
        _ = model.engine  # before the progress bar, since the download has its own
        output = stack.enter_context(OutputFile(FLAGS.output)) if FLAGS.output else None
        with _progress_bar() as progress:
            new_records = _play(model, judge, settings, questions, contenders, store, progress)
            for number, record in enumerate(itertools.chain(store.records(), new_records)):
                if output:
                    output.add(number, record)
        # Apart from the timed turns, since tracing slows decoding.
        first = protocol.request(model, settings, next(iter(questions)), ())
        labelled = {label: strategy for label, strategy, _ in entries if traced}
        rows = [trace_request(model, first, each, settings)._replace(title=label) for label, each in labelled.items()]
        if not hosts.is_first():
            return
        summaries, cost = summarize(store.records()), pass_cost.median_cost(_cost_samples(store))
        write(report.as_markdown(store, report.overview(store, summaries, cost)), sys.stdout)
        for label, size, plan in dict.fromkeys(
            (r["contender"], r["batch_size"], r.get("plan")) for r in store.records()
        ):
            if plan:
                tell(f"At batch {size}, {label} chose {plan}.")
        _warn(store, summaries, model.kernels.has_equal_bits)
        if FLAGS.trace:
            save_page(render_page(model, rows), FLAGS.trace)
        if FLAGS.out:
            report.write_report(store, summaries, cost)
            tell(f"\nRecords, tables and plots are in {folder}.")


def _reference(model: LanguageModel) -> LanguageModel | None:
    is_encoder = model.masking.kind == "encoder"
    if FLAGS.holes is not None:
        check_range("--holes", FLAGS.holes, 0, 1, above=True)
        if not is_encoder:
            raise UsageError("Only an encoder such as ModernBERT fills holes in a prompt. Leave out --holes.")
    if FLAGS.reference is None:
        return None
    if is_encoder:
        raise UsageError("An autoregressive model cannot fill in a prompt. Leave out --reference.")
    with torch_hidden():
        return load(FLAGS.reference, **model_flags.backend(), lazy=True)


def _judge(
    model: LanguageModel, other: LanguageModel | None, contenders: Sequence[Contender], questions: protocol.Questions
) -> LanguageModel | None:
    """Who rates outputs that may differ from plain decoding's, unless they are scored exactly."""
    if FLAGS.holes or all(tasks.is_list_task(question.conversation) for question in questions):
        return None
    if other and other.masking.is_causal and model.tokenizer.first_difference(other.tokenizer) is None:
        return other
    if not any(each.guarantee == "lossy" for each in contenders):
        return None
    if not model.masking.is_causal:
        remedy = (
            "Give whole texts and --holes"
            if model.masking.kind == "encoder"
            else "Add a --reference with this tokenizer"
        )
        tell(f"No model can rate these outputs, so their quality shows only where prompts have answers. {remedy}.")
    return model if model.masking.is_causal else None


def _describe_run(
    model: LanguageModel, settings: Settings, questions: protocol.Questions, contenders: Sequence[Contender]
) -> dict[str, Any]:
    return {
        "model": model.name.rstrip("/"),
        "heads": {kind: head.digest() for kind, head in model.heads.items()},
        "revision": model.revision,
        **model.kernels.describe(),
        "eager": FLAGS.eager,
        "device": describe_device(),
        "versions": machine.versions(),
        "prompts": questions.digest(),
        "turns": FLAGS.turns,
        "holes": FLAGS.holes,
        "settings": dataclasses.asdict(settings),
        "batch_sizes": sorted({contender.batch_size for contender in contenders}),
        "contenders": {contender.label: contender.describe() for contender in contenders},
        "guarantees": {contender.label: contender.guarantee for contender in contenders},
    }


def _progress_bar() -> Progress:
    """Redrawn only between measurements: a thread that redrew it would take a core from the contenders."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, speed_estimate_period=3600, transient=True
    )


def _play(
    model: LanguageModel,
    judge: LanguageModel | None,
    settings: Settings,
    questions: protocol.Questions,
    contenders: Sequence[Contender],
    store: Store,
    progress: Progress,
) -> Iterator[Record]:
    size, widths = protocol.round_size(contenders), pass_cost.widths_for(max(store.run["batch_sizes"]))
    store.rounds = hosts.from_first(store.rounds)
    done = min(store.rounds * size, questions.count)
    if done:
        tell(f"Resuming after {done} of {questions.count} prompts.")
    task = progress.add_task("prompts", total=questions.count, completed=done)
    for some in itertools.islice(protocol.in_groups(questions, size), store.rounds, None):
        records = protocol.play_round(model, settings, contenders, some, store.rounds, judge)
        tenth, done = 10 * done // questions.count, done + len(some)
        while hosts.from_first(len(samples := _cost_samples(store))) < pass_cost.SAMPLES * done / questions.count:
            store.write(PASS_COST, {"samples": [*samples, pass_cost.sample_pass_cost(model, widths)]})
        yield from store.add_round(records)
        progress.update(task, advance=len(some), refresh=True)
        if not progress.console.is_terminal and 10 * done // questions.count > tenth:
            tell(f"{done} of {questions.count} prompts")


def _cost_samples(store: Store) -> list[dict[str, Any]]:
    return (store.read(PASS_COST) or {"samples": []})["samples"]


def _warn(store: Store, summaries: Sequence[Summary], has_equal_bits: bool) -> None:
    for row in summaries:
        if row.category == OVERALL and row.collapse:
            tell(f"COLLAPSE of {row.contender}: {row.collapse}. Its speed-up does not count.")
        is_exact = store.run["guarantees"][row.contender] == "exact"
        if row.category == OVERALL and is_exact and row.equal_to_baseline < row.outputs:
            rounding = "" if has_equal_bits else " This back end rounds differently at each width."
            tell(
                f"{row.contender} claims to be exact, but {row.outputs - row.equal_to_baseline} outputs differ "
                f"from the baseline's.{rounding} Their records give position and logit margin as first_difference."
            )
