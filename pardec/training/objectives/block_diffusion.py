import dataclasses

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

    block: int = option(16, "Tokens in a block.", low=1, high=128)

    def strategy(self, masking: Masking) -> str:
        return "diffusion"

    def masking(self, before: Masking) -> Masking:
        return Masking("block_diffusion", self.mask, block=self.block)

    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        room = lengths[1] + -lengths[1] % self.block
        size = len(example.split()[1])
        prompt, answer = self.continued(example, size + -size % self.block)
        places = len(prompt) + np.arange(len(answer))
        sheet = Sheet(lengths[0] - 1 + room, room)
        starts = places - np.arange(len(answer)) % self.block
        sheet.add_inputs(prompt, np.arange(len(prompt)), block=np.arange(len(prompt)))
        has_follower = starts < starts[-1]
        sheet.add_inputs(answer[has_follower], places[has_follower], block=starts[has_follower])
        for start in np.unique(starts):
            block = answer[starts == start]
            masked, weight = self.noise(len(block), rng)
            slots = sheet.add_inputs(np.where(masked, self.mask, block), places[starts == start], start, fork=start)
            sheet.score(slots[masked], block[masked], weight / lengths[1], at_mask=True)
        return sheet
