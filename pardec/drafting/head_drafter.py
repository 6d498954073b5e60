"""A drafter for one row that drafts with a trained head."""

import copy
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from pardec.core.model import Cache
from pardec.core.ranking import top_k
from pardec.core.resources import Resource, Resources, TrainedHead
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State
from pardec.drafting.drafter import Drafter, RowByRow
from pardec.drafting.proposal import Outcome, Proposal
from pardec.drafting.step import BatchDrafter
from pardec.drafting.tree import Tree
from pardec.models.heads.head import Head


def likeliest(
    head: Head, logits: Float[Array, "*rows W"], count: int
) -> tuple[Int[Array, "*rows k"], Float[Array, "*rows k"]]:
    """Picks a head's top-k tokens.

    Args:
        head: The head.
        logits: Its logits, over its own vocabulary.
        count: How many to pick, at most.

    Returns:
        The tokens as ids of the target, best first, and their draft probabilities.

    Example:
        >>> tokens, probabilities = pardec.likeliest(head, head.linear("output", hidden), 3)
    """
    best, places = top_k(logits, min(count, logits.shape[-1]))
    return head.vocabulary[places], jnp.exp(best - jax.nn.logsumexp(logits, -1, keepdims=True))


@dataclasses.dataclass(frozen=True)
class HeadDrafter(Drafter):
    """Drafts with `self.head`, which the objective of the same name has trained.

    Unless `init` and `absorb` say otherwise, the state is the hidden state from which the target predicted the root.

    Attributes:
        head_kind: The objective's name, where it is not this strategy's own.

    Example:
        >>> class Skip(pardec.HeadDrafter):
        ...     def propose(self, hidden, row):
        ...         tokens, probabilities = self.likeliest(self.head.linear("output", hidden), 3)
        ...         return pardec.Tree.branches(tokens[:, None], chances=probabilities[:, None])
    """

    head_kind: ClassVar[str | None] = None

    @property
    def head(self) -> Head:
        """The head, inside the drafter's methods. It is short for `row.resources[TrainedHead(kind)]`."""
        return vars(self)["_resources"][TrainedHead(self.head_kind or self.name)]

    def head_passes(self) -> int:
        """Returns how often a draft runs the head, one pass after the other."""
        return 1

    def head_passes_for(self, tree: Tree) -> ArrayLike:
        """Returns how many of those passes this tree took, for a drafter that may stop early."""
        return self.head_passes()

    def init(self, row: Row) -> State:
        return jnp.zeros(row.hidden_size)

    def absorb(self, state: State, row: Row, seen: Chunk | Outcome, final: Bool[Array, " T"]) -> State:
        """Takes in new text, from prefill or from a verifying pass. It stands for both `observe` and `update`.

        Args:
            state: Its own.
            row: The row, which already has that text.
            seen: The chunk or the outcome.
            final: Which of its positions have joined the text.

        Returns:
            The new state.
        """
        return self.newest(state, seen.hidden, final)

    def observe(self, state: State, row: Row, chunk: Chunk) -> State:
        return self.absorb(state, row, chunk, chunk.valid)

    def update(self, state: State, row: Row, outcome: Outcome) -> State:
        return self.absorb(state, row, outcome, outcome.accepted)

    def likeliest(
        self, logits: Float[Array, "*rows W"], count: int
    ) -> tuple[Int[Array, "*rows k"], Float[Array, "*rows k"]]:
        """Returns the head's top-k tokens as ids of the target, and their draft probabilities."""
        return likeliest(self.head, logits, count)

    @staticmethod
    def newest(old: Float[Array, " E"], values: Float[Array, "T E"], final: Bool[Array, " T"]) -> Float[Array, " E"]:
        """Returns the last of the values that `final` marks, or `old` if it marks none."""
        return jnp.where(final.any(), values[final.cumsum().argmax()], old)

    @staticmethod
    def stored(
        cache: Float[Array, "G S D"], new: Float[Array, "T G D"], positions: Int[Array, " T"], final: Bool[Array, " T"]
    ) -> Float[Array, "G S D"]:
        """Returns a head's keys or values by position, with those of the new ones that `final` marks."""
        slots = jnp.where(final, positions, cache.shape[1])
        return cache.at[jnp.arange(len(cache)), slots[:, None]].set(new, mode="drop")

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (TrainedHead(self.head_kind or self.name),)

    def as_batch_drafter(self) -> BatchDrafter:
        return _HeadRowByRow(self)

    def _bound(self, resources: Resources) -> Self:
        """Returns a copy on which `self.head` works, for the length of one call."""
        bound = copy.copy(self)
        vars(bound)["_resources"] = resources
        return bound


@dataclasses.dataclass(frozen=True)
class _HeadRowByRow(RowByRow):
    name = RowByRow.name

    drafter: HeadDrafter

    def propose(self, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
        proposal, state = super().propose(state, rows, cache)
        passes = jax.vmap(self.drafter._bound(rows.resources).head_passes_for)(proposal.tree)
        return dataclasses.replace(proposal, draft_passes=passes), state

    def continue_draft(self, state: State, rows: Row) -> list[Tree]:
        """A head needs the target's hidden state, which a draft token does not have."""
        return []
