import dataclasses
from typing import Any

import numpy as np

from pardec.core.options import option
from pardec.models.heads.layer import attention_sizes, layer_shapes
from pardec.training.objectives.heads import TEACHER_TEMPERATURE_HELP, VOCABULARY_HELP, HeadObjective
from pardec.training.objectives.layers import (
    INTERMEDIATE_SIZE_HELP,
    head_attention,
    initial_weights,
    usual_intermediate_size,
)
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class BlockObjective(HeadObjective):
    """Trains a head that has decoder blocks, which `pardec.HeadBlock` runs. Their attention has the base's sizes.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class OneBlockObjective(pardec.training.BlockObjective):
        ...     def init(self, setup, output):
        ...         return self.new_block(setup, "block.") | {"output.weight": output}
        ...
        ...     def guesses(self, head, lesson):
        ...         states, _ = jax.vmap(pardec.HeadBlock(head, "block."))(lesson.all_hidden, lesson.positions)
        ...         return [head.linear("output", lesson.at_anchors(states))]
    """

    vocabulary: int = option(2048, VOCABULARY_HELP, low=1)
    teacher_temperature: float = option(0.5, TEACHER_TEMPERATURE_HELP, low=0)
    hidden_width: int | None = option(None, INTERMEDIATE_SIZE_HELP, low=1)

    def sizes(self, setup: Setup) -> dict[str, Any]:
        """Adds the sizes of the blocks' attention, which `HeadBlock` reads."""
        return super().sizes(setup) | attention_sizes(head_attention(setup.base))

    def new_block(self, setup: Setup, prefix: str = "", without: tuple[str, ...] = ()) -> dict[str, np.ndarray]:
        """Returns the arrays of a block that starts as the identity, for `init`.

        Args:
            setup: The base model and the data.
            prefix: What each array's name begins with, as `HeadBlock` takes it.
            without: The modules to leave out, such as `gate`.

        Returns:
            The arrays by name.
        """
        base = setup.base
        intermediate_size = self.hidden_width or usual_intermediate_size(base)
        shapes = layer_shapes(head_attention(base), base.hidden_size, intermediate_size)
        shapes["attention_norm"] = (base.hidden_size,)
        return initial_weights(setup.rng, {prefix + name: shapes[name] for name in shapes if name not in without})
