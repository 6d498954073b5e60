"""What a policy is given, and what it may return."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

MAX_REVISIONS = 16  # the largest `Edit.max_revisions`
MAX_PASSES_PER_TOKEN = 2 * MAX_REVISIONS + 2  # each revision may re-mask and unmask; then the block closes


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What a policy sees of one row's open block: the model's predictions for its masks and for its known tokens.

    Probabilities are the model's own, before processors, temperature and filters. In `confidence`, `margin` and
    `entropy`, known tokens and padding count as certain, so shortening the canvas changes none of them.

    Attributes:
        masked: The positions that may be unmasked.
        tokens: For a mask, the token drawn with the user's settings. Elsewhere, the token that stands there.
        confidence: The probability of the token drawn for a mask, and 1 elsewhere.
        margin: The gap between a mask's two largest probabilities, and 1 elsewhere.
        entropy: The entropy of a mask's distribution in nats, and 0 elsewhere.
        noise: Standard Gumbel noise, new in each pass.
        score: Each mask's rank by the strategy's `order`. Higher goes first.
        rounds: The passes in which the policy has acted on this block.
        initial_masks: The block's masks before the first of those.
        revisable: The known tokens that may be re-masked or rewritten: those that an `Edit` wrote and did not freeze.
        known_confidence: The probability that this pass gives to a revisable token, and 1 elsewhere.
        written_confidence: The probability that a token had in the pass that wrote it; 1 for masks and given tokens.
        replacements: The token that this pass drew for a revisable position. Elsewhere it equals `tokens`.
        replacement_confidence: Its probability. Elsewhere it equals `confidence`.
        revisions: How often each position has been re-masked or rewritten.
        filter: Learn2PD's trained head, for the policy `learned`.

    Example:
        This policy unmasks the two best masks, and any other that is nearly certain.

        >>> @pardec.policy
        ... def two_or_certain(seen):
        ...     return seen.best(2) | (seen.confidence > 0.99)
    """

    masked: Bool[Array, " W"]
    tokens: Int[Array, " W"]
    confidence: Float[Array, " W"]
    margin: Float[Array, " W"]
    entropy: Float[Array, " W"]
    noise: Float[Array, " W"]
    score: Float[Array, " W"]
    rounds: Int[Array, ""]
    initial_masks: Int[Array, ""]
    revisable: Bool[Array, " W"]
    known_confidence: Float[Array, " W"]
    written_confidence: Float[Array, " W"]
    replacements: Int[Array, " W"]
    replacement_confidence: Float[Array, " W"]
    revisions: Int[Array, " W"]
    filter: Any = None

    @property
    def ranking(self) -> Int[Array, " W"]:
        """The positions from the best mask to the worst, and then the others. The leftmost wins a tie."""
        return jnp.lexsort((-self.score, ~self.masked))

    def best(self, count: Int[Array, ""] | int) -> Bool[Array, " W"]:
        """Marks the first `count` positions of the ranking."""
        return jnp.argsort(self.ranking) < count

    def first(self, size: int) -> "Predictions":
        """Returns the predictions for the first `size` positions."""
        arrays = {name: value[:size] for name, value in vars(self).items() if name != "filter" and value.ndim}
        return dataclasses.replace(self, **arrays)


class Edit(NamedTuple):
    """What a policy returns in order to re-mask or rewrite tokens of the open block, as well as unmask them.

    The tokens that an edit writes stay revisable, and so are not yet output, until it freezes them or the block
    closes. A block closes when it has no masks and a pass changes nothing. Each field but the last has a boolean
    for every position of the block, or one for all. A plain array `chosen` means `Edit(chosen, freeze=True)`.

    Attributes:
        unmask: The masks that get their drawn token. If the edit would change nothing, the best mask does.
        remask: The revisable tokens that become masks again. This goes before `rewrite`.
        rewrite: The revisable tokens that give way to `Predictions.replacements`.
        freeze: The positions whose token, after this edit, is final.
        max_revisions: A position that has been re-masked or rewritten this often keeps its next token, so that
            decoding ends whatever the policy does. It is a Python integer from 0 to 16.

    Example:
        This policy takes back any token that the model has come to doubt.

        >>> @pardec.policy
        ... def second_thoughts(seen):
        ...     return pardec.Edit(unmask=seen.confidence > 0.5, remask=seen.known_confidence < 0.1)
    """

    unmask: Bool[Array, " W"] | bool = False
    remask: Bool[Array, " W"] | bool = False
    rewrite: Bool[Array, " W"] | bool = False
    freeze: Bool[Array, " W"] | bool = False
    max_revisions: int = 4
