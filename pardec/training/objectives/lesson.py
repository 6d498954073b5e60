"""A training batch as a draft head sees it, and the loss of one draft token."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.training.objectives.objective import mean_of_rows

RANKS = 10  # of a head's top-k tokens, whose accuracies are measured


class Lesson(NamedTuple):
    """A training batch as a draft head sees it.

    At a training position t, an anchor, the head has the hidden state of token t and the root, which is token t + 1.
    Its draft token number `ahead`, from 0, is for token t + 2 + ahead. In shapes, L counts a row's positions, A its
    anchors, and a those anchors at which a draft starts.

    Attributes:
        tokens: Each example's prompt and answer, padded with 0.
        features: The final hidden state at each position, and then the input of each tapped layer.
        anchors: The positions t whose token t + 2 belongs to an answer, padded with -1.
        labels: Each anchor's token t + 2 as an index into the head's vocabulary, or -1 if that lacks it.
        teacher: The base model's distribution for that token over the head's vocabulary, or None if the option
            `teacher_temperature` is 0.
        width: The base model's hidden size.
        chosen: The indices of the anchors at which drafts start, padded with -1, or None if they start at all of them.
            An objective sets it by appending an array to what `HeadObjective.batch` returns.
        resources: The values of the objective's `required_resources`, by key.
    """

    tokens: Int[Array, "B L"]
    features: Float[Array, "B L F"]
    anchors: Int[Array, "B A"]
    labels: Int[Array, "B A"]
    teacher: Float[Array, "B A W"] | None
    width: int
    chosen: Int[Array, "B a"] | None = None
    resources: Any = None

    @property
    def positions(self) -> Int[Array, "B L"]:
        """The position of each token."""
        return jnp.broadcast_to(jnp.arange(self.tokens.shape[1]), self.tokens.shape)

    @property
    def tapped(self) -> list[Float[Array, "B L E"]]:
        """The input of each of the three layers that `Setup.taps` names."""
        return jnp.split(self.features[..., self.width :].astype(jnp.float32), 3, -1)

    @property
    def hidden(self) -> Float[Array, "B A E"]:
        """The final hidden state at each anchor, from which the base model predicted the root."""
        return self.at_anchors(self.features[..., : self.width]).astype(jnp.float32)

    @property
    def all_hidden(self) -> Float[Array, "B L E"]:
        """The final hidden state at every position."""
        return self.features[..., : self.width].astype(jnp.float32)

    def path(self, ahead: int) -> Int[Array, "B A ahead+1"]:
        """Returns the tokens that a draft token follows.

        Args:
            ahead: The draft token's number, from 0.

        Returns:
            For each anchor, the root and the `ahead` tokens of the text after it.

        Example:
            >>> roots = lesson.path(0)[..., 0]
        """
        return jnp.stack([self.at_anchors(self.tokens, 1 + offset) for offset in range(ahead + 1)], -1)

    def at_anchors(self, values: Array, offset: int = 0) -> Array:
        """Turns values by position into values by anchor.

        Args:
            values: An array with an entry for each row and position.
            offset: How many positions after the anchor to read. It is clipped to the row.

        Returns:
            An entry for each row and anchor.
        """
        return values[jnp.arange(len(values))[:, None], (self.anchors + offset).clip(0, values.shape[1] - 1)]

    def at_chosen(self, values: Array, ahead: int = 0) -> Array:
        """Turns values by anchor into values by draft.

        Args:
            values: An array with an entry for each row and anchor.
            ahead: How many anchors after the draft's start to read. It wraps around; see `reaches`.

        Returns:
            An entry for each row and each anchor at which a draft starts.
        """
        if self.chosen is None:
            return jnp.roll(values, -ahead, 1)
        return values[jnp.arange(len(values))[:, None], (self.chosen + ahead) % values.shape[1]]

    def run_with(self, model: Any, others: Int[Array, "B a"]) -> tuple[Float[Array, "B L E"], Float[Array, "B a E"]]:
        """Runs a model once on the text and on alternatives to its tokens.

        Args:
            model: A model, such as one from `resources`.
            others: A token in place of token t + 2, for each of the first anchors. It sees the text before it.

        Returns:
            The hidden states of the text, and those of `others`.
        """
        batch, length = self.tokens.shape
        positions = jnp.concatenate([self.positions, self.anchors[:, : others.shape[1]] + 2], 1)
        slots = jnp.arange(positions.shape[1])
        mask = (slots[:, None] == slots) | ((slots < length) & (slots < positions[..., None]))
        hidden, _ = model(jnp.concatenate([self.tokens, others], 1), positions, mask, model.empty_cache(batch, 0))
        return hidden[:, :length], hidden[:, length:]

    def distribution(self, ahead: int, outputs: int) -> Float[Array, "B a W"]:
        """Returns the distribution that a draft token should have.

        Args:
            ahead: The draft token's number, from 0.
            outputs: The size of the head's vocabulary.

        Returns:
            The teacher's distribution, or without a teacher the one-hot label.
        """
        if self.teacher is None:
            return jax.nn.one_hot(self.at_chosen(self.labels, ahead), outputs)
        return self.at_chosen(self.teacher, ahead)

    def score(self, logits: Float[Array, "B a W"], ahead: int) -> tuple[Float[Array, ""], Float[Array, " ranks"]]:
        """Scores a head's logits for one draft token, wherever the answer `reaches` it.

        Args:
            logits: The draft logits over the head's vocabulary.
            ahead: The draft token's number, from 0.

        Returns:
            The mean cross-entropy against `distribution`, where the vocabulary has the text's token, and how often
            that token has each of the first ten ranks.
        """
        labels = self.at_chosen(self.labels, ahead)
        counted = self.reaches(ahead)
        right = jnp.take_along_axis(logits, labels[..., None], -1)
        expected = right[..., 0] if self.teacher is None else (self.at_chosen(self.teacher, ahead) * logits).sum(-1)
        ranks = jnp.where(labels < 0, -1, (logits > right).sum(-1))
        accuracies = jnp.stack([mean_of_rows(ranks == rank, counted) for rank in range(min(RANKS, logits.shape[-1]))])
        return mean_of_rows(jax.nn.logsumexp(logits, -1) - expected, counted & (labels >= 0)), accuracies

    def reaches(self, ahead: int) -> Bool[Array, "B a"]:
        """Returns for each draft whether its answer goes on as far as draft token `ahead`. Padding never does."""
        starts = self.at_chosen(self.anchors)
        if self.chosen is not None:
            starts = jnp.where(self.chosen < 0, -1, starts)
        return (starts >= 0) & (self.at_chosen(self.anchors, ahead) == starts + ahead)
