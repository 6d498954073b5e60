import dataclasses
import itertools

import numpy as np

from pardec.core.options import option
from pardec.models.masking import Masking
from pardec.training.features import Example
from pardec.training.objectives.masked import DenoisingObjective
from pardec.training.objectives.tokens import Sheet


@dataclasses.dataclass(frozen=True)
class BlockDiffusionObjective(DenoisingObjective):
    """Each noisy block sees itself and the clean blocks before it (BD3-LM, arXiv 2503.09573).

    The prompt is causal, and blocks count from its end.
    """

    block: int = option(16, "The number of tokens in a block.", low=1, high=128)
    corruption: float = option(
        0.0,
        "The share of known tokens that are wrong. Above 0, known tokens are predicted too, as editing needs.",
        low=0,
        high=1,
    )
    copies: int = option(1, "The number of noisy copies of the answer, which share the clean text.", low=1)

    def strategy(self, masking: Masking) -> str:
        return "diffusion"

    def masking(self, before: Masking) -> Masking:
        return Masking("block_diffusion", self.mask, block=self.block)

    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        room = lengths[1] + -lengths[1] % self.block
        size = len(example.split()[1])
        prompt, answer = self.continued(example, size + -size % self.block)
        places = len(prompt) + np.arange(len(answer))
        sheet = Sheet(lengths[0] - 1 + self.copies * room, self.copies * room)
        starts = places - np.arange(len(answer)) % self.block
        sheet.add_inputs(prompt, np.arange(len(prompt)), block=np.arange(len(prompt)))
        has_follower = starts < starts[-1]
        sheet.add_inputs(answer[has_follower], places[has_follower], block=starts[has_follower])
        share = 1 / lengths[1] / self.copies
        for stream, (_, start) in enumerate(itertools.product(range(self.copies), np.unique(starts)), 1):
            block = answer[starts == start]
            masked, weight = self.noise(len(block), rng)
            noisy = np.where(masked, self.mask, self._corrupted(block, example, rng))
            slots = sheet.add_inputs(noisy, places[starts == start], stream, fork=start)
            sheet.score(slots[masked], block[masked], weight * share, at_mask=True)
            if self.corruption:
                sheet.score(slots[~masked], block[~masked], share, at_mask=False)
        return sheet

    def _corrupted(self, block: np.ndarray, example: Example, rng: np.random.Generator) -> np.ndarray:
        """Wrong tokens come from the example itself, so that they are as plausible as a model's own mistakes."""
        if not self.corruption:
            return block
        return np.where(rng.random(len(block)) < self.corruption, rng.choice(example.tokens, len(block)), block)
