"""Draft and verify: a drafter guesses a tree for one row, and one pass of the model judges all its nodes."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core import contracts
from pardec.core.contracts import StrategyError, checked_array, checked_type, each_row
from pardec.core.options import MAX_NODES
from pardec.core.row import Row
from pardec.core.strategy import Chunk, Model, State, Step, Strategy
from pardec.drafting.tree import Tree
from pardec.drafting.verification import Verdict, match_samples
from pardec.models.cache import Cache

UNFED = -1  # in place of the node in a fault: the verifier accepted one that was not fed


class Outcome(NamedTuple):
    """One row's pass. After a merge it also holds other drafters' nodes."""

    tree: Tree  # as it was fed; the arrays below mean nothing where it is not valid
    positions: Int[Array, " N"]
    hidden: Float[Array, "N E"]
    logits: Float[Array, "N V"]  # each node's prediction of the token after it
    accepted: Bool[Array, " N"]  # as many nodes as the row gained tokens, node 0 among them
    own: Int[Array, " n"]  # where each node that this drafter proposed is, or -1 if it was not fed
    layer_inputs: Sequence[Float[Array, "N E"]] = ()  # the residual stream as it enters each layer


class Draft(NamedTuple):
    tree: Tree
    state: State
    fault: Int[Array, " 3"]  # a node with an impossible parent (0 if none), that parent, and whose node it is


@dataclasses.dataclass(frozen=True)
class Drafter(Strategy):
    """Write `propose`, and whichever of `init`, `observe` and `update` it needs. Each sees one row.

    No guess can change the output: only `verify` can, and a drafter that replaces it states its own guarantee.
    """

    guarantee = "exact"

    def init(self, row: Row) -> State:
        """The state for a new prompt."""
        return ()

    def observe(self, state: State, row: Row, chunk: Chunk) -> State:
        """Learns from a chunk of the prompt."""
        return state

    @abc.abstractmethod
    def propose(self, state: State, row: Row) -> Tree:
        """Guesses what follows `row.root`."""

    def verify(self, tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
        return match_samples(tree, logits, row)

    def update(self, state: State, row: Row, outcome: Outcome) -> State:
        """Learns from a pass. `row` already has its new tokens."""
        return state

    @property
    def keeps_verifier(self) -> bool:
        """Only then can it be merged."""
        return type(self).verify is Drafter.verify

    def start(self, rows: Row) -> State:
        return each_row(lambda row: first_state(self, row), rows)

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return each_row(lambda *row: next_state(self, "observe", *row), state, rows, chunk)

    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        trees, state, faults = each_row(self._draft, state, rows)
        step, outcome, rows = judge(trees, rows, model, cache, lambda *pass_: each_row(self._verdict, *pass_), faults)
        return step._replace(state=each_row(lambda *row: next_state(self, "update", *row), state, rows, outcome))

    def explain_fault(self, *numbers: int) -> str:
        node, parent, _ = numbers
        if node == UNFED:
            return f"{self.name}.verify accepted node {numbers[1]}, which was not fed. Choose where tree.valid is true."
        return (
            f"{self.name}.propose gave node {node} the parent {parent}. "
            f"A node's parent comes before it: here from 0, which is the root, to {node - 1}."
        )

    def _draft(self, state: State, row: Row) -> Draft:
        with contracts.blaming(method := f"{self.name}.propose"):
            tree = checked_tree(method, self.propose(state, row))
        return Draft(tree, state, jnp.append(first_orphan(tree), 0))

    def _verdict(self, tree: Tree, logits: Float[Array, "N V"], row: Row) -> Verdict:
        with contracts.blaming(method := f"{self.name}.verify"):
            contracts.checked_type(method, verdict := self.verify(tree, logits, row), Verdict)
        fields = verdict._asdict().items()
        return Verdict(*(contracts.checked_array(f"{method}: the {name}", x, jnp.int32, ()) for name, x in fields))


def judge(
    trees: Tree,
    rows: Row,
    model: Model,
    cache: Cache,
    verify: Callable[[Tree, Array, Row], Verdict],
    faults: Array,
    widths: tuple[int, ...] = (),
) -> tuple[Step, Outcome, Row]:
    """One pass over a batch of trees: the step but for its state, what there is to learn from, and the grown rows."""
    trees, positions, mask = jax.vmap(lay_out)(trees, rows)
    hidden, cache = model(trees.tokens, positions, mask, cache, **({"widths": widths} if widths else {}))
    logits = model.logits(hidden, trees.valid)
    verdicts = verify(trees, logits, rows)
    accepted, tokens, logprobs = jax.vmap(follow_verdict)(trees, logits, verdicts)
    counts, faults = accepted.sum(1, jnp.int32), jax.vmap(_check_verdict)(faults, trees, verdicts)
    own = jnp.where(trees.valid, jnp.arange(trees.valid.shape[1], dtype=jnp.int32), -1)
    outcome = Outcome(trees, positions, hidden, logits, accepted, own, cache.layer_inputs)
    return Step(tokens, counts, cache.commit(accepted), (), logprobs, faults), outcome, rows.append(tokens, counts)


def first_state(drafter: Drafter, row: Row) -> State:
    with contracts.blaming(method := f"{drafter.name}.init"):
        return contracts.checked_state(method, drafter.init(row), first=True)


def next_state(drafter: Drafter, hook: str, state: State, row: Row, news: Chunk | Outcome) -> State:
    with contracts.blaming(method := f"{drafter.name}.{hook}"):
        return contracts.checked_state(method, getattr(drafter, hook)(state, row, news), state)


def lay_out(tree: Tree, row: Row) -> tuple[Tree, Int[Array, " N"], Bool[Array, "N N"]]:
    """The tree as it is fed, with its positions and mask. Nodes that cannot add a token become padding."""
    positions = row.length - 1 + tree.depths()
    tree = tree.keeping((tree.tokens >= 0) & (tree.tokens < row.vocab_size) & (positions + 1 < row.limit))
    valid = tree.valid & ~row.done
    tree = tree._replace(tokens=jnp.where(valid, tree.tokens.at[0].set(row.root), 0), valid=valid)
    return tree, jnp.where(valid, positions, 0), tree.ancestors() & valid[:, None]


def _check_verdict(fault: Int[Array, " 3"], tree: Tree, verdict: Verdict) -> Int[Array, " 3"]:
    was_fed = (tree.valid & (jnp.arange(len(tree.valid)) == verdict.node)).any()
    return jnp.where(was_fed | (fault[0] != 0), fault, jnp.array([UNFED, verdict.node, 0]))


def follow_verdict(
    tree: Tree, logits: Float[Array, "N V"], verdict: Verdict
) -> tuple[Bool[Array, " N"], Int[Array, " N"], Float[Array, " N"]]:
    """The nodes on the way to the verdict, the tokens that the row gains, and their log-probabilities."""
    accepted, path = tree.ancestors()[verdict.node] & tree.valid, tree.paths()[verdict.node]
    tokens, predictors = jnp.where(path < 0, verdict.token, path), jnp.nonzero(accepted, size=len(path))[0]
    return accepted, tokens, logits[predictors, tokens] - jax.nn.logsumexp(logits, -1)[predictors]


def checked_tree(method: str, tree: Any) -> Tree:
    checked_type(method, tree, Tree, " For one guessed continuation, return Tree.chain(guesses).")
    tokens = checked_array(f"{method}: the tree's tokens", tree.tokens, jnp.int32, ("nodes",))
    if not 1 <= len(tokens) <= MAX_NODES:
        raise StrategyError(f"{method}: a tree has 1 to {MAX_NODES} nodes, the root included, not {len(tokens)}.")
    fields = zip(Tree._fields[1:], tree[1:], (jnp.int32, jnp.bool_, jnp.float32), strict=True)
    return Tree(tokens, *(checked_array(f"{method}: the tree's {n}", v, dtype, tokens.shape) for n, v, dtype in fields))


def first_orphan(tree: Tree) -> Int[Array, " 2"]:
    """The first valid guess whose parent does not come before it, and that parent; node 0 if there is none."""
    nodes = jnp.arange(len(tree.parents))
    node = (tree.valid & (nodes > 0) & ((tree.parents < 0) | (tree.parents >= nodes))).argmax()
    return jnp.stack([node, tree.parents[node]], dtype=jnp.int32)
