import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Array

from pardec.core.options import option
from pardec.models.heads.head import Head
from pardec.strategies.medusa import medusa
from pardec.training.objectives.heads import HeadObjective
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class MedusaObjective(HeadObjective):
    """Each head starts as the base model's own LM head."""

    heads: int = option(3, "The number of heads, which is the draft's depth.", low=1, high=16)

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        hidden_size = setup.base.hidden_size
        each = {
            "block.weight": np.zeros((hidden_size, hidden_size)),
            "block.bias": np.zeros(hidden_size),
            "output.weight": output,
        }
        return {f"{ahead}.{name}": values for ahead in range(self.heads) for name, values in each.items()}

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        return list(medusa(head, lesson.hidden).transpose(2, 0, 1, 3))

    def measured(self, metrics: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"accuracies": metrics["accuracies"]}
