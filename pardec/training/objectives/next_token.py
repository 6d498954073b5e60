import dataclasses

import numpy as np

from pardec.models.masking import Masking
from pardec.training.features import Example
from pardec.training.objectives.tokens import Sheet, TokenObjective


@dataclasses.dataclass(frozen=True)
class NextTokenObjective(TokenObjective):
    """Trains by next-token prediction, for a reference, a judge or a draft model."""

    def strategy(self, masking: Masking) -> str:
        return "autoregressive"

    def masking(self, before: Masking) -> Masking:
        return Masking()

    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        sheet = Sheet(lengths[0] - 1, lengths[1])
        write_clean(sheet, example, 1 / lengths[1])
        return sheet


def write_clean(sheet: Sheet, example: Example, weight: float) -> None:
    """Adds the text under a causal mask, scored on the answers' tokens unless the weight is 0."""
    positions = np.arange(len(example.tokens) - 1)
    slots = sheet.add_inputs(example.tokens[:-1], positions, block=positions)[example.is_answer[1:]]
    if weight:
        sheet.score(slots, example.tokens[1:][example.is_answer[1:]], weight, at_mask=False)
