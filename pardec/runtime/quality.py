"""Whether faster outputs are still as good: how much they repeat themselves, and how the base model rates them."""

from collections.abc import Sequence
from typing import NamedTuple

from pardec.runtime.language_model import LanguageModel
from pardec.runtime.scoring import score
from pardec.text.batching import Request

# Beyond either, a model has collapsed.
MORE_REPETITION = 0.05  # in points
MORE_LOSS = 0.10  # as a share


def count_4grams(tokens: Sequence[int]) -> tuple[int, int]:
    """Returns how many of an output's 4-grams have occurred in it before, and how many it has."""
    grams = [tuple(tokens[start : start + 4]) for start in range(len(tokens) - 3)]
    return len(grams) - len(set(grams)), len(grams)


def summed_loss(judge: LanguageModel, request: Request, output: Sequence[int]) -> float:
    """Returns the output's negative log-likelihood, in nats."""
    return -score(judge, request, output).total


class Quality(NamedTuple):
    repetition: float  # the share of 4-grams that repeat
    loss: float  # of the base model, per token

    @classmethod
    def of(cls, judge: LanguageModel, requests: Sequence[Request], outputs: Sequence[Sequence[int]]) -> "Quality":
        repeated, grams = map(sum, zip(*map(count_4grams, outputs), strict=True))
        loss = sum(summed_loss(judge, *pair) for pair in zip(requests, outputs, strict=True))
        return cls(repeated / max(grams, 1), loss / sum(map(len, outputs)))

    def collapse(self, before: "Quality") -> str | None:
        """Returns what is wrong with these outputs, next to the base model's own, or None."""
        if self.repetition > before.repetition + MORE_REPETITION:
            return f"repeated 4-grams rose from {before.repetition:.1%} to {self.repetition:.1%}"
        if self.loss > before.loss * (1 + MORE_LOSS):
            return f"the base model's loss rose from {before.loss:.3f} to {self.loss:.3f}"
        return None
