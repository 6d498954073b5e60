"""The one draft-and-verify step, and the interface of the drafters that it runs."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.core import contracts
from pardec.core.definitions import GUARANTEES
from pardec.core.machine import Machine
from pardec.core.model import Cache, Model
from pardec.core.options import MAX_NODES, option
from pardec.core.resources import Resource
from pardec.core.row import Row
from pardec.core.strategy import Chunk, Guarantee, State, Step, Strategy
from pardec.drafting.proposal import Outcome, Proposal, checked_proposal
from pardec.drafting.steering import steered
from pardec.drafting.target_pass import commit_accepted, follow_verdict, node_scores, run_target
from pardec.drafting.tree import Tree, new_places
from pardec.drafting.verdicts import UNVERIFIED, checked_verdict, explain_unverified, verify_rows, with_verdict_fault
from pardec.drafting.verifier import Verdict, Verifier, parse_verifier
from pardec.drafting.verifiers import exact
from pardec.errors import UsageError
from pardec.models.masking import Masking

VERIFIER_HELP = "NAME[:NUMBER]: the rule that accepts draft tokens, and sets the guarantee."


@dataclasses.dataclass(frozen=True)
class Drafting(Strategy):
    """A strategy that is a drafter and a verifier. `Merged` joins several of them.

    Subclass `Drafter` or `BatchDrafter` to write a new drafter, and this class to name a composition of others.

    Example:
        >>> class Copying(pardec.Drafting):
        ...     def as_batch_drafter(self):
        ...         return pardec.Merged((pardec.Lookup(), pardec.Lookahead())).as_batch_drafter()
    """

    guarantee: ClassVar[Guarantee] = "exact"

    # The rule is part of the hash, so that one that is defined again is compiled again.
    chosen_verifier: Verifier = dataclasses.field(default=exact, init=False, repr=False)

    @abc.abstractmethod
    def as_batch_drafter(self) -> "BatchDrafter":
        """Returns the drafter that does the work."""

    def verifier_spec(self) -> str | Verifier:
        """Returns the verifier that its options ask for, or its spelling."""
        return getattr(self, "verifier", "exact")

    def as_verifier(self) -> Verifier:
        """Returns the verifier that decides."""
        return self.chosen_verifier

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return self.as_batch_drafter().required_resources()

    def start(self, rows: Row) -> State:
        return self.as_batch_drafter().start(rows)

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return self.as_batch_drafter().read(state, rows, chunk)

    def reads_prompt(self) -> bool:
        return type(self).read is not Drafting.read or self.as_batch_drafter().reads_prompt()

    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        return _step(self, None, state, rows, model, cache)

    def explain_fault(self, *numbers: int) -> str:
        if numbers[0] == UNVERIFIED:
            return explain_unverified(self.as_verifier(), numbers[1])
        return self.as_batch_drafter().explain_parent(*numbers)

    def __post_init__(self) -> None:
        super().__post_init__()
        chosen = parse_verifier(self.verifier_spec())
        weakest = max(self.guarantee, chosen.guarantee, key=list(GUARANTEES).index)
        object.__setattr__(self, "chosen_verifier", chosen)
        object.__setattr__(self, "guarantee", weakest)


@dataclasses.dataclass(frozen=True)
class BatchDrafter(Drafting):
    """A drafter that works on the whole batch, may run models, and returns its state. Write `propose`.

    `start` and `read` are those of `Strategy`. No proposal can change the output: only the verifier can, which the
    inherited option `verifier` names.

    Example:
        >>> class NextToken(pardec.BatchDrafter):
        ...     def required_resources(self):
        ...         return (pardec.DraftModel(),)
        ...     def start(self, rows):
        ...         return rows.resources[pardec.DraftModel()].prefill(rows)
        ...     def propose(self, state, rows, cache):
        ...         logits, state = rows.resources[pardec.DraftModel()].next_logits(rows, state)
        ...         tokens = rows.sample(logits, rows.length)
        ...         return pardec.Proposal.chain(tokens[:, None], draft_passes=1), state
    """

    _: dataclasses.KW_ONLY
    verifier: str | Verifier = option("exact", VERIFIER_HELP, quiet=True)

    @abc.abstractmethod
    def propose(self, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
        """Drafts what follows each row's root.

        Args:
            state: Its own.
            rows: The batch. `rows.sample` draws with the noise that suits the verifier.
            cache: The target's KV cache, which a `SelfDraft` can read.

        Returns:
            The proposal, and the new state.
        """

    def verify(self, rows: Row, outcome: Outcome, proposal: Proposal) -> Verdict:
        """Applies the chosen verifier to each row.

        Replace it for a rule that reads more of the outcome than its logits. The drafter then states its own guarantee,
        and cannot merge. The option `verifier` still decides whether drafting and verifying share their noise, so a
        rule that calls `rejection_sampling` must set that option to `rejection`, as `contrib/lantern.py` does.

        Args:
            rows: The batch before this step.
            outcome: The verifying pass, in which no node is accepted yet.
            proposal: The proposal, with the trees as the target ran them.

        Returns:
            For each row, the last accepted node and the bonus token.
        """
        return verify_rows(self.as_verifier(), proposal, outcome, rows)

    def update(self, state: State, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> State:
        """Takes in a verifying pass.

        Args:
            state: Its own.
            rows: The batch, which already has its new tokens.
            outcome: The verifying pass, with a leading axis for the rows.
            proposal: What `propose` returned, with its `notes`.
            cache: The target's KV cache, with the accepted nodes committed.

        Returns:
            The new state.
        """
        return state

    def continue_draft(self, state: State, rows: Row) -> list[Tree]:
        """Returns trees that follow rows whose last tokens are themselves drafts, if it can make them at no cost."""
        return []

    def explain_parent(self, node: int, parent: int, part: int) -> str:
        """Puts a fault in a tree into words. `part` tells the parts of a merge apart."""
        return (
            f"{self.name}.propose gave node {node} the parent {parent}. "
            f"A node's parent comes before it: here from 0, which is the root, to {node - 1}."
        )

    def as_batch_drafter(self) -> "BatchDrafter":
        return self

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return ()

    def start(self, rows: Row) -> State:
        return ()

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return state

    def reads_prompt(self) -> bool:
        return type(self).read is not BatchDrafter.read


@dataclasses.dataclass(frozen=True)
class DraftAndVerify(Strategy):
    """Drafts a tree for each row, runs the target once on all its nodes, and keeps the path that a verifier accepts.

    Every drafter decodes through this step.

    Attributes:
        drafter: Any drafter or merge.
        verifier: A `Verifier` or its spelling, in place of the drafter's own.
        budget: The most nodes to verify. Those with the highest scores are kept, and count as deterministic drafts.

    Example:
        >>> strategy = pardec.DraftAndVerify(pardec.Recycling(nodes=16), "typical", budget=6)
    """

    guarantee: ClassVar[Guarantee] = "exact"

    drafter: Drafting
    verifier: str | Verifier | None = None
    budget: int | None = option(None, "Nodes that are verified at most.", low=1, high=MAX_NODES)

    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        return _step(self.drafter, self.budget, state, rows, model, cache)

    def start(self, rows: Row) -> State:
        return self.drafter.start(rows)

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return self.drafter.read(state, rows, chunk)

    def reads_prompt(self) -> bool:
        return self.drafter.reads_prompt()

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return self.drafter.required_resources()

    def uses(self, draft_kind: str) -> bool:
        return self.drafter.uses(draft_kind)

    def planned(self, machine: Machine) -> Strategy:
        drafter: Any = self.drafter.planned(machine)
        return dataclasses.replace(self, drafter=drafter)

    def describe_plan(self) -> str | None:
        return self.drafter.describe_plan()

    def check_model(self, masking: Masking) -> None:
        self.drafter.check_model(masking)

    def explain_fault(self, *numbers: int) -> str:
        return self.drafter.explain_fault(*numbers)

    def options(self, brief: bool = False) -> dict[str, Any]:
        return self.drafter.options(brief) | {"budget": self.budget}

    def __post_init__(self) -> None:
        if not isinstance(self.drafter, Drafting):
            raise UsageError(f"DraftAndVerify takes a drafter such as Lookup(), not {self.drafter!r:.60}.")
        if type(self.drafter).step is not Drafting.step:
            raise UsageError(f"{self.drafter.name} takes its own steps, which this would skip. Name it alone.")
        super().__post_init__()
        if self.verifier is not None:  # a drafter may sample its tokens to suit the verifier
            if "verifier" not in self.drafter.options():
                raise UsageError(f"{self.drafter.name} has no option verifier. Give its class that field.")
            changes: Any = {"verifier": self.verifier}
            object.__setattr__(self, "drafter", dataclasses.replace(self.drafter, **changes))
        for name in ("name", "guarantee", "suits"):
            object.__setattr__(self, name, getattr(self.drafter, name))


def _step(drafting: Drafting, budget: int | None, state: State, rows: Row, model: Model, cache: Cache) -> Step:
    drafter = drafting.as_batch_drafter()
    verifier = drafting.as_verifier()
    drafting_rows, verifying_rows = _with_noise_for(verifier, rows)

    proposal, state = propose(drafter, state, drafting_rows, cache)
    verified, places = _within(budget, proposal)
    drafted = verified.tree.tokens.shape[1]
    is_exact = verifier.rule is exact.rule and not has_own_rule(drafter)
    verified = steered(verified, rows) if is_exact else verified
    outcome, cache = run_target(model, verified, rows, cache)
    if has_own_rule(drafter):
        with contracts.blaming(method := f"{drafter.name}.verify"):
            verdicts = drafter.verify(verifying_rows, outcome, dataclasses.replace(verified, tree=outcome.tree))
        verdicts = checked_verdict(method, verdicts, rows.done.shape)
    else:
        verdicts = verify_rows(verifier, verified, outcome, verifying_rows)

    accepted, tokens, logprobs = jax.vmap(follow_verdict)(outcome.tree, outcome.logits, verdicts)
    counts = accepted.sum(1, jnp.int32)
    faults = jax.vmap(with_verdict_fault)(jnp.asarray(proposal.faults), outcome.tree, verdicts)
    faults = contracts.with_finite_logits(faults, (jnp.isfinite(outcome.logits.max(-1)) | ~accepted).all(1))
    scores = jax.vmap(node_scores)(outcome.tree, outcome.logits, logprobs)
    outcome = outcome._replace(accepted=accepted, own=outcome.own[:, :drafted])
    cache = commit_accepted(cache, outcome)

    outcome = outcome if places is None else outcome.for_part(places)
    state = update(drafter, state, rows.append(tokens, counts), outcome, proposal, cache)
    return Step(tokens, counts, cache, state, logprobs, faults, draft_passes=proposal.draft_passes, node_scores=scores)


def has_own_rule(drafter: BatchDrafter) -> bool:
    return type(drafter).verify is not BatchDrafter.verify


def propose(drafter: BatchDrafter, state: State, rows: Row, cache: Cache) -> tuple[Proposal, State]:
    """Calls `drafter.propose`, and holds it to its side of the interface."""
    with contracts.blaming(method := f"{drafter.name}.propose"):
        result = drafter.propose(state, rows, cache)
    if type(result) is not tuple or len(result) != 2:
        raise contracts.StrategyError(f"{method} must return a Proposal and the state, not {type(result).__name__}.")
    proposal = checked_proposal(method, result[0], len(rows.done), rows.vocab_size)
    return proposal, contracts.checked_state(method, result[1], state)


def update(drafter: BatchDrafter, state: State, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> State:
    """Calls `drafter.update`, and holds it to its side of the interface."""
    with contracts.blaming(method := f"{drafter.name}.update"):
        return contracts.checked_state(method, drafter.update(state, rows, outcome, proposal, cache), state)


def _with_noise_for(verifier: Verifier, rows: Row) -> tuple[Row, Row]:
    """Exact verification gains from drafts that share its noise. Rejection sampling needs them independent."""
    if verifier.sampling is None:
        return rows, rows
    return rows.with_fresh_noise(2 * rows.length), rows.with_fresh_noise(2 * rows.length + 1)


def _within(budget: int | None, proposal: Proposal) -> tuple[Proposal, Int[Array, "B n"] | None]:
    """Returns the best nodes, and the new place of each old one. Samples that are picked by score are no samples."""
    size = proposal.tree.tokens.shape[1]
    if budget is None or budget >= size:
        return proposal, None
    if proposal.probes is not None:
        raise UsageError("A budget would drop the nodes that the drafter's probes follow. Leave it out.")
    tree, kept = jax.vmap(lambda tree: tree.with_falling_scores().best(budget))(proposal.tree)
    return dataclasses.replace(proposal, tree=tree, distributions=None), new_places(kept, size)
