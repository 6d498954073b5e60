"""Sums records into one row per contender and category. Of a record, only what is scored stays in memory."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from pardec.evaluation.bench.contenders import BASELINE, REFERENCE, UNTUNED, Name, Record, name_of
from pardec.evaluation.bench.intervals import Estimate, jackknifed, mean_of
from pardec.evaluation.bench.scores import scores
from pardec.runtime.quality import Quality

OVERALL = "overall"
RESAMPLES = 2000
FEWEST_BATCHES = 4  # below which an interval would claim more than is known
SCORED = ("scored_as", "reference", "text", "language")
SUMMED = (
    "prompt_tokens",
    "decode_tokens",
    "passes",
    "draft_passes",
    "positions",
    "batch_passes",
    "prefill_seconds",
    "decode_seconds",
    "drafter_seconds",
    "compile_seconds",
    "first_token_seconds",
    "equals_baseline",
    "repeated_4grams",
    "all_4grams",
    "base_loss",
    "rated_tokens",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """A row of results.csv. None stands for what a contender does not measure, or a prompt set cannot score."""

    contender: str
    batch_size: int
    category: str
    outputs: int
    tokens_per_second: float | None
    speed_up: float | None  # over the baseline at the same batch size
    speed_up_low: float | None  # of a 95% interval
    speed_up_high: float | None
    tokens_per_pass: float | None
    passes_per_output: float | None
    seconds_per_output: float | None  # prefill included, since some strategies have none
    positions_per_pass: float | None
    batch_pass_positions: float | None  # over all rows that were still running
    batch_pass_seconds: float | None
    drafts_accepted: float | None  # of those verified
    acceptance_by_depth: list[float] | None  # the share of passes that accepted a draft at depth 1, 2, ...
    drafter_share: float | None
    prefill_tokens_per_second: float | None
    first_token_seconds: float | None
    compile_seconds: float | None
    peak_bytes: int | None
    equal_to_baseline: int
    accuracy: float | None = None
    repetition: float | None  # the share of 4-grams that had occurred in their output before
    base_loss: float | None = None  # per token
    collapse: str | None  # how those two are too much worse than for plain decoding of the base model
    draft_passes_per_pass: float | None  # of draft models and heads, for each of the target's
    bleu: float | None = None  # these six in percent, over the outputs of their task
    chrf: float | None = None
    rouge_1: float | None = None
    rouge_2: float | None = None
    rouge_l: float | None = None
    word_error_rate: float | None = None
    setting: str  # the swept seed and sampling settings, as in temperature=0.7,seed=1
    tokens_per_second_with_prefill: float | None  # the mean of each question's rate, as in Spec-Bench
    speed_up_with_prefill: float | None
    cut_off: int  # outputs that the limit ended
    scores: dict[str, Estimate]  # the mean of each scorer that was asked for, with its interval
    intervals: dict[str, Estimate]  # of the measures of quality above, by their names


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


class _Tally:
    """The running sums of one row."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.gains: collections.Counter[int] = collections.Counter()  # passes by the tokens that they gave
        self.peak_bytes = 0
        self.batches = 0
        self._batch = -1
        self._scored: list[Record] = []
        self._correct: list[float] = []
        self._losses: list[tuple[float, int]] = []
        self._scores: dict[str, list[float]] = collections.defaultdict(list)
        self._questions: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        self.resampled = np.zeros((2, RESAMPLES))  # tokens and seconds

    def add(self, record: Record, weights: np.ndarray) -> None:
        for name in SUMMED:
            if record.get(name) is not None:
                self.sums[name] = self.sums.get(name, 0) + record[name]
                self.counts[name] += 1
        if "scored_as" in record:
            self._scored.append({name: record[name] for name in SCORED if name in record})
        if record.get("correct") is not None:
            self._correct.append(record["correct"])
        if record.get("rated_tokens"):
            self._losses.append((record["base_loss"], record["rated_tokens"]))
        for name, score in record.get("scores", {}).items():
            self._scores[name] += [score] * (score is not None)
        self.counts["cut_off"] += record.get("finish_reason") == "length"
        if "unmask_passes" not in record:  # which drafts nothing
            self.gains.update(collections.Counter(record.get("token_passes", ())).values())
        self.peak_bytes = max(self.peak_bytes, record.get("peak_bytes", 0))
        self.batches += record["batch"] != self._batch
        self._batch = record["batch"]
        if "decode_seconds" in record:
            self.resampled += np.outer([record["decode_tokens"], record["decode_seconds"]], weights)
            tokens = len(record["token_ids"])
            seconds = record.get("prefill_seconds", 0) + record["decode_seconds"]
            self._questions[record["index"]] += tokens, record.get("recounted_tokens", tokens), seconds

    def rate_with_prefill(self, recounted: bool = False) -> float | None:
        rates = [counts[int(recounted)] / seconds for *counts, seconds in self._questions.values() if seconds]
        return float(np.mean(rates)) if rates and np.mean(rates) > 0 else None

    def estimates(self) -> dict[str, Estimate]:
        found = scores(self._scored)
        if self._correct:
            found["accuracy"] = mean_of(self._correct)
        if self._losses:
            found["base_loss"] = jackknifed(lambda some: float(np.divide(*np.sum(some, 0))), self._losses)
        return found

    def share(self, part: str, whole: str) -> float | None:
        return _ratio(self.sums.get(part), self.sums.get(whole))

    def _draft_passes_per_pass(self) -> float | None:
        if self.counts["draft_passes"] != self.counts["passes"]:  # a resumed run's older records lack them
            return None
        return self.share("draft_passes", "passes") or None

    def quality(self) -> Quality:
        return Quality(self.share("repeated_4grams", "all_4grams") or 0, self.share("base_loss", "rated_tokens") or 0)

    def summary(self, name: Name, category: str, baseline: "_Tally", untuned: "_Tally") -> Summary:
        get = self.sums.get
        speed = self.share("decode_tokens", "decode_seconds")
        base = baseline.share("decode_tokens", "decode_seconds")
        estimates: dict[str, Any] = self.estimates()
        seconds = get("prefill_seconds", 0) + get("decode_seconds", 0)
        low = None
        high = None
        if self.batches >= FEWEST_BATCHES and speed and base:
            ratios = np.divide(*self.resampled) / np.divide(*baseline.resampled)
            low, high = np.percentile(ratios, [2.5, 97.5]).tolist()
        passes = get("passes")
        deepest = max(self.gains, default=0)
        by_depth = [sum(n for gain, n in self.gains.items() if gain > depth) for depth in range(1, deepest)]
        drafts_accepted = None
        if passes and get("positions") and self.gains:
            drafts_accepted = _ratio(sum(by_depth), self.sums["positions"] - passes)
        return Summary(
            **name._asdict(),
            category=category,
            outputs=self.counts["decode_tokens"],
            tokens_per_second=speed,
            speed_up=_ratio(speed, base),
            speed_up_low=low,
            speed_up_high=high,
            tokens_per_pass=_ratio(get("decode_tokens"), passes),
            passes_per_output=_ratio(passes, self.counts["passes"]),
            seconds_per_output=seconds / self.counts["decode_tokens"] or None,
            positions_per_pass=_ratio(get("positions"), passes),
            batch_pass_positions=_ratio(get("positions"), get("batch_passes")),
            batch_pass_seconds=_ratio(get("decode_seconds"), get("batch_passes")),
            drafts_accepted=drafts_accepted,
            acceptance_by_depth=[count / passes for count in by_depth] if passes and self.gains else None,
            drafter_share=_ratio(get("drafter_seconds"), get("decode_seconds")),
            prefill_tokens_per_second=_ratio(get("prompt_tokens"), get("prefill_seconds")),
            first_token_seconds=_ratio(get("first_token_seconds"), self.counts["first_token_seconds"]),
            compile_seconds=get("compile_seconds"),
            peak_bytes=self.peak_bytes or None,
            equal_to_baseline=self.sums["equals_baseline"],
            repetition=self.share("repeated_4grams", "all_4grams"),
            collapse=self.quality().collapse(untuned.quality()) if "base_loss" in self.sums else None,
            draft_passes_per_pass=self._draft_passes_per_pass(),
            tokens_per_second_with_prefill=self.rate_with_prefill(),
            speed_up_with_prefill=_ratio(self.rate_with_prefill(), baseline.rate_with_prefill(recounted=True)),
            cut_off=self.counts["cut_off"],
            scores={scorer: mean_of(values) for scorer, values in self._scores.items() if values},
            intervals=estimates,
            **{measure: estimate.value for measure, estimate in estimates.items()},
        )


def summarize(records: Iterable[Record]) -> list[Summary]:
    """Returns the overall rows, then each category's if there are several. The first contender is the baseline.

    The interval is a Bayesian bootstrap over batches, which needs one sweep over the records. A batch has the
    same weights for every contender, so that the noise which they shared cancels.
    """
    tallies: dict[str | None, dict[Name, _Tally]] = collections.defaultdict(lambda: collections.defaultdict(_Tally))
    baseline = ""
    plain = ""  # the model's own plain decoding, which is the baseline unless there is a reference
    for record in records:
        baseline = baseline or record["contender"]
        if not plain and not record["contender"].endswith(REFERENCE):
            plain = record["contender"]
        weights = np.random.default_rng(record["batch"]).exponential(size=RESAMPLES)
        for category in (None, record["category"] or "other"):
            tallies[category][name_of(record)].add(record, weights)
    return [
        tally.summary(
            name,
            OVERALL if category is None else category + "*" * (category == OVERALL),
            rows[name._replace(contender=baseline)],
            rows.get(name._replace(contender=BASELINE + UNTUNED), rows[name._replace(contender=plain)]),
        )
        for category, rows in tallies.items()
        if category is None or len(tallies) > 2
        for name, tally in rows.items()
    ]
