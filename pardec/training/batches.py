"""A run's examples as batches. The seed and the step alone decide a batch, so a resumed run sees the same ones."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.kernels.mesh import padded_batch
from pardec.models.checkpoint import Checkpoint
from pardec.runtime.language_model import LanguageModel
from pardec.system.folders import cache_folder
from pardec.system.storage import local_folder
from pardec.training import shares
from pardec.training.features import Example, Tapping
from pardec.training.objectives.objective import Objective
from pardec.training.packing import packed
from pardec.training.preparation import Recipe, prepare

PACKED_SIZES = 8  # a packed batch has one of at most this many numbers of rows

log = logging.getLogger(__name__)


class Batches:
    """Prepares the examples if they need answers or features, and gives them out in batches.

    Attributes:
        examples: All examples with their answers and features, the held-out ones first.
        texts: The same examples without features.
    """

    def __init__(
        self, config: ConfigDict, objective: Objective, base: LanguageModel, answerer: Checkpoint, examples: list[Any]
    ):
        self._config = config
        self._mesh = base.kernels.mesh
        self._recorder: Strategy | None = None
        self.examples: Sequence[Example] = examples
        self.texts: Sequence[Example] = examples
        # Given answers need not be written, and a tuned model's features keep changing.
        if config.answers == "generated" or config.tuning == "frozen":
            folder = local_folder(config.prepared) if config.prepared else cache_folder("prepared")
            if folder is None:
                raise UsageError("There is no place to keep answers and features. Name one with --config.prepared=DIR.")
            recorder = objective.recorder(answerer.config, base.masking)
            recipe = Recipe(
                answerer.checksum,
                base.end_tokens,
                base.kernels.dtype,
                config.max_new_tokens,
                float(config.temperature),
                recorder,
            )
            size = min(config.preparation_batch, len(examples))
            prepared = prepare(shares.preparer_of(base), examples, recipe, folder, size)
            self._recorder = recorder
            self.examples = prepared
            self.texts = prepared.texts()
        longest = max(len(text.tokens) for text in self.texts)
        longest_answer = max(int(text.is_answer.sum()) for text in self.texts)
        self._lengths = (longest, longest_answer)
        self._kept = _kept_by(objective, self.texts, config.held_out)

    def first_features(self) -> np.ndarray | None:
        """Returns what the recorder kept of the first example, or None if nothing was recorded."""
        return None if self._recorder is None else self.examples[0].features

    def for_step(self, objective: Objective, step: int) -> Any:
        """Returns the fitted objective's batch for a step, counted from 1."""
        config = self._config
        count = len(self._kept)
        places = [divmod(place, count) for place in range((step - 1) * config.batch_size, step * config.batch_size)]
        indices = [self._kept[_order(config.seed, epoch, count)[at]] for epoch, at in places]
        batch = self._batch(objective, indices, step)
        if not config.pack:
            return batch
        rows_of_a_part = padded_batch(self._mesh, math.ceil(config.batch_size / config.accumulation / PACKED_SIZES))
        return packed(batch, config.accumulation * rows_of_a_part)

    def held_out(self, objective: Objective) -> Iterator[Any]:
        """Yields the fitted objective's batches of held-out examples. The first examples fill up the last batch."""
        size = self._config.batch_size
        count = self._config.held_out
        for start in range(0, count, size):
            yield self._batch(objective, [(start + row) % count for row in range(size)], step=0)

    def _batch(self, objective: Objective, indices: Sequence[int], step: int) -> Any:
        rng = np.random.default_rng([self._config.seed, 1, step])
        is_own = shares.own_rows(self._mesh, len(indices), self._config.accumulation)
        return objective.batch(list(map(self._example, indices, is_own)), self._lengths, rng)

    def _example(self, index: int, is_own: bool) -> Example:
        """Another host's row is there only so that the noise is that of one host. Its hidden states stay unread."""
        if is_own or not isinstance(self._recorder, Tapping):
            return self.examples[index]
        text = self.texts[index]
        return text._replace(features=self._recorder.blank(len(text.tokens)))


def _kept_by(objective: Objective, texts: Sequence[Example], held_out: int) -> list[int]:
    """Returns the indices of the training examples that pass the objective's filter."""
    kept = [index for index in range(held_out, len(texts)) if objective.keeps(texts[index])]
    if not kept:
        raise UsageError(f"{objective.name} filters out every example. Give more, or switch its filter off.")
    if dropped := len(texts) - held_out - len(kept):
        log.info("%s filters out %d examples, and keeps %d.", objective.name, dropped, len(kept))
    return kept


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 2, epoch]).permutation(count)
