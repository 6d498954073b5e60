"""The simplest way to write a drafter: four methods that each see one row."""

import abc
import dataclasses
from typing import Any, Self

from jaxtyping import Array, Float

from pardec.core import contracts
from pardec.core.contracts import each_row
from pardec.core.model import Cache
from pardec.core.options import option
from pardec.core.resources import Resource, Resources
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State
from pardec.drafting.proposal import Outcome, Proposal, checked_tree
from pardec.drafting.step import VERIFIER_HELP, BatchDrafter, Drafting
from pardec.drafting.tree import Tree
from pardec.drafting.verifier import Verdict, Verifier
from pardec.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Drafter(Drafting):
    """A drafter whose methods each see one row. Write `propose`, and any of `init`, `observe` and `update`.

    No draft can change the output: only the verifier can, which the inherited option `verifier` names. A drafter that
    runs a model is a `BatchDrafter`.

    Example:
        >>> class Repeat(pardec.Drafter):
        ...     def propose(self, state, row):
        ...         return pardec.Tree.chain(jnp.full(3, row.root))
    """

    _: dataclasses.KW_ONLY
    verifier: str | Verifier = option("exact", VERIFIER_HELP, quiet=True)

    def init(self, row: Row) -> State:
        """Sets up the state for a new prompt.

        Args:
            row: The row, which holds the whole prompt.

        Returns:
            A pytree of arrays whose shapes and types never change.
        """
        return ()

    def observe(self, state: State, row: Row, chunk: Chunk) -> State:
        """Takes in a chunk of prefill. The chunks cover the prompt but for its last token.

        Args:
            state: Its own.
            row: The row.
            chunk: The chunk's tokens, and what the target computed for them.

        Returns:
            The new state.
        """
        return state

    @abc.abstractmethod
    def propose(self, state: State, row: Row) -> Tree:
        """Drafts what follows `row.root`, before each pass.

        Args:
            state: Its own.
            row: The row so far.

        Returns:
            A draft tree of at most `MAX_NODES` nodes.
        """

    def verify(self, tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
        """Applies the chosen verifier. A drafter that replaces this states its own guarantee, and cannot merge.

        Args:
            tree: The draft tree as the target ran it.
            logits: The target's, at each node.
            row: The row before this step.

        Returns:
            The last accepted node, and the bonus token.
        """
        return self.chosen_verifier(Proposal(tree), logits, row)

    def update(self, state: State, row: Row, outcome: Outcome) -> State:
        """Takes in a verifying pass.

        Args:
            state: Its own.
            row: The row, which already has its new tokens.
            outcome: The tree, what the target computed for it, and which nodes were accepted.

        Returns:
            The new state.
        """
        return state

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return ()

    def as_batch_drafter(self) -> BatchDrafter:
        return RowByRow(self)

    def verifier_spec(self) -> str | Verifier:
        if type(self).verify is Drafter.verify:
            return self.verifier
        is_our_option = self.__dataclass_fields__["verifier"] is Drafter.__dataclass_fields__["verifier"]
        if is_our_option and self.verifier != "exact":
            raise UsageError(f"{self.name} has a verify method of its own. Leave out verifier={self.verifier}.")
        return "exact"

    def as_verifier(self) -> Verifier:
        if type(self).verify is Drafter.verify:
            return self.chosen_verifier

        def own_rule(proposal: Proposal, logits: Array, row: Row) -> Verdict:
            return self._bound(row.resources).verify(proposal.tree, logits, row)

        return Verifier(f"{self.name}.verify", own_rule, self.guarantee)

    def _bound(self, resources: Resources) -> Self:
        """Returns the object on which the four methods are called."""
        return self


@dataclasses.dataclass(frozen=True)
class RowByRow(BatchDrafter):
    """Maps a `Drafter` over the batch."""

    drafter: Drafter

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.drafter.name

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return self.drafter.required_resources()

    def start(self, rows: Row) -> State:
        def init(row: Row) -> State:
            with contracts.blaming(method := f"{self.name}.init"):
                return contracts.checked_state(method, self.drafter._bound(row.resources).init(row), first=True)

        return each_row(init, rows)

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return self._next_state("observe", state, rows, chunk)

    def reads_prompt(self) -> bool:
        return type(self.drafter).observe is not Drafter.observe

    def propose(self, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
        return Proposal(self._trees(state, rows)), state

    def update(self, state: State, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> State:
        return self._next_state("update", state, rows, outcome)

    def continue_draft(self, state: State, rows: Row) -> list[Tree]:
        return [self._trees(state, rows)]

    def _trees(self, state: State, rows: Row) -> Tree:
        def propose(state: State, row: Row) -> Tree:
            with contracts.blaming(method := f"{self.name}.propose"):
                return checked_tree(method, self.drafter._bound(row.resources).propose(state, row))

        return each_row(propose, state, rows)

    def _next_state(self, hook: str, state: State, rows: Row, news: Chunk | Outcome) -> State:
        def advance(state: State, row: Row, news: Chunk | Outcome) -> State:
            with contracts.blaming(method := f"{self.name}.{hook}"):
                changed = getattr(self.drafter._bound(row.resources), hook)(state, row, news)
                return contracts.checked_state(method, changed, state)

        return each_row(advance, state, rows, news)
