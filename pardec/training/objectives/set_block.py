import dataclasses
import itertools

import numpy as np

from pardec.core.options import option
from pardec.errors import UsageError
from pardec.models.masking import Masking
from pardec.training.features import Example
from pardec.training.objectives.masked import MaskedObjective
from pardec.training.objectives.next_token import write_clean
from pardec.training.objectives.tokens import Sheet


@dataclasses.dataclass(frozen=True)
class SetBlockObjective(MaskedObjective):
    """The next-token loss on the clean text, and the loss at the masks of noisy blocks beside it (arXiv 2509.04185)."""

    has_both_losses = True
    adapts_masks = True

    block: int = option(16, "The most tokens in a block.", low=1, high=128)
    smallest_block: int = option(2, "The fewest tokens in a block. Each size is drawn from this up to `block`.", low=1)
    copies: int = option(1, "The number of noisy copies of the answer, which share the clean text.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smallest_block > self.block:
            raise UsageError(f"smallest_block={self.smallest_block} is above block={self.block}. Lower it.")

    def masking(self, before: Masking) -> Masking:
        return Masking("set_block", self.mask, block=self.block)

    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        room = lengths[1] + -lengths[1] % self.block
        sheet = Sheet(
            lengths[0] - 1 + self.copies * room, lengths[1] * (not self.setup.masks_only) + self.copies * room
        )
        weight = 1 / lengths[1]
        write_clean(sheet, example, 0 if self.setup.masks_only else weight)
        prompt, answer = self.continued(example, room)
        streams = itertools.count(1)
        for _ in range(self.copies):
            start = 0
            rate = rng.random()
            while len(prompt) + start < len(example.tokens):
                block = answer[start : start + rng.integers(self.smallest_block, self.block + 1)]
                masked = rng.random(len(block)) < (1 if rng.random() < self.all_masked else rate)
                fork = len(prompt) + start
                start += len(block)
                noisy = np.where(masked, self.mask, block)
                slots = sheet.add_inputs(noisy, fork + np.arange(len(block)), next(streams), fork=fork)
                sheet.score(slots[masked], block[masked], weight / self.copies, at_mask=True)
        return sheet
