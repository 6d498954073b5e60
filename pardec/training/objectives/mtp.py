import dataclasses
from typing import Any

import numpy as np

from pardec.core.options import option
from pardec.models.heads.layer import layer_shapes
from pardec.training.objectives.eagle import ROLLOUT_HELP, EagleObjective
from pardec.training.objectives.heads import DECAY_HELP
from pardec.training.objectives.layers import head_attention, initial_weights, usual_intermediate_size
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class MtpObjective(EagleObjective):
    """Trains an MTP layer on its own states, as FastMTP does. The target's embedding and LM head stay as they are."""

    frozen = ("output.weight",)

    decay: float = option(0.6, DECAY_HELP, low=0)
    rollout: int = option(3, ROLLOUT_HELP, low=1, high=16)

    def sizes(self, setup: Setup) -> dict[str, Any]:
        return super().sizes(setup) | {"taps": (), "normed_state": True}

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        base = setup.base
        hidden_size = base.hidden_size
        shapes = layer_shapes(head_attention(base), hidden_size, self.hidden_width or usual_intermediate_size(base))
        shapes |= dict.fromkeys(("token_norm", "state_norm", "attention_norm", "final_norm"), (hidden_size,))
        return initial_weights(setup.rng, shapes | {"join": (hidden_size, 2 * hidden_size)}) | {"output.weight": output}
