import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.core.options import option
from pardec.kernels.operands import Past, Rule, Tokens
from pardec.models.heads import eagle
from pardec.models.heads.head import Head
from pardec.models.heads.published import eagle_shapes
from pardec.models.rope import read_rope
from pardec.training.objectives.heads import HeadObjective, Lesson, normal
from pardec.training.objectives.objective import Setup


@dataclasses.dataclass(frozen=True)
class EagleObjective(HeadObjective):
    """Training-time test: from every anchor the layer drafts on from its own states, as it will when decoding."""

    vocabulary: int = option(2048, "Outputs of the head: the tokens most frequent in the answers.", low=1)
    teacher_temperature: float = option(
        0.5, "Learn the base model's law at this temperature; 0 learns the text.", low=0
    )
    rollout: int = option(2, "Guesses in a row that are trained; decoding may go deeper.", low=1, high=16)
    hidden_width: int | None = option(None, "Of the MLP; none is the base model's.", low=1)

    def sizes(self, setup: Setup) -> dict[str, Any]:
        base = setup.base
        rope = base.layers[-1].rope or read_rope({"rope_theta": 10_000.0}, base.head_size, base.context)
        attention = {"kv_heads": base.kv_heads, "head_size": base.head_size, "rope": dataclasses.astuple(rope)}
        # The taps differ in scale a hundredfold, which a short run would spend its steps undoing.
        return super().sizes(setup) | attention | {"taps": eagle.usual_taps(len(base.layers)), "norm_taps": True}

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        layer = dataclasses.replace(setup.base, mlp_width=self.hidden_width or setup.base.mlp_width)
        shapes = eagle_shapes(layer, layer.width, len(output))
        arrays = {
            name: normal(setup.rng, *shape) / 2 if len(shape) == 2 else np.ones(shape) for name, shape in shapes.items()
        }
        arrays |= {"output": output, **{name: np.zeros(shapes[name]) for name in ("attention_output", "down")}}
        return {f"{name}.weight": values for name, values in arrays.items()}

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        anchors, positions = lesson.anchors, jnp.broadcast_to(jnp.arange(lesson.tokens.shape[1]), lesson.tokens.shape)
        fused = eagle.fuse(head, jnp.split(lesson.features[..., lesson.width :].astype(jnp.float32), 3, -1))
        entries = eagle.entries(head, fused, jnp.roll(lesson.tokens, -1, 1), positions)
        rows = Tokens(positions, Rule.causal(positions, positions >= 0))
        nothing = entries.keys.swapaxes(1, 2)[:, :, :0]
        no_past = Past(nothing, nothing, positions[:, :0], positions[:, 0])

        states, guesses = lesson.at_anchors(fused), []
        for ahead in range(self.rollout):
            # An anchor's drafts are a stream of their own, which leaves the text just before the anchor.
            drafts = Tokens(anchors + ahead, Rule(anchors.clip(max=0), 1 + anchors, anchors + ahead, anchors))
            rows = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), rows, drafts)
            states, entries = eagle.advance(head, states, lesson.path(ahead)[..., -1], entries, rows, no_past)
            guesses.append(eagle.logits(head, states))
        return guesses
