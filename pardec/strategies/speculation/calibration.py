"""Turns a drafter's claims into chances of acceptance, by logistic regression on what one row has seen so far."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.core.row import Row
from pardec.core.strategy import Chunk, State
from pardec.drafting.drafter import Draft, Drafter, Outcome
from pardec.drafting.tree import Tree

RATE = 0.08


class Calibration(NamedTuple):
    slope: Float[Array, ""]
    offset: Float[Array, ""]

    @classmethod
    def trusting(cls) -> "Calibration":
        return cls(jnp.float32(1), jnp.float32(0))

    def __call__(self, claims: Float[Array, "*n"]) -> Float[Array, "*n"]:
        return jax.nn.sigmoid(self.slope * _log_odds(claims) + self.offset)

    def learn(self, claims: Float[Array, " n"], right: Bool[Array, " n"], judged: Bool[Array, " n"]) -> "Calibration":
        errors = RATE * judged * (right - self(claims))
        return Calibration((self.slope + errors @ _log_odds(claims) / 4).clip(0.2, 3), self.offset + errors.sum())


def _log_odds(chances: Float[Array, "*n"]) -> Float[Array, "*n"]:
    return jax.scipy.special.logit(chances.clip(0.002, 0.998))


def hindsight(tree: Tree, root_position: Array, row: Row) -> tuple[Bool[Array, " N"], Bool[Array, " N"]]:
    """The nodes on the way that the text took, and the guesses that it has judged, whether they were fed or not."""
    truth = row.at(root_position + tree.depths())
    right = tree.keeping(tree.tokens == truth).valid
    return right, (tree.valid & right[tree.parents] & (truth >= 0)).at[0].set(False)


def chances_of(tree: Tree) -> Float[Array, " N"]:
    """Of each node, given its parent."""
    scores = tree.scores.at[0].set(1)
    return (scores / scores[tree.parents].clip(1e-9)).clip(0, 1).at[0].set(1)


def scored(tree: Tree, chances: Float[Array, " N"]) -> Tree:
    return tree._replace(scores=jnp.where(tree.ancestors(), chances.at[0].set(1), 1).prod(1))


class CalibratedState(NamedTuple):
    own: State
    calibration: Calibration
    proposed: Tree  # last, with the drafter's own scores


@dataclasses.dataclass(frozen=True)
class Calibrated(Drafter):
    drafter: Drafter

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.drafter.name

    def head_names(self) -> tuple[str, ...]:
        return self.drafter.head_names()

    def with_heads(self, heads: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, drafter=self.drafter.with_heads(heads))

    def init(self, row: Row) -> CalibratedState:
        own = self.drafter.init(row)
        return CalibratedState(own, Calibration.trusting(), self.drafter._draft(own, row).tree)

    def observe(self, state: CalibratedState, row: Row, chunk: Chunk) -> CalibratedState:
        return state._replace(own=self.drafter.observe(state.own, row, chunk))

    def propose(self, state: CalibratedState, row: Row) -> Tree:
        return self._draft(state, row).tree

    def update(self, state: CalibratedState, row: Row, outcome: Outcome) -> CalibratedState:
        verdicts = hindsight(state.proposed, outcome.positions[0], row)
        calibration = state.calibration.learn(chances_of(state.proposed), *verdicts)
        return state._replace(own=self.drafter.update(state.own, row, outcome), calibration=calibration)

    def _draft(self, state: CalibratedState, row: Row) -> Draft:
        tree, own, fault = self.drafter._draft(state.own, row)
        calibrated = scored(tree, state.calibration(chances_of(tree)))
        return Draft(calibrated, state._replace(own=own, proposed=tree), fault)
