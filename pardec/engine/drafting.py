"""Draft and verify: a drafter guesses a tree for one row, and one pass of the model judges all its nodes."""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.engine.row import Row
from pardec.engine.strategy import Chunk, Model, State, Step, Strategy
from pardec.engine.tree import Tree
from pardec.engine.verification import Verdict, match_samples
from pardec.models.cache import Cache


class Outcome(NamedTuple):
    """One row's pass. After a merge it also holds other drafters' nodes."""

    tree: Tree  # as it was fed; the arrays below mean nothing where it is not valid
    positions: Int[Array, " N"]
    hidden: Float[Array, "N E"]
    logits: Float[Array, "N V"]  # each node's prediction of the token after it
    accepted: Bool[Array, " N"]  # as many nodes as the row gained tokens, node 0 among them
    own: Int[Array, " n"]  # where each node that this drafter proposed is, or -1 if it was not fed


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

    def draft(self, state: State, row: Row) -> tuple[Tree, State]:
        """`propose`, for a drafter that must remember something from there until `update`."""
        return self.propose(state, row), state

    def start(self, rows: Row) -> State:
        return jax.vmap(self.init)(rows)

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        return jax.vmap(self.observe)(state, rows, chunk)

    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        trees, state = jax.vmap(self.draft)(state, rows)
        trees, positions, mask = jax.vmap(_lay_out)(trees, rows)
        hidden, cache = model(trees.tokens, positions, mask, cache)
        logits = model.logits(hidden, trees.valid)
        accepted, tokens = jax.vmap(_follow)(trees, jax.vmap(self.verify)(trees, logits, rows))
        count = accepted.sum(1, jnp.int32)

        own = jnp.where(trees.valid, jnp.arange(trees.valid.shape[1], dtype=jnp.int32), -1)
        outcome = Outcome(trees, positions, hidden, logits, accepted, own)
        state = jax.vmap(self.update)(state, jax.vmap(Row.append)(rows, tokens, count), outcome)
        return Step(tokens, count, cache.commit(accepted), state)


def _lay_out(tree: Tree, row: Row) -> tuple[Tree, Int[Array, " N"], Bool[Array, "N N"]]:
    """The tree as it is fed, with its positions and mask. Nodes that cannot add a token become padding."""
    positions = row.length - 1 + tree.depths()
    tree = tree.keeping((tree.tokens >= 0) & (tree.tokens < row.vocab_size) & (positions + 1 < row.limit))
    valid = tree.valid & ~row.done
    tree = tree._replace(tokens=jnp.where(valid, tree.tokens.at[0].set(row.root), 0), valid=valid)
    return tree, jnp.where(valid, positions, 0), tree.ancestors() & valid[:, None]


def _follow(tree: Tree, verdict: Verdict) -> tuple[Bool[Array, " N"], Int[Array, " N"]]:
    """The nodes on the way to the verdict, and the tokens that the row gains."""
    path = tree.paths()[verdict.node]
    return tree.ancestors()[verdict.node] & tree.valid, jnp.where(path < 0, verdict.token, path)
