"""What the objectives of draft heads share: a trimmed vocabulary, batches of features, and the loss of a draft."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from pardec.core.options import option
from pardec.kernels.operands import Rule
from pardec.kernels.products import product
from pardec.models.heads.eagle import usual_taps
from pardec.models.heads.head import VOCABULARY, Head
from pardec.models.heads.stored import StoredHead
from pardec.training.features import Example, join_features
from pardec.training.objectives.lesson import Lesson
from pardec.training.objectives.objective import Metrics, Networks, Objective, Setup, mean_of_rows, padded

TEACHER = "teacher"  # the rows of the base model's LM head for the head's vocabulary; needed in training only

# The help of the options to which subclasses give other defaults.
VOCABULARY_HELP = "The size of the head's vocabulary, which has the tokens most frequent in the answers."
DECAY_HELP = "Each draft token's loss weighs this much of the one before."
TEACHER_TEMPERATURE_HELP = "Distil the base model's distribution at this temperature; 0 learns the text."


@dataclasses.dataclass(frozen=True)
class HeadObjective(Objective):
    """Trains a draft head. Write `init` and `guesses`, or for a head that predicts no tokens `init` and `draft_loss`.

    The loss is the mean of the draft tokens' cross-entropies, in which number `ahead` weighs `decay ** ahead`.
    If the base model is tuned too, its next-token loss is added. A `HeadDrafter` of the same name drafts with the head.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class LinearObjective(pardec.training.HeadObjective):
        ...     def init(self, setup, output):
        ...         return {"output.weight": output}
        ...
        ...     def guesses(self, head, lesson):
        ...         return [head.linear("output", lesson.hidden)]
    """

    vocabulary: int = option(1024, VOCABULARY_HELP, low=1)
    decay: float = option(0.8, DECAY_HELP, low=0)
    teacher_temperature: float = option(0.0, TEACHER_TEMPERATURE_HELP, low=0)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "draft_loss" in vars(cls) and cls.guesses is HeadObjective.guesses:  # a head that predicts no tokens
            cls.guesses = lambda *_: ()  # type: ignore[method-assign]

    @abc.abstractmethod
    def init(self, setup: Setup, output: Float[np.ndarray, "W E"]) -> dict[str, np.ndarray]:
        """Returns the head's initial arrays.

        Args:
            setup: The base model and the data.
            output: The rows of the base model's LM head for the head's vocabulary.

        Returns:
            NumPy arrays by name, such as `mix.weight` for `head.linear("mix", x)`. They become float32, and all are
            learnt but those that `frozen` names.
        """

    @abc.abstractmethod
    def guesses(self, head: Head, lesson: Lesson) -> Sequence[Float[Array, "B A W"]]:
        """Computes the draft logits at each anchor at which a draft starts.

        Args:
            head: The arrays being learnt.
            lesson: The batch.

        Returns:
            Logits over the head's vocabulary for the first token after the root, for the second, and so on.
        """

    def sizes(self, setup: Setup) -> dict[str, Any]:
        """Returns the JSON values that become `head.sizes`: the options, and the hidden size as `width`."""
        cap = {"logit_cap": setup.base.logit_cap} if setup.base.logit_cap else {}
        return {"width": setup.base.hidden_size, **cap, **dataclasses.asdict(self)}

    def new_head(self, setup: Setup) -> StoredHead:
        """Chooses the head's vocabulary, and returns the head with the arrays of `init`."""
        base = setup.base
        answers = np.concatenate([text.tokens[text.is_answer] for text in setup.texts])
        counts = np.bincount(answers, minlength=base.vocab_size)
        vocabulary = np.sort(np.argsort(-counts, kind="stable")[: self.vocabulary]).astype(np.int32)
        lm_head = "embedding" if base.tied_embeddings else "head"
        rows = setup.weights(lm_head, "weight", (base.vocab_size, base.hidden_size))
        output = rows[vocabulary].astype(np.float32) * np.float32(base.logit_scale)
        arrays = {name: np.asarray(values, np.float32) for name, values in self.init(setup, output).items()}
        return StoredHead(self.name, self.sizes(setup), arrays | {VOCABULARY: vocabulary, TEACHER: output})

    def batch(self, examples: Sequence[Example], lengths: tuple[int, int], rng: np.random.Generator) -> Any:
        """Returns tokens, `is_answer`, features and anchors. A subclass may append `Lesson.chosen`."""
        anchors = [np.flatnonzero(each.is_answer[2:]).astype(np.int32) for each in examples]
        tokens, is_answer, features = (padded(field, lengths[0]) for field in zip(*examples, strict=True))
        return tokens, is_answer, features, padded(anchors, lengths[1], -1)

    def losses(self, networks: Networks, batch: Any) -> tuple[Float[Array, ""], Metrics]:
        """Makes a `Lesson` of the batch, and returns its `draft_loss` plus a tuned model's next-token loss."""
        model = networks.model
        head = networks.head
        tokens, is_answer, features, anchors, *chosen = batch
        assert head is not None
        metrics = {}
        if model is not None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
            hidden, cache = model(
                tokens, positions, Rule.causal(positions, positions >= 0), model.empty_cache(len(tokens), 0)
            )
            features = join_features(hidden, cache.layer_inputs, usual_taps(model.num_layers))
            logits = model.logits(hidden[:, :-1], is_answer[:, 1:])
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
            metrics["next_token_loss"] = mean_of_rows(losses, is_answer[:, 1:])
        lesson = Lesson(tokens, features, anchors, anchors, None, head.sizes["width"], *chosen)
        lesson = lesson._replace(resources=networks.resources)
        loss, own_metrics = self.draft_loss(head, self._with_targets(head, lesson))
        return loss + metrics.get("next_token_loss", 0), metrics | own_metrics

    def draft_loss(self, head: Head, lesson: Lesson) -> tuple[Float[Array, ""], Metrics]:
        """Computes the head's part of the loss, by default from `guesses`.

        Args:
            head: The arrays being learnt.
            lesson: The batch.

        Returns:
            The loss as a mean over the rows, and a dict of further metrics.
        """
        return self.weighed([lesson.score(logits, ahead) for ahead, logits in enumerate(self.guesses(head, lesson))])

    def weighed(self, scores: Sequence[tuple[Array, Array]]) -> tuple[Float[Array, ""], Metrics]:
        """Combines the draft tokens' scores.

        Args:
            scores: What `Lesson.score` returns for each draft token, in order.

        Returns:
            The `decayed` loss, and the metrics `accuracy`, of the first draft token's top choice, and `accuracies`, by
            draft token and rank.
        """
        losses, accuracies = map(jnp.stack, zip(*scores, strict=True))
        return self.decayed(losses), {"accuracy": accuracies[0, 0], "accuracies": accuracies}

    def decayed(self, losses: Float[Array, " drafts"]) -> Float[Array, ""]:
        """Returns the mean of the draft tokens' losses, in which number `ahead` weighs `decay ** ahead`."""
        weights = self.decay ** jnp.arange(len(losses))
        return losses @ weights / weights.sum()

    def _with_targets(self, head: Head, lesson: Lesson) -> Lesson:
        wanted = lesson.at_anchors(lesson.tokens, 2)
        places = jnp.searchsorted(head.vocabulary, wanted)
        lesson = lesson._replace(labels=jnp.where(head.vocabulary[places] == wanted, places, -1))
        if not self.teacher_temperature:
            return lesson
        hidden = jax.lax.stop_gradient(lesson.at_anchors(lesson.features[..., : lesson.width], 1))
        logits = product("bae,we->baw", hidden.astype(head.kernels.dtype), head.arrays[TEACHER])
        if cap := head.sizes.get("logit_cap"):
            logits = cap * jnp.tanh(logits / cap)
        return lesson._replace(teacher=jax.nn.softmax(logits / self.teacher_temperature))


def normal(rng: np.random.Generator, outputs: int, inputs: int) -> Float[np.ndarray, "outputs inputs"]:
    """Returns a random matrix that keeps the scale of its input."""
    return rng.normal(0, inputs**-0.5, (outputs, inputs))
