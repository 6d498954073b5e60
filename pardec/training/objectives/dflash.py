import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from pardec.core.options import option
from pardec.errors import UsageError
from pardec.models.blocks.block import Block
from pardec.models.blocks.mlp import MLP
from pardec.models.config import ModelConfig
from pardec.models.heads.dflash import PREDECESSORS, SUCCESSORS, DFlashNetwork
from pardec.models.heads.eagle import usual_taps
from pardec.models.heads.head import Head
from pardec.models.heads.layer import attention_sizes
from pardec.models.heads.published.dflash import backbone_shapes, filter_names
from pardec.training.features import Example
from pardec.training.objectives.heads import TEACHER_TEMPERATURE_HELP, VOCABULARY_HELP, HeadObjective, normal
from pardec.training.objectives.layers import (
    INTERMEDIATE_SIZE_HELP,
    head_attention,
    initial_weights,
    usual_intermediate_size,
)
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Metrics, Setup, mean_of_rows, padded

FILTER_TAPS = 2
FILTER_GROUP = 16


@dataclasses.dataclass(frozen=True)
class DFlashObjective(HeadObjective):
    """Trains DFlash on blocks at random places of each answer. The target's embedding and LM head stay as they are."""

    name = "dflash"
    frozen = ("output.weight",)

    vocabulary: int = option(2048, VOCABULARY_HELP, low=1)
    teacher_temperature: float = option(0.5, TEACHER_TEMPERATURE_HELP, low=0)
    method: Literal["dflash", "dspark", "dflash2"] = option(
        "dflash", "The kind of head. dspark adds a Markov and a confidence head; dflash2, convolutions and a selector."
    )
    block: int = option(8, "The number of positions in the head's pass, the root included.", low=2, high=32)
    anchors: int = option(32, "The number of blocks that are trained in each example.", low=1)
    layers: int = option(2, "The number of the head's layers.", low=1)
    hidden_width: int | None = option(None, INTERMEDIATE_SIZE_HELP, low=1)
    rank: int = option(64, "The rank of dspark's Markov head, or of dflash2's selector.", low=1)
    candidates: int = option(
        16, "The number of top-k tokens at a position that dflash2's selector chooses from.", low=1
    )

    def sizes(self, setup: Setup) -> dict[str, Any]:
        base = setup.base
        counts = np.bincount(np.concatenate([text.tokens for text in setup.texts]), minlength=base.vocab_size)
        return super().sizes(setup) | {
            "layers": [attention_sizes(head_attention(base)) | {"causal": False}] * self.layers,
            "taps": usual_taps(len(base.layers)),
            "tap_scales": _tap_scales(setup),
            "mask_token": base.vocab_size - 1 - int(counts[::-1].argmin()),  # the last of the rarest
            "shifted": self.method == "dspark",
        }

    def init(self, setup: Setup, output: np.ndarray) -> dict[str, np.ndarray]:
        base = setup.base
        hidden_size = base.hidden_size
        attention = head_attention(base).clone(query_key_norm=base.norm)
        block = Block(attention, MLP(self.hidden_width or usual_intermediate_size(base)))
        config = ModelConfig(
            vocab_size=base.vocab_size, context=1, hidden_size=hidden_size, layers=(block,) * self.layers
        )
        arrays = initial_weights(setup.rng, backbone_shapes(config, 3 * hidden_size)) | {"output.weight": output}
        if self.method == "dflash":
            return arrays
        arrays[f"{PREDECESSORS}.weight"] = setup.rng.normal(size=(base.vocab_size, self.rank))
        arrays[f"{SUCCESSORS}.weight"] = np.zeros((len(output), self.rank))
        if self.method == "dspark":
            return arrays | {
                "confidence.weight": np.zeros((1, hidden_size + self.rank)),
                "confidence.bias": np.zeros(1),
            }
        if hidden_size % FILTER_GROUP:
            raise UsageError(f"DFlash2 needs a hidden size that is a multiple of {FILTER_GROUP}. Use another method.")
        identity = np.zeros((2, FILTER_TAPS, hidden_size))
        identity[:, 0] = 1
        for name in filter_names(self.layers):
            arrays[f"{name}.base"] = identity
            arrays[f"{name}.weight"] = np.zeros((identity.size // FILTER_GROUP, hidden_size))
        return arrays | {"selector.weight": normal(setup.rng, self.rank, hidden_size)}

    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Any:
        chosen = [rng.permutation(each.is_answer[2:].sum())[: self.anchors].astype(np.int32) for each in examples]
        return *super().batch(examples, lengths, rng), padded(chosen, min(self.anchors, lengths[1]), -1)

    def guesses(self, head: Head, lesson: Lesson) -> list[Array]:
        return list(head.logits(self._states(head, lesson)))

    def draft_loss(self, head: Head, lesson: Lesson) -> tuple[Float[Array, ""], Metrics]:
        if self.method == "dflash":
            return super().draft_loss(head, lesson)
        network = DFlashNetwork(head)
        states = self._states(head, lesson)
        logits = head.logits(states)
        slots = range(len(states))
        previous = jnp.stack([lesson.at_chosen(lesson.path(slot)[..., -1]) for slot in slots])
        wanted = jnp.stack([lesson.distribution(slot, logits.shape[-1]) for slot in slots])
        if self.method == "dspark":
            logits = network.given(previous, states, logits)
            acceptance = jax.lax.stop_gradient(jnp.minimum(wanted, jax.nn.softmax(logits)).sum(-1))
            own_losses = optax.sigmoid_binary_cross_entropy(network.confidence(previous, states), acceptance)
        else:  # a token that is not among the candidates teaches the selector nothing
            places, scores = network.selected(previous, states, logits)
            own_losses = optax.softmax_cross_entropy(scores, jnp.take_along_axis(wanted, places, -1))
        loss, metrics = self.weighed([lesson.score(logits[slot], slot) for slot in slots])
        own_loss = self.decayed(jnp.stack([mean_of_rows(own_losses[slot], lesson.reaches(slot)) for slot in slots]))
        return loss + own_loss, metrics

    def _states(self, head: Head, lesson: Lesson) -> Float[Array, "K B a E"]:
        network = DFlashNetwork(head)
        cached = network.entries(lesson.tapped, lesson.positions)

        def states(roots: Int[Array, " B"], starts: Int[Array, " B"]) -> Float[Array, "K B E"]:
            return network.states(roots, starts, cached).swapaxes(0, 1)

        roots = lesson.at_chosen(lesson.path(0)[..., 0])
        return jax.vmap(states, in_axes=1, out_axes=2)(roots, lesson.at_chosen(lesson.anchors) + 1)


def _tap_scales(setup: Setup) -> list[float]:
    """The taps differ in scale a hundredfold. Unlike a norm, a constant power of two can be folded into an export."""
    if setup.features is None:
        return [1.0] * 3
    tapped = np.split(setup.features.astype(np.float32), 4, -1)[1:]
    sizes = [np.median(np.sqrt((x**2).mean(-1))).clip(1e-6) for x in tapped]
    return [2.0 ** -round(np.log2(size)) for size in sizes]
