import dataclasses

import numpy as np

from pardec.core.options import option
from pardec.models.masking import Masking
from pardec.training.features import Example
from pardec.training.objectives.masked import DenoisingObjective
from pardec.training.objectives.tokens import Sheet


@dataclasses.dataclass(frozen=True)
class DiffusionObjective(DenoisingObjective):
    """The prompt stays clean, and the answer with its padding of end tokens is masked (LLaDA, arXiv 2502.09992)."""

    shifted: bool | None = option(
        None, "Whether the position before a mask predicts it, as in Dream. none keeps the base model's way."
    )
    padding: int = option(8, "The number of tokens by which a row is longer than the longest example.", low=0)
    random_canvas: float = option(
        0.5,
        "The share of canvases with a random length, which may cut the answer; the others fill the row.",
        low=0,
        high=1,
    )

    def strategy(self, masking: Masking) -> str:
        return "diffusion"

    def masking(self, before: Masking) -> Masking:
        inherited = before.shifted or (before.is_causal and not self.setup.from_scratch)
        return Masking("diffusion", self.mask, inherited if self.shifted is None else self.shifted)

    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        slots = lengths[0] + self.padding
        prompt, canvas = self.continued(example, slots - len(example.split()[0]))
        if rng.random() < self.random_canvas:
            canvas = canvas[: rng.integers(1, len(canvas) + 1)]
        masked, weight = self.noise(len(canvas), rng)
        sheet = Sheet(slots, slots)
        sheet.add_inputs(np.append(prompt, np.where(masked, self.mask, canvas)), np.arange(len(prompt) + len(canvas)))
        sources = len(prompt) + np.flatnonzero(masked) - self.masking(self.setup.masking).shifted
        sheet.score(sources, canvas[masked], weight / lengths[1], at_mask=True)
        return sheet
