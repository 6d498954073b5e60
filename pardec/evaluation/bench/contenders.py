"""What takes turns in a benchmark: a strategy at a batch size, or another program."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from pardec.core.options import parse_option
from pardec.core.strategy import Strategy
from pardec.evaluation.bench.digests import first_release_digest, source_digest
from pardec.evaluation.bench.peak_memory import peak_memory, reset_peak_memory
from pardec.runtime.following import Watch
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.prefixes import PrefixStore
from pardec.runtime.programs import Legacies
from pardec.runtime.registry import split_options
from pardec.runtime.resources import required_drafts
from pardec.runtime.settings import Settings
from pardec.runtime.swept import sweeping
from pardec.text.batching import Request

BASELINE = "autoregressive"
UNTUNED = " (untuned)"  # ends the label of a tuned model's base
REFERENCE = " (reference)"  # and this that of another model, which is then the baseline for speed
SWEPT_SETTINGS = {
    "seed": int,
    "top_k": int,
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), float),
}

Record = dict[str, Any]

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """A strategy at one point of a sweep."""

    label: str
    strategy: Strategy
    batch_size: int
    setting: str = ""  # the swept seed and sampling settings
    swept: tuple[str, ...] = ()  # the names of the swept options


class Name(NamedTuple):
    """What a row of the tables is about. Rows that differ only in their contender share a baseline."""

    contender: str
    batch_size: int
    setting: str


def name_of(record: Record) -> Name:
    return Name(record["contender"], record["batch_size"], record.get("setting", ""))


class Contender(Protocol):
    """Anything that answers requests in a benchmark."""

    label: str  # its name in the tables
    batch_size: int
    setting: str
    guarantee: str

    def describe(self) -> str:
        """Returns everything that must be the same for a run to resume."""

    def run(self, requests: Sequence[Request]) -> list[Record]:
        """Returns a record for each request, with those fields of `Generation` that it can measure."""


class StrategyContender:
    """One of pardec's strategies on a model."""

    def __init__(self, entry: Entry, model: LanguageModel, settings: Settings, is_timed: bool = True):
        self.label = entry.label
        self.batch_size = entry.batch_size
        self.setting = entry.setting
        self.guarantee: str = (
            "other weights" if entry.label.endswith((UNTUNED, REFERENCE)) else entry.strategy.guarantee
        )
        self._strategy = entry.strategy
        self._swept = entry.swept
        self.model = model
        self._is_timed = is_timed
        changes = parse_setting(entry.setting)
        self._settings = dataclasses.replace(settings, prefix_cache=settings.prefix_cache or 0, **changes)
        self._prefixes = PrefixStore()  # its own, so that it gains nothing from a rival's turn
        self._legacies: Legacies = {}
        self._warm = False

    def describe(self) -> str:
        weights = f" on {self.model.name}, {self.model.revision}" if self.label.endswith(REFERENCE) else ""
        return f"{self._strategy}{self._plugin_mark()}{weights}"

    def respelled(self, stored: str) -> str:
        """Turns a description by pardec 0.1.0 into today's, unless it shows that the plugin was edited."""
        found = re.search(r" \(source (\w+)\)", stored)
        if found is None:
            return stored
        expected = first_release_digest(self._strategy)
        if expected not in (None, found[1]):
            return stored
        if expected is None and self._plugin_mark():
            log.warning(
                "This folder is too old to show whether the code of %s was edited. It is taken as unchanged.",
                self.label,
            )
        return stored.replace(found[0], self._plugin_mark())

    def _plugin_mark(self) -> str:
        digest = source_digest(self._strategy)
        return f" (plugin {digest})" if digest else ""

    def run(self, requests: Sequence[Request]) -> list[Record]:
        if not self._is_timed:
            records = self._decode(requests, self._prefixes, self._legacies)
            return [{name: x for name, x in record.items() if not name.endswith("_seconds")} for record in records]
        # A program's first run also pays for memory that the process has not touched yet.
        warm_up = [] if self._warm else self._decode(requests[: self.batch_size], PrefixStore(), {})
        self._warm = True
        reset_peak_memory()
        records = self._decode(requests, self._prefixes, self._legacies)
        records[0]["compile_seconds"] += sum(record["compile_seconds"] for record in warm_up)
        return [record | {"peak_bytes": peak_memory()} for record in records]

    def _decode(self, requests: Sequence[Request], prefixes: PrefixStore, legacies: Legacies) -> list[Record]:
        pieces = self.model.run(
            requests,
            self._strategy,
            self._settings,
            self.batch_size,
            Watch(time_drafter=self._is_timed),
            padded=True,
            prefixes=prefixes,
            legacies=legacies,
        )
        with sweeping(self._swept):
            results = [piece.result for piece in pieces if piece.result]
        return [result.record() for result in sorted(results, key=lambda result: result.index)]


def parse_setting(setting: str) -> dict[str, Any]:
    return {key: parse_option(key, text, SWEPT_SETTINGS[key]) for key, text in split_options(setting).items()}


def untuned_entries(entries: Sequence[Entry], base: LanguageModel) -> list[Entry]:
    """Returns the same strategies on the model before tuning, against which gain and quality are judged."""
    return [
        entry._replace(label=entry.label + UNTUNED)
        for entry in entries
        if not required_drafts(entry.strategy) and base.masking.kind in entry.strategy.suits
    ]


def reference_entries(entries: Sequence[Entry], model: LanguageModel) -> list[Entry]:
    """Returns another model's plain decoding at each batch size and setting."""
    groups = dict.fromkeys((entry.batch_size, entry.setting) for entry in entries)
    return [Entry(BASELINE + REFERENCE, model.strategy(BASELINE), *group) for group in groups]
