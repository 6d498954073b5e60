"""Several drafters as one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pardec.core.machine import Machine
from pardec.core.model import Cache
from pardec.core.options import MAX_NODES, option
from pardec.core.resources import Resource, declared_resources
from pardec.core.row import Row
from pardec.core.strategy import Chunk, State, Strategy
from pardec.drafting import step
from pardec.drafting.drafter import Drafter, RowByRow
from pardec.drafting.proposal import Outcome, Proposal
from pardec.drafting.step import BatchDrafter, Drafting
from pardec.drafting.tree import Tree, merge_trees
from pardec.drafting.verifiers import exact
from pardec.errors import UsageError
from pardec.models.masking import Masking

ROW_METHODS = ("init", "observe", "propose", "update")


@dataclasses.dataclass(frozen=True)
class Merged(Drafter):
    """Several drafters under one node budget: the likeliest of all their draft tokens are verified.

    Equal paths become one node with the best of their scores. Drafters with a draft model merge too, but none with
    its own verifier or step, or with probes.

    Attributes:
        drafters: The drafters. None of them may be a merge itself.

    Example:
        >>> strategy = pardec.Merged((pardec.Speculative(), pardec.Lookup()), nodes=10)
    """

    drafters: tuple[Drafting, ...]
    nodes: int = option(8, "Positions in a pass at most.", accelerator=32, low=1, high=MAX_NODES)
    min_score: float = option(0.06, "Nodes with a lower score are not verified.", accelerator=0.0, low=0, high=1)

    def __post_init__(self) -> None:
        object.__setattr__(self, "drafters", tuple(self.drafters))
        if not self.drafters:
            raise UsageError("A merge needs at least one drafter.")
        for part in self.drafters:
            if isinstance(part, Merged):
                raise UsageError(f"{part.name} is a merge itself. List its drafters instead.")
            check_mergeable(part)
        super().__post_init__()

    @property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(part.name for part in self.drafters)

    def options(self, brief: bool = False) -> dict[str, Any]:
        own = {key: value for key, value in super().options(brief).items() if key != "drafters"}
        return own | {
            f"{part.name}.{key}": value
            for part in self.drafters
            for key, value in part.options(brief).items()
            if key != "verifier"
        }

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        for part in self.drafters:
            part.check_model(masking)

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return tuple(resource for part in self.drafters for resource in declared_resources(part))

    def uses(self, draft_kind: str) -> bool:
        return any(part.uses(draft_kind) for part in self.drafters)

    def planned(self, machine: Machine) -> Strategy:
        parts: Any = tuple(part.planned(machine) for part in self.drafters)
        return self if parts == self.drafters else dataclasses.replace(self, drafters=parts)

    def describe_plan(self) -> str | None:
        return "; ".join(filter(None, (part.describe_plan() for part in self.drafters))) or None

    def as_batch_drafter(self) -> BatchDrafter:
        is_changed = any(getattr(type(self), name) is not getattr(Merged, name) for name in ROW_METHODS)
        return RowByRow(self) if is_changed else self._merge()

    # The methods for one row serve a subclass, or a drafter that wraps a merge. They run a batch of one.

    def init(self, row: Row) -> State:
        return _on_one_row(self._merge().start, row)

    def observe(self, state: State, row: Row, chunk: Chunk) -> State:
        return _on_one_row(self._merge().read, state, row, chunk)

    def propose(self, state: State, row: Row) -> Tree:
        return _on_one_row(lambda *batch: self._merge_of_rows().propose(*batch)[0].tree, state, row, None)

    def update(self, state: State, row: Row, outcome: Outcome) -> State:
        def update(state: State, rows: Row, outcome: Outcome, cache: Any) -> State:
            # `propose` cannot return where each part's nodes went, so the same tree is drafted again.
            before = dataclasses.replace(rows, length=rows.length - outcome.accepted.sum(1))
            proposal, state = self._merge_of_rows().propose(state, before, cache)
            return self._merge_of_rows().update(state, rows, outcome, proposal, cache)

        return _on_one_row(update, state, row, outcome, None)

    def _merge(self) -> "_Merge":
        return _Merge(tuple(part.as_batch_drafter() for part in self.drafters), self.nodes, self.min_score)

    def _merge_of_rows(self) -> "_Merge":
        for part in self.drafters:
            if not isinstance(part, Drafter):
                raise UsageError(f"{part.name} drafts for the whole batch. Wrap this merge in a BatchDrafter.")
        return self._merge()


@dataclasses.dataclass(frozen=True)
class _Merge(BatchDrafter):
    parts: tuple[BatchDrafter, ...]
    nodes: int
    min_score: float

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return tuple(resource for part in self.parts for resource in declared_resources(part))

    def start(self, rows: Row) -> State:
        return tuple(part.start(rows) for part in self.parts)

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return tuple(part.read(own, rows, chunk) for part, own in zip(self.parts, state, strict=True))

    def reads_prompt(self) -> bool:
        return any(part.reads_prompt() for part in self.parts)

    def propose(self, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
        results = [step.propose(part, own, rows, cache) for part, own in zip(self.parts, state, strict=True)]
        proposals, state = zip(*results, strict=True)
        if any(proposal.probes is not None for proposal in proposals):
            raise UsageError("A drafter with probes cannot be merged, since they follow its own nodes. Name it alone.")
        trees = [proposal.tree for proposal in proposals]
        tree, places = jax.vmap(lambda own: merge_trees(own, self.nodes))(trees)
        merged = Proposal(
            jax.vmap(Tree.keeping)(tree, tree.scores >= self.min_score),
            draft_passes=sum(proposal.draft_passes for proposal in proposals),
            notes=list(zip(proposals, places, strict=True)),
            faults=self._first_fault(jnp.stack([proposal.faults for proposal in proposals], 1)),
        )
        return merged, state

    def update(self, state: State, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> State:
        return tuple(
            step.update(part, own, rows, outcome.for_part(places), proposed, cache)
            for part, own, (proposed, places) in zip(self.parts, state, proposal.notes, strict=True)
        )

    def continue_draft(self, state: State, rows: Row) -> list[Tree]:
        return [tree for part, own in zip(self.parts, state, strict=True) for tree in part.continue_draft(own, rows)]

    def explain_parent(self, node: int, parent: int, part: int) -> str:
        within, index = divmod(part, len(self.parts))
        return self.parts[index].explain_parent(node, parent, within)

    def _first_fault(self, faults: jax.Array) -> jax.Array:
        """The last number of a fault gains the part's index as one more digit, since merges may be nested."""
        index = (faults[:, :, 0] != 0).argmax(1)
        first = faults[jnp.arange(len(faults)), index]
        return first.at[:, 2].set(first[:, 2] * len(self.parts) + index)


def _on_one_row(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.tree.map(lambda x: x[0], function(*jax.tree.map(lambda x: jnp.asarray(x)[None], arguments)))


def check_mergeable(part: Any) -> None:
    """Refuses a part whose own step or verifier would silently be left out."""
    if not isinstance(part, Strategy):
        raise UsageError(f"Merged takes instances such as Lookup(), not {part!r}. Names merge as 'a+b'.")
    if not isinstance(part, Drafting) or type(part).step is not Drafting.step:
        raise UsageError(f"{part.name} cannot be merged, since it takes its own steps. Name it alone.")
    if part.as_verifier() != exact or step.has_own_rule(part.as_batch_drafter()):
        raise UsageError(f"{part} cannot be merged, since it has its own verifier. Give verifier= to the merge.")
