import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.core.options import option
from pardec.errors import UsageError
from pardec.kernels.operands import Rule, Tokens
from pardec.models.heads.eagle import EagleLayer, eagle_shapes, usual_taps
from pardec.models.heads.head import Head
from pardec.models.heads.layer import attention_sizes
from pardec.training.objectives.heads import TEACHER_TEMPERATURE_HELP, VOCABULARY_HELP, HeadObjective
from pardec.training.objectives.layers import (
    INTERMEDIATE_SIZE_HELP,
    head_attention,
    initial_weights,
    usual_intermediate_size,
)
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Setup

ROLLOUT_HELP = "The draft depth that is trained; decoding may go deeper."


@dataclasses.dataclass(frozen=True)
class EagleObjective(HeadObjective):
    """Trains EAGLE-3's layer by training-time test: it drafts on from its own states, as it will when decoding."""

    vocabulary: int = option(2048, VOCABULARY_HELP, low=1)
    teacher_temperature: float = option(0.5, TEACHER_TEMPERATURE_HELP, low=0)
    rollout: int = option(2, ROLLOUT_HELP, low=1, high=16)
    hidden_width: int | None = option(None, INTERMEDIATE_SIZE_HELP, low=1)
    image_pool: int = option(8, "The number of a vision-language model's image tokens that are pooled into one.", low=1)

    def sizes(self, setup: Setup) -> dict[str, Any]:
        images = {"image_token": setup.masking.image_token} if setup.masking.source == "image" else {}
        return super().sizes(setup) | {
            **images,
            **attention_sizes(head_attention(setup.base)),
            "taps": usual_taps(len(setup.base.layers)),
            "norm_taps": True,  # they differ in scale a hundredfold, which a short run would spend its steps undoing
        }

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        base = setup.base
        if (per_tile := getattr(base.encoder, "tokens_per_tile", 0)) % self.image_pool:
            raise UsageError(
                f"image_pool={self.image_pool} does not divide a tile's {per_tile} tokens. Choose one that does."
            )
        intermediate_size = self.hidden_width or usual_intermediate_size(base)
        shapes = eagle_shapes(head_attention(base), base.hidden_size, intermediate_size)
        return initial_weights(setup.rng, shapes) | {"output.weight": output}

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        layer = EagleLayer(head)
        anchors = lesson.anchors
        positions = lesson.positions
        fused = layer.fuse(lesson.tapped) if head.sizes["taps"] else lesson.all_hidden
        following = jnp.roll(lesson.tokens, -1, 1)
        if layer.pools_images:
            slots, shares = layer.slots(lesson.tokens)
            keys, values = (_pooled(each, slots, shares) for each in layer.entries(fused, following, slots))
            entries = keys, values
            anchors = jnp.where(anchors < 0, -1, lesson.at_anchors(slots))
        else:
            entries = layer.entries(fused, following, positions)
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


@jax.vmap
def _pooled(entries: Array, slots: Array, shares: Array) -> Array:
    return jax.ops.segment_sum(entries * shares[:, None, None], slots, len(slots))
