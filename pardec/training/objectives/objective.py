"""What the trainer asks of a training method."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, Float

from pardec.core.definitions import default_name
from pardec.core.options import check_options
from pardec.core.resources import Resource
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.models.config import ModelConfig
from pardec.models.heads.eagle import usual_taps
from pardec.models.heads.head import Head
from pardec.models.heads.stored import StoredHead
from pardec.models.masking import Masking
from pardec.models.network import Network
from pardec.models.parameters import Weights
from pardec.training.features import Example, Tapping

Metrics = dict[str, Array]


class Setup(NamedTuple):
    """What an objective may know before training starts.

    Attributes:
        base: The architecture of the config's `model`.
        weights: Reads one of that model's tensors, as in `weights("embedding", "weight", shape)`.
        texts: The examples that are not held out, each with `tokens` and `is_answer` but without features.
        rng: The generator for initial weights, seeded by the config's `seed`.
        masking: The kind of the model that writes the answers, before any tuning.
        end_tokens: The tokens that end an answer.
        special_tokens: Returns the ids of the tokenizer's special tokens, by their text.
        from_scratch: Whether the model starts from random weights.
        features: What the recorder kept of the first example, or None if nothing was recorded.
        masks_only: Whether only an adapter for masks is learnt, so that the model stays as it is.
        tokenizer: The tokenizer of the answers. Its `encode_bare(text)` adds no special tokens.
        draft: The architecture of the run's draft model, if it has one.
    """

    base: ModelConfig
    weights: Weights
    texts: Sequence[Example]
    rng: np.random.Generator
    masking: Masking = Masking()
    end_tokens: Sequence[int] = ()
    special_tokens: Callable[[], Mapping[str, int]] = dict
    from_scratch: bool = False
    features: np.ndarray | None = None
    masks_only: bool = False
    tokenizer: Any = None
    draft: ModelConfig | None = None

    @property
    def taps(self) -> tuple[int, int, int]:
        """The layers whose inputs are `Lesson.tapped`."""
        return usual_taps(len(self.base.layers))


class Networks(NamedTuple):
    """The models that a loss is computed with. Gradients are taken for `model` and `head`.

    Attributes:
        model: The model being tuned, or None if it is frozen.
        head: The head being trained, or None if the objective has none.
        untuned: The model without LoRA's update or the adapter for masks, or None under another tuning.
        target: The model that `Objective.drafts_for` names, or None.
        resources: The values of the objective's `required_resources`, by key.
    """

    model: Network | None
    head: Head | None
    untuned: Network | None
    target: Network | None = None
    resources: Any = None


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """A training method: a frozen dataclass whose fields are a config's `options`. Write `batch` and `losses`.

    A draft head is easier to write as a `HeadObjective`.

    Attributes:
        name: What a config's `objective` calls it. By default `MyMethodObjective` is `my_method`.
        frozen: The names of the head's arrays that keep their initial values.
        adapts_masks: Whether it can train with `tuning=masks`.
        can_pack: Whether the key `pack` may put several examples into one row of its batch, as for `next_token`.
    """

    name: ClassVar[str]
    frozen: ClassVar[tuple[str, ...]] = ()
    adapts_masks: ClassVar[bool] = False
    can_pack: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = default_name(cls, suffix="Objective")

    def __post_init__(self) -> None:
        check_options(self)

    def check(self, config: Any) -> None:  # noqa: B027
        """Raises a `UsageError` if it cannot work with the config's other keys. It runs before anything is loaded."""

    def drafts_for(self) -> str | None:
        """Returns the target's Hub id or folder if the model learns to draft for one. The target writes the answers."""
        return None

    def required_resources(self) -> tuple[Resource[Any], ...]:
        """Returns the keys of the frozen models that the loss runs, such as `SelfDraft()` for the base."""
        return ()

    def keeps(self, text: Example) -> bool:
        """Returns whether to learn from an example that has its answer. Held-out ones are always kept."""
        return True

    def fitted(self, setup: Setup) -> Self:
        """Returns the objective adapted to this model and data, which the trainer then uses; by default itself."""
        return self

    def masking(self, before: Masking) -> Masking:
        """Returns the model's kind after tuning, given its kind before."""
        return before

    def strategy(self, masking: Masking) -> str:
        """Spells the strategy that decodes the held-out examples on a model of that kind. By default it is `name`."""
        return self.name

    def recorder(self, base: ModelConfig, masking: Masking) -> Strategy:
        """Returns the strategy that decodes the examples once, before training.

        Args:
            base: The architecture of the model that it runs on.
            masking: That model's kind.

        Returns:
            A strategy whose state ends in an array by position, which becomes an example's `features`. The default
            decodes plainly, and keeps the final hidden states and the inputs of three layers.
        """
        if not masking.is_causal:
            raise UsageError(f"{self.name} cannot take its answers from a {masking.kind} model. Set answers=given.")
        return Tapping(usual_taps(len(base.layers)), base.hidden_size)

    @classmethod
    def has_head(cls) -> bool:
        """Returns whether the class defines `new_head`."""
        return cls.new_head is not Objective.new_head

    def new_head(self, setup: Setup) -> StoredHead | None:
        """Returns the head with its initial arrays, or None if only the model is tuned."""
        return None

    @abc.abstractmethod
    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Any:
        """Turns examples into a batch, on the host.

        Args:
            examples: Each has the arrays `tokens`, `is_answer` and `features`, by position.
            lengths: The most tokens, and the most answer tokens, that any example has.
            rng: The generator for this step's noise.

        Returns:
            A pytree of NumPy arrays with a row for each example. Its shapes should depend only on `lengths` and the
            options, since each new shape compiles anew.
        """

    @abc.abstractmethod
    def losses(self, networks: Networks, batch: Any) -> tuple[Float[Array, ""], Metrics]:
        """Computes the loss, inside `jax.jit` and `jax.grad`.

        Args:
            networks: The models and the head.
            batch: What `batch` returned, or some of its rows under gradient accumulation.

        Returns:
            The loss as a mean over the rows, and a dict of further metrics. Its scalars are logged and plotted.
        """

    def measured(self, metrics: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns further arrays to store in the head, given the metrics' means over the held-out examples."""
        return {}


def mean_of_rows(values: Float[Array, "B T"], counted: Array) -> Float[Array, ""]:
    """Returns the mean of each row's mean, so that the gradient does not depend on how a batch is split."""
    return ((values * counted).sum(1) / counted.sum(1).clip(1)).mean()


def stacked(rows: Sequence[Any]) -> Any:
    """Returns a batch of rows that are pytrees of equal shapes."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def padded(rows: Sequence[np.ndarray], length: int, filler: int = 0) -> np.ndarray:
    result = np.full((len(rows), length, *rows[0].shape[1:]), filler, rows[0].dtype)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result
