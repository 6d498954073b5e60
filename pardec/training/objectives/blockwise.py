import dataclasses

import numpy as np
from jaxtyping import Array

from pardec.core.options import option
from pardec.models.heads.head import Head
from pardec.strategies.blockwise import blockwise
from pardec.training.objectives.heads import HeadObjective, normal
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class BlockwiseObjective(HeadObjective):
    """A block's first token is the base model's own, so a frozen base keeps its output, unlike in the paper."""

    heads: int = option(3, "The number of draft tokens in a block.", low=1, high=32)
    hidden_width: int = option(1536, "The intermediate size of the feed-forward layer.", low=1)

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "up.weight": normal(setup.rng, self.hidden_width, setup.base.hidden_size),
            "up.bias": np.zeros(self.hidden_width),
            "down.weight": np.zeros((self.heads * setup.base.hidden_size, self.hidden_width)),
            "output.weight": output,
        }

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        return list(blockwise(head, lesson.hidden).transpose(2, 0, 1, 3))
