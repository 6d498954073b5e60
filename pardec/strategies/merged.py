import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.core.options import min_score_option, nodes_option
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State, Strategy
from pardec.drafting.drafter import Draft, Drafter, Outcome, first_state, next_state
from pardec.drafting.tree import Tree, merge
from pardec.errors import UsageError
from pardec.models.draft import DRAFT_MODEL, TARGET
from pardec.models.masking import Masking


class MergedState(NamedTuple):
    parts: tuple[State, ...]
    places: list[Int[Array, " n"]]  # of each part's nodes in the last merged tree


@dataclasses.dataclass(frozen=True)
class Merged(Drafter):
    """Several drafters under one node budget: the likeliest of all their guesses are fed."""

    drafters: tuple[Drafter, ...]
    nodes: int = nodes_option(accelerator=32)
    min_score: float = min_score_option()

    def __post_init__(self) -> None:
        object.__setattr__(self, "drafters", tuple(self.drafters))
        if not self.drafters:
            raise UsageError("A merge needs at least one drafter.")
        for part in self.drafters:
            check_mergeable(part)
        super().__post_init__()

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(part.name for part in self.drafters)

    def options(self) -> dict[str, Any]:
        parts = {f"{part.name}.{key}": value for part in self.drafters for key, value in part.options().items()}
        return {"nodes": self.nodes, "min_score": self.min_score, **parts}

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        for part in self.drafters:
            part.check_model(masking)

    def head_names(self) -> tuple[str, ...]:
        return tuple(name for part in self.drafters for name in part.head_names())

    def with_heads(self, heads: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, drafters=tuple(part.with_heads(heads) for part in self.drafters))

    def init(self, row: Row) -> MergedState:
        state = MergedState(tuple(first_state(part, row) for part in self.drafters), [])
        return state._replace(places=[jnp.zeros_like(places) for places in self._draft(state, row).state.places])

    def observe(self, state: MergedState, row: Row, chunk: Chunk) -> MergedState:
        pairs = zip(self.drafters, state.parts, strict=True)
        return state._replace(parts=tuple(next_state(part, "observe", own, row, chunk) for part, own in pairs))

    def propose(self, state: MergedState, row: Row) -> Tree:
        return self._draft(state, row).tree

    def update(self, state: MergedState, row: Row, outcome: Outcome) -> MergedState:
        parts = tuple(
            next_state(part, "update", own, row, outcome._replace(own=jnp.where(places >= 0, outcome.own[places], -1)))
            for part, own, places in zip(self.drafters, state.parts, state.places, strict=True)
        )
        return state._replace(parts=parts)

    def explain_fault(self, *numbers: int) -> str:
        return self.drafters[numbers[2]].explain_fault(*numbers)

    def _draft(self, state: MergedState, row: Row) -> Draft:
        drafts = [part._draft(own, row) for part, own in zip(self.drafters, state.parts, strict=True)]
        tree, places = merge([draft.tree for draft in drafts], self.nodes)
        faults = jnp.stack([draft.fault.at[2].set(index) for index, draft in enumerate(drafts)])
        state = MergedState(tuple(draft.state for draft in drafts), places)
        return Draft(tree.keeping(tree.scores >= self.min_score), state, faults[faults[:, 0].argmax()])


def check_mergeable(part: Any) -> None:
    if not isinstance(part, Strategy):
        raise UsageError(f"Merged takes instances such as Lookup(), not {part!r}. Names merge as 'a+b'.")
    if isinstance(part, Merged):
        raise UsageError(f"{part.name} is a merge itself. List its drafters instead.")
    if part.adapts or part.uses(DRAFT_MODEL) or part.uses(TARGET):
        raise UsageError(f"{part.name} cannot be merged. Use auto, which merges all that is at hand.")
    if not isinstance(part, Drafter) or type(part).step is not Drafter.step or not part.keeps_verifier:
        raise UsageError(f"{part} cannot be merged: only drafters that keep the default verifier can. Name it alone.")
