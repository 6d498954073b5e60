"""What the objectives that tune a model on tokens share: rows of them, and their cross-entropy."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import UsageError
from pardec.kernels.operands import Rule
from pardec.models.network import Network
from pardec.training.features import Example
from pardec.training.objectives.objective import Metrics, Networks, Objective, stacked


class Exercise(NamedTuple):
    """The model's inputs, and which of its outputs are scored."""

    tokens: Int[np.ndarray, "*B L"]
    positions: Int[np.ndarray, "*B L"]
    rule: Rule
    sources: Int[np.ndarray, "*B A"]  # the slots that predict
    labels: Int[np.ndarray, "*B A"]
    weights: Float[np.ndarray, "*B A"]  # 0 for padding
    at_mask: Bool[np.ndarray, "*B A"]  # or else it is a next token


class Sheet:
    """Writes one row of an exercise."""

    def __init__(self, slots: int, targets: int):
        self._inputs = np.zeros((6, slots), np.int32)
        self._scored = np.zeros((3, targets), np.int32)
        self._weights = np.zeros(targets, np.float32)
        self._slots = 0
        self._targets = 0
        self._inputs[2] = -1  # the document of padding

    def add_inputs(
        self, tokens: Any, positions: Any, stream: Any = 0, block: Any = 0, fork: Any = 0, document: int = 0
    ) -> np.ndarray:
        """Appends tokens, and returns their slots. The labels are those of a `Rule`."""
        slots = self._slots + np.arange(len(tokens))
        self._slots += len(tokens)
        self._inputs[:, slots] = np.broadcast_arrays(tokens, positions, document, stream, block, fork)
        return slots

    def score(self, sources: np.ndarray, labels: np.ndarray, weights: Any, at_mask: Any) -> None:
        """Adds a loss for each of the slots `sources`, which should predict `labels`."""
        places = self._targets + np.arange(len(sources))
        self._targets += len(sources)
        self._scored[:, places] = np.broadcast_arrays(sources, labels, at_mask)
        self._weights[places] = weights

    def exercise(self) -> Exercise:
        inputs: Any = self._inputs
        tokens, positions, *rule = inputs
        sources, labels, at_mask = self._scored
        return Exercise(tokens, positions, Rule(*rule), sources, labels, self._weights, at_mask.astype(bool))


def scored_logits(model: Network, batch: Any, wanted: Any) -> Float[Array, "B A V"]:
    """Returns the logits at the batch's `sources`, and zeros where they are not wanted."""
    hidden, _ = model(batch.tokens, batch.positions, batch.rule, model.empty_cache(len(batch.tokens), 0))
    return model.logits(hidden[jnp.arange(len(hidden))[:, None], batch.sources], wanted)


@dataclasses.dataclass(frozen=True)
class TokenObjective(Objective):
    """Tunes the model itself to predict tokens. Write `sheet`."""

    can_pack = True
    has_both_losses: ClassVar[bool] = False

    def check(self, config: Any) -> None:
        if config.tuning == "frozen":
            raise UsageError(f"{self.name} changes the model itself. Set --config.tuning=lora or full.")

    @abc.abstractmethod
    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        """Returns one example's row of the batch."""

    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Exercise:
        return stacked([self.sheet(example, lengths, rng).exercise() for example in examples])

    def losses(self, networks: Networks, batch: Exercise) -> tuple[Array, Metrics]:
        assert networks.model is not None
        logits = scored_logits(networks.model, batch, batch.weights > 0)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        masked = (losses * batch.weights * batch.at_mask).sum(1).mean()
        following = (losses * batch.weights * ~batch.at_mask).sum(1).mean()
        parts = {"masked_loss": masked, "next_token_loss": following}
        return masked + following, parts if self.has_both_losses else {}
