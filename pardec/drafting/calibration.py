"""Turns draft probabilities into acceptance probabilities, by logistic regression on what one row has seen so far."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.core.machine import Machine
from pardec.core.model import Cache
from pardec.core.resources import Resource
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State, Strategy
from pardec.drafting import step
from pardec.drafting.merged import check_mergeable
from pardec.drafting.proposal import Outcome, Proposal
from pardec.drafting.step import BatchDrafter, Drafting
from pardec.drafting.tree import Tree
from pardec.models.masking import Masking

LEARNING_RATE = 0.08


class Calibration(NamedTuple):
    """Platt scaling: the acceptance probability of a draft probability q is sigmoid(slope * logit(q) + offset)."""

    slope: Float[Array, "*B"]
    offset: Float[Array, "*B"]

    @classmethod
    def identity(cls, *shape: int) -> "Calibration":
        return cls(jnp.ones(shape), jnp.zeros(shape))

    def __call__(self, q: Float[Array, "*n"]) -> Float[Array, "*n"]:
        return jax.nn.sigmoid(self.slope * _log_odds(q) + self.offset)

    def learn(
        self, q: Float[Array, " n"], accepted: Bool[Array, " n"], known: Bool[Array, " n"], rate: float
    ) -> "Calibration":
        """Takes one step of gradient descent on the draft tokens whose label is `known`."""
        errors = rate * known * (accepted - self(q))
        return Calibration((self.slope + errors @ _log_odds(q) / 4).clip(0.2, 3), self.offset + errors.sum())


def _log_odds(probabilities: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return jax.scipy.special.logit(probabilities.clip(0.002, 0.998))


def acceptance_labels(tree: Tree, root_position: Array, row: Row) -> tuple[Bool[Array, " N"], Bool[Array, " N"]]:
    """Returns the nodes on the path that the text took, and all whose label the text tells, verified or not."""
    truth = row.at(root_position + tree.depths())
    on_path = tree.keeping(tree.tokens == truth).valid
    return on_path, (tree.valid & on_path[tree.parents] & (truth >= 0)).at[0].set(False)


@dataclasses.dataclass(frozen=True)
class Calibrated(BatchDrafter):
    """Fits a drafter's scores to its acceptance rate in each row, so that a merge can compare them with others'.

    It is Platt scaling, learnt online: a draft probability q becomes sigmoid(slope * logit(q) + offset).

    Attributes:
        drafter: The drafter whose scores are calibrated.
        learning_rate: The rate of the one gradient step that follows each pass.

    Example:
        >>> strategy = pardec.Merged((pardec.Calibrated(pardec.Lookup()), pardec.Calibrated(pardec.Jacobi())))
    """

    drafter: Drafting
    learning_rate: float = LEARNING_RATE

    def __post_init__(self) -> None:
        check_mergeable(self.drafter)
        super().__post_init__()

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.drafter.name

    def check_model(self, masking: Masking) -> None:
        self.drafter.check_model(masking)

    def uses(self, draft_kind: str) -> bool:
        return self.drafter.uses(draft_kind)

    def planned(self, machine: Machine) -> Strategy:
        drafter: Any = self.drafter.planned(machine)
        return dataclasses.replace(self, drafter=drafter)

    def describe_plan(self) -> str | None:
        return self.drafter.describe_plan()

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return self.drafter.required_resources()

    def start(self, rows: Row) -> State:
        return self.drafter.start(rows), Calibration.identity(len(rows.done))

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        own, calibration = state
        return self.drafter.read(own, rows, chunk), calibration

    def reads_prompt(self) -> bool:
        return self.drafter.reads_prompt()

    def propose(self, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
        own, calibration = state
        proposal, own = step.propose(self.drafter.as_batch_drafter(), own, rows, cache)
        tree = jax.vmap(_calibrated)(calibration, proposal.tree)
        return dataclasses.replace(proposal, tree=tree, notes=proposal), (own, calibration)

    def update(self, state: State, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> State:
        def learn(calibration: Calibration, tree: Tree, root_position: Array, row: Row) -> Calibration:
            on_path, known = acceptance_labels(tree, root_position, row)
            return calibration.learn(tree.conditionals(), on_path, known, self.learning_rate)

        own, calibration = state
        own = step.update(self.drafter.as_batch_drafter(), own, rows, outcome, proposal.notes, cache)
        return own, jax.vmap(learn)(calibration, proposal.notes.tree, outcome.positions[:, 0], rows)

    def continue_draft(self, state: State, rows: Row) -> list[Tree]:
        own, calibration = state
        trees = self.drafter.as_batch_drafter().continue_draft(own, rows)
        return [jax.vmap(_calibrated)(calibration, tree) for tree in trees]


def _calibrated(calibration: Calibration, tree: Tree) -> Tree:
    return tree.with_conditionals(calibration(tree.conditionals()))
