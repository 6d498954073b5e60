import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.core.options import option
from pardec.kernels.operands import Rule, Tokens
from pardec.models.heads.eagle import EagleLayer, usual_taps
from pardec.models.heads.head import Head
from pardec.models.heads.published import eagle_shapes
from pardec.models.rope import Rope
from pardec.training.objectives.heads import HeadObjective, Lesson, normal
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class EagleObjective(HeadObjective):
    """Trains EAGLE-3's layer by training-time test: it drafts on from its own states, as it will when decoding."""

    vocabulary: int = option(2048, "Outputs of the head: the tokens most frequent in the answers.", low=1)
    teacher_temperature: float = option(
        0.5, "Distil the base model's distribution at this temperature; 0 learns the text.", low=0
    )
    rollout: int = option(2, "The draft depth that is trained; decoding may go deeper.", low=1, high=16)
    hidden_width: int | None = option(None, "The MLP's intermediate size; none is the base model's.", low=1)

    def sizes(self, setup: Setup) -> dict[str, Any]:
        attention = setup.base.attentions[-1]
        return super().sizes(setup) | {
            "kv_heads": attention.num_kv_heads,
            "head_size": attention.head_size,
            "rope": dataclasses.astuple(attention.rope or Rope.of(attention.head_size)),
            "taps": usual_taps(len(setup.base.layers)),
            "norm_taps": True,  # they differ in scale a hundredfold, which a short run would spend its steps undoing
        }

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        shapes = eagle_shapes(setup.base, setup.base.hidden_size, len(output), self.hidden_width)
        arrays = {
            name: normal(setup.rng, *shape) / 2 if len(shape) == 2 else np.ones(shape) for name, shape in shapes.items()
        }
        arrays |= {"output": output, **{name: np.zeros(shapes[name]) for name in ("attention_output", "down")}}
        return {f"{name}.weight": values for name, values in arrays.items()}

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        layer = EagleLayer(head)
        anchors = lesson.anchors
        positions = jnp.broadcast_to(jnp.arange(lesson.tokens.shape[1]), lesson.tokens.shape)
        fused = layer.fuse(jnp.split(lesson.features[..., lesson.width :].astype(jnp.float32), 3, -1))
        entries = layer.entries(fused, jnp.roll(lesson.tokens, -1, 1), positions)
        so_far = Tokens(positions, Rule.causal(positions, positions >= 0))
        states = lesson.at_anchors(fused)
        logits = []
        for ahead in range(self.rollout):
            # An anchor's drafts are a stream of their own, which leaves the text just before the anchor.
            drafts = Tokens(anchors + ahead, Rule(anchors.clip(max=0), 1 + anchors, anchors + ahead, anchors))
            so_far = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), so_far, drafts)
            tokens = lesson.path(ahead)[..., -1]
            states, entries = layer.advance(states, tokens, so_far.positions, so_far.mask, entries)
            logits.append(layer.logits(states))
        return logits
