import dataclasses

import numpy as np
from jaxtyping import Array

from pardec.core.options import option
from pardec.models.heads.head import Head
from pardec.strategies.hydra import hydra
from pardec.training.objectives.heads import TEACHER_TEMPERATURE_HELP, HeadObjective, normal
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class HydraObjective(HeadObjective):
    """Each head reads the true tokens before its own, and learns the target's distribution. They share an LM head."""

    teacher_temperature: float = option(0.5, TEACHER_TEMPERATURE_HELP, low=0)
    heads: int = option(3, "The number of heads, which is the draft's depth.", low=1, high=16)
    blocks: int = option(1, "The number of residual blocks in each head.", low=0)
    hidden_width: int = option(768, "The intermediate size of a residual block.", low=1)

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        hidden_size = setup.base.hidden_size
        arrays = {"output.weight": output}
        for ahead in range(self.heads):
            arrays[f"{ahead}.input.weight"] = normal(setup.rng, hidden_size, (ahead + 2) * hidden_size) / 4
            arrays[f"{ahead}.norm.weight"] = np.ones(hidden_size)
            for block in range(self.blocks):
                arrays[f"{ahead}.{block}.up.weight"] = normal(setup.rng, self.hidden_width, hidden_size)
                arrays[f"{ahead}.{block}.down.weight"] = np.zeros((hidden_size, self.hidden_width))
        return arrays

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        return [hydra(head, lesson.hidden, lesson.path(ahead)) for ahead in range(self.heads)]
