"""How a new head's decoder layers take after the base model's."""

import numpy as np

from pardec.models.blocks.attention import Attention
from pardec.models.config import ModelConfig
from pardec.models.heads.layer import Shapes
from pardec.models.rope import Rope
from pardec.training.objectives.heads import normal

INTERMEDIATE_SIZE_HELP = "The intermediate size of the head's MLP; none follows the base model."


def head_attention(base: ModelConfig) -> Attention:
    """Returns Llama's attention in the sizes of the base model's last, with its RoPE if that turns whole heads."""
    last = base.attentions[-1]
    turns_all = last.rope is not None and last.rotary_size is None and all(last.rope.frequencies)
    rope = last.rope if turns_all else Rope.of(last.head_size)
    return Attention(last.num_heads, last.num_kv_heads, last.head_size, rope)


def usual_intermediate_size(base: ModelConfig) -> int:
    return 3 * base.hidden_size if base.has_experts else base.layers[-1].feed_forward.intermediate_size


def initial_weights(rng: np.random.Generator, shapes: Shapes) -> dict[str, np.ndarray]:
    """Returns weights with which each layer starts as the identity."""
    arrays = {name: normal(rng, *shape) / 2 if len(shape) == 2 else np.ones(shape) for name, shape in shapes.items()}
    arrays |= {name: np.zeros(shapes[name]) for name in shapes if name.endswith(("attention_output", "down"))}
    return {f"{name}.weight": values for name, values in arrays.items()}
