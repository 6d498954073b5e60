"""Sets up a benchmark, and plays it round by round."""

import contextlib
import itertools
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pardec.core.contracts import is_eager
from pardec.core.strategy import Strategy
from pardec.errors import UsageError, check_range
from pardec.evaluation.bench import harnesses, pass_cost, protocol, tasks
from pardec.evaluation.bench.contenders import (
    Contender,
    Entry,
    Record,
    StrategyContender,
    reference_entries,
    untuned_entries,
)
from pardec.evaluation.bench.digests import pardec_digest
from pardec.evaluation.bench.line_up import entries_for
from pardec.evaluation.bench.metrics import summarize
from pardec.evaluation.bench.report import Benchmark, write_report
from pardec.evaluation.bench.resuming import Resumption
from pardec.evaluation.bench.scorers import Scorer, chosen_scorers, score
from pardec.evaluation.bench.store import PASS_COST, Store
from pardec.kernels.device import describe_device
from pardec.models.heads.files import revision_of
from pardec.runtime import hosts
from pardec.runtime.drafts import Location
from pardec.runtime.language_model import LanguageModel, require_model
from pardec.runtime.loading import load
from pardec.runtime.settings import Settings
from pardec.system.folders import compilation_cache
from pardec.system.progress import tracked
from pardec.system.storage import local_folder
from pardec.system.versions import versions
from pardec.text.prompts.records import Conversation
from pardec.text.prompts.sources import READING_OPTIONS, open_prompts

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")

Peers = Callable[[LanguageModel, Settings], Sequence[Contender]]

log = logging.getLogger(__name__)


@compilation_cache()
def benchmark(
    model: LanguageModel,
    strategies: Strategy | str | Iterable[Strategy | str] | None = None,
    prompts: Location | Iterable[Any] | None = None,
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    batch_size: int = 1,
    limit: int | None = None,
    turns: int | None = None,
    reference: Location | None = None,
    holes: float | None = None,
    scorer: Iterable[Scorer | str] | Scorer | str = (),
    passes_only: bool = False,
    out: Location | None = None,
    **settings: Any,
) -> Benchmark:
    """Times strategies against plain decoding, as `python -m pardec.bench` does; keywords are named like its flags.

    Args:
        model: What `load` or `wrap` returns.
        strategies: Strategies or their spellings; by default those that suit the model and its drafts.
        prompts: What `--prompts` takes, or a list of prompts or records; by default eight built-in ones.
        sweep: The values to try for some options, sampling settings, `seed` or `batch_size`.
        batch_size: The number of prompts that are decoded together.
        limit: How many prompts to take, spread over the set.
        turns: The most turns of a conversation to play.
        reference: Another, autoregressive model, whose plain decoding is then the baseline for speed.
        holes: For an encoder, the share of each text to mask.
        scorer: Further measures of quality, as functions or by name; see `scorer`.
        passes_only: Whether to count passes and time nothing.
        out: The folder for records, tables and plots. A run in it is resumed.
        **settings: The settings of `LanguageModel.generate`, and the options for reading prompts, such as `field`.

    Returns:
        The results. On several hosts, only the first one's include the rounds from before a resumption.

    Example:
        >>> print(pardec.benchmark(model, ["lookup"], "gsm8k", sweep={"nodes": [4, 8]}, limit=20))
    """
    require_model(model)
    specs: list[Strategy | str] = []
    if isinstance(strategies, Iterable) and not isinstance(strategies, str):
        specs = list(strategies)
    elif strategies is not None:
        specs = [strategies]
    if isinstance(prompts, str) and " " in prompts and not os.path.exists(os.path.expanduser(prompts)):
        raise UsageError(f"There is no file {prompts!r:.60}. If that is a prompt, put it in a list.")
    reading = {name: settings.pop(name, None) for name in READING_OPTIONS}
    entries = entries_for(model, specs, sweep or {}, batch_size)
    checked = Settings.of(settings)
    with open_prompts(BUILT_IN_PROMPTS if prompts is None else prompts, **reading) as conversations:
        questions = choose_questions(model, conversations, limit, turns, holes)
        match = Match(model, checked, questions, entries, reference, scorers=scorer, passes_only=passes_only)
        with match.played(out) as result:
            return result


def choose_questions(
    model: LanguageModel, prompts: Iterable[Conversation], limit: int | None, turns: int | None, holes: float | None
) -> protocol.Questions:
    is_encoder = model.masking.kind == "encoder"
    for name, value in (("limit", limit), ("turns", turns)):
        check_range(name, 1 if value is None else value, 1, whole=True)
    if holes is not None:
        check_range("holes", holes, 0, 1, above=True)
        if not is_encoder:
            raise UsageError("Only an encoder such as ModernBERT fills holes in a prompt. Leave out --holes.")
    total = sum(1 for _ in prompts)
    turns = 1 if is_encoder else turns
    return protocol.Questions(prompts, total, min(total, limit or total), turns, holes, model.masking.source)


class Match:
    """The contenders and their questions. Creating it checks all that needs no weights."""

    def __init__(
        self,
        model: LanguageModel,
        settings: Settings,
        questions: protocol.Questions,
        entries: Sequence[Entry],
        reference: Location | None = None,
        peers: Peers = lambda *_: (),
        scorers: Iterable[Scorer | str] | Scorer | str = (),
        passes_only: bool = False,
    ):
        self.model = model
        self.settings = settings
        self.questions = questions
        self.scorers = chosen_scorers(scorers)
        self.passes_only = passes_only
        sizes = list(dict.fromkeys(entry.batch_size for entry in entries))
        if max(sizes) > questions.count:
            raise UsageError(f"{questions.count} prompts cannot fill a batch of {max(sizes)}. Give more prompts.")
        if reference is not None and model.masking.kind == "encoder":
            raise UsageError("An autoregressive model cannot fill in a prompt. Leave out --reference.")
        if settings.template is not None and (model.masking.is_causal or reference is not None):
            raise UsageError("The baseline or reference is autoregressive, and keeps no template. Leave out template.")
        for entry in entries:
            settings.check_fits(entry.strategy, model.vocab_size)
        other = load(reference, **model.backend, lazy=True) if reference else None
        base = load(model.base, revision=revision_of(model.name), **model.backend, lazy=True) if model.base else None
        for each in filter(None, (model, other)):
            protocol.check_fits(each, settings, questions)
        others = peers(model, settings)
        if missing := {peer.batch_size for peer in others} - {*sizes}:
            raise UsageError(f"The peers run at batch {missing.pop()}. Include that size, for their baseline.")
        if others and (passes_only or entries[0].setting):
            raise UsageError("The peers are timed, and at one setting. Leave out --passes_only, and sweep no setting.")

        def on(own: LanguageModel, some: Sequence[Entry]) -> list[Contender]:
            return [StrategyContender(entry, own, settings, is_timed=not passes_only) for entry in some]

        self.contenders = on(other, reference_entries(entries, other)) if other else []
        self.contenders += [*on(model, entries), *others]
        self.contenders += on(base, untuned_entries(entries, base)) if base else ()
        self._baselines_tokenizer = (other or model).tokenizer
        self.judge = self._judge(base or other)
        self.total_rounds = math.ceil(questions.count / protocol.round_size(self.contenders))
        hosts.require_same(model, settings, questions.digest(), entries)

    @contextlib.contextmanager
    def played(self, out: Location | None, copy: Callable[[int, Record], None] | None = None) -> Iterator[Benchmark]:
        """Resumes from `out`, and writes the report there once the caller has seen it. `copy` gets every record."""
        out = out if hosts.is_first() else None
        with contextlib.ExitStack() as stack:
            folder = local_folder(os.fspath(out or stack.enter_context(tempfile.TemporaryDirectory())))
            resumption = Resumption(self.contenders, self.total_rounds, self.model.backend)
            store = stack.enter_context(Store(folder, self._describe(), resumption))
            for number, record in enumerate(itertools.chain(store.records(), self._rounds(store))):
                if copy:
                    copy(number, record)
            plans = dict.fromkeys((r["contender"], r["batch_size"], r["plan"]) for r in store.records() if "plan" in r)
            result = Benchmark(
                summarize(itertools.starmap(self._scored, self._outputs(store))),
                store.run,
                pass_cost.median_cost(_cost_samples(store) or [pass_cost.UNMEASURED]),
                list(plans),
            )
            yield result
            if out:
                write_report(store, result, harnesses.harness_files(self._outputs(store)))

    def _outputs(self, store: Store) -> Iterator[tuple[Conversation, Record]]:
        """Yields each stored record with its prompt."""
        rounds = itertools.groupby(store.records(), lambda record: record["round"])
        groups = protocol.in_groups(self.questions, protocol.round_size(self.contenders))
        asked = enumerate({question.number: question.conversation for question in some} for some in groups)
        for number, records in rounds:
            conversations = next(some for its_round, some in asked if its_round == number)
            yield from ((conversations[record["index"]], record) for record in records)

    def _scored(self, conversation: Conversation, record: Record) -> Record:
        """Adds a record's scores. They are not stored, so that a scorer can be added to a finished run or mended."""
        text = record["text"]
        if record["turn"] == 1:
            record["scores"] = {name: score(name, each, conversation, text) for name, each in self.scorers.items()}
        if harnesses.is_spec_bench(conversation) and record["contender"] == self.contenders[0].label:
            record["recounted_tokens"] = len(self._baselines_tokenizer.encode(text, raw=True)) - 1
        return record

    def _rounds(self, store: Store) -> Iterator[Record]:
        size = protocol.round_size(self.contenders)
        count = self.questions.count
        widths = pass_cost.widths_for(max(store.run["batch_sizes"]))
        store.rounds = hosts.from_first(store.rounds)
        first = store.rounds
        if first >= self.total_rounds:
            return
        _ = self.model.engine  # before the progress bar, since the download has its own
        if first:
            log.info("Resuming after %d of %d prompts.", min(first * size, count), count)
        if not self.passes_only:
            log.info("The first round takes longest: it compiles, warms up, and times a step by its width.")
        waiting = itertools.islice(protocol.in_groups(self.questions, size), first, None)
        for number in tracked(range(first, self.total_rounds), "Rounds of prompts", first):
            records = protocol.play_round(self.model, self.settings, self.contenders, next(waiting), number, self.judge)
            due = 0 if self.passes_only else pass_cost.SAMPLES * min((number + 1) * size / count, 1)
            while hosts.from_first(len(samples := _cost_samples(store))) < due:
                store.write(PASS_COST, {"samples": [*samples, pass_cost.sample_pass_cost(self.model, widths)]})
            if (attention := self.model.kernels.attention) and attention.picked:
                store.note(attention_picked=sorted({*store.run.get("attention_picked", ()), *attention.picked}))
            yield from store.add_round(records)

    def _judge(self, other: LanguageModel | None) -> LanguageModel | None:
        """Returns the model that rates outputs which may differ from plain decoding's, unless rules score them."""
        model = self.model
        questions = self.questions
        if questions.holes or all(tasks.is_list_task(question.conversation) for question in questions):
            return None
        if other and other.masking.is_causal and model.tokenizer.first_difference(other.tokenizer) is None:
            return other
        if not any(each.guarantee == "lossy" for each in self.contenders):
            return None
        if model.masking.is_causal:
            return model
        is_encoder = model.masking.kind == "encoder"
        log.warning(
            "No model can rate these outputs, so their quality shows only where prompts have answers. %s.",
            "Give whole texts and --holes" if is_encoder else "Add a --reference with this tokenizer",
        )
        return None

    def _describe(self) -> dict[str, Any]:
        """Returns the content of run.json."""
        model = self.model
        contenders = self.contenders
        backend = model.kernels.describe()
        if model.kernels.attention:
            backend["attention"] = model.kernels.attention.choices  # what it has picked changes as the run goes on
        return {
            "model": model.name.rstrip("/"),
            "drafts": model.draft_names,
            "heads": {kind: head.digest() for kind, head in model.heads.items()},
            "revision": model.revision,
            **backend,
            "eager": is_eager(),
            "device": describe_device(),
            "versions": versions(),
            "source": pardec_digest(),
            "prompts": self.questions.digest(),
            "turns": self.questions.turns,
            "holes": self.questions.holes,
            "settings": self.settings.record(),
            "batch_sizes": sorted({contender.batch_size for contender in contenders}),
            "swept_settings": list(filter(None, dict.fromkeys(contender.setting for contender in contenders))),
            "passes_only": self.passes_only,
            "contenders": {contender.label: contender.describe() for contender in contenders},
            "guarantees": {contender.label: contender.guarantee for contender in contenders},
        }


def _cost_samples(store: Store) -> list[dict[str, Any]]:
    return (store.read(PASS_COST) or {"samples": []})["samples"]
