import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.api import (
    MAX_NODES,
    Drafter,
    Outcome,
    Proposal,
    Row,
    Tree,
    UsageError,
    Verdict,
    Verifier,
    match_samples,
    option,
)

HYBRID_LENGTH = 32
ACCEPTANCE_RATE = 0.1  # of each draft token, on a model that was not tuned for this


class JacobiState(NamedTuple):
    iterate: Int[Array, " window-1"]
    pool: Int[Array, "recycled window"]  # the predictions of earlier passes, newest first
    sweeps: Int[Array, ""]  # of the open block


@dataclasses.dataclass(frozen=True)
class Jacobi(Drafter):
    """Iterates a window of draft tokens to its fixed point (Santilli et al. 2023, arXiv 2305.10427).

    A pass updates all positions at once: y_i <- argmax p(y | text, y_1, ..., y_{i-1}). Under sampling, every iterate
    is drawn with the Gumbel noise that verification will use. `sjd` and `mc_sjd` accept by p / q instead.

    Example:
        >>> result = model.generate("What is 12 + 7?", pardec.Jacobi(window=8))
    """

    window: int = option(4, "Tokens solved at once.", accelerator=16, low=1, high=MAX_NODES)
    form: Literal["sliding", "block", "hybrid"] = option(
        "sliding", "sliding refills the window in every pass; block finishes it first; hybrid is block, then plain."
    )
    hybrid_length: int | None = option(
        None, f"Tokens after which hybrid decodes plainly; none is the source's length, or {HYBRID_LENGTH}.", low=1
    )
    recycled: int = option(0, "Earlier windows kept for rejection recycling, each of which may add a branch.", low=0)
    fill: int | None = option(
        None,
        "The token that new positions start from, such as padding; none repeats the last prediction.",
        low=0,
        quiet=True,
    )
    sweeps: int | None = option(
        None, "Lossy: a block's passes at most, the last of which accepts the iterate (CEED-VLA).", low=2, quiet=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hybrid_length is not None and self.form != "hybrid":
            raise UsageError("jacobi's hybrid_length has no effect on this form. Add form=hybrid.")
        if self.sweeps and (self.form == "sliding" or self.verifier != "exact"):
            raise UsageError("jacobi's sweeps cut a block short by their own rule. Add form=block, and no verifier.")
        if (nodes := 1 + (1 + self.recycled) * (self.window - 1)) > MAX_NODES:
            raise UsageError(
                f"jacobi would verify {nodes} positions. Lower window or recycled to stay within {MAX_NODES}."
            )

    def verifier_spec(self) -> str | Verifier:
        return Verifier("early_exit", accept_certain, "lossy") if self.sweeps else self.verifier

    def init(self, row: Row) -> JacobiState:
        return JacobiState(
            iterate=jnp.full(self.window - 1, row.root if self.fill is None else self.fill),
            pool=jnp.full((self.recycled, self.window), -1),
            sweeps=jnp.int32(0),
        )

    def propose(self, state: JacobiState, row: Row) -> Tree:
        solved = row.length - row.prompt_length
        unsolved = self.window if self.form == "sliding" else self.window - solved % self.window
        if self.form == "hybrid":
            usual = (row.source >= 0).sum() if len(row.source) else HYBRID_LENGTH
            unsolved = jnp.minimum(unsolved, (self.hybrid_length or usual) - solved)
        depths = jnp.arange(1, self.window)

        # An earlier window that holds the root says how it might go on; the present iterate fills it up.
        holds_root = state.pool[:, :-1] == row.root
        onward = (holds_root.cumsum(1) == 0).sum(1, keepdims=True) + depths
        followers = jnp.take_along_axis(state.pool, onward, 1, mode="clip")
        recycled = jnp.where(onward < self.window, followers, state.iterate)
        branches = jnp.vstack([state.iterate, recycled])
        is_repeat = jnp.tril((branches[:, None] == branches).all(2), -1).any(1)
        is_final = (state.sweeps + 1 == (self.sweeps or 0)) & (jnp.arange(len(branches)) == 0)
        acceptance_rates = jnp.where(is_final[:, None], 1, ACCEPTANCE_RATE)
        return Tree.branches(branches, ~is_repeat[:, None] & (depths < unsolved), acceptance_rates)

    def update(self, state: JacobiState, row: Row, outcome: Outcome) -> JacobiState:
        # The branch that was right for longest goes on.
        branches = outcome.own[1:].reshape(1 + self.recycled, -1)
        is_right = (outcome.tree.tokens[branches] == row.at(outcome.positions[branches])) & (branches >= 0)
        nodes = jnp.append(outcome.own[0], branches[is_right.cumprod(1).sum(1).argmax()])
        predictions = row.sample_each(outcome.logits, outcome.positions + 1)[nodes]
        # The window moves past the new tokens, and the last prediction fills its tail.
        last = (nodes >= 0).sum() - 1
        slots = jnp.arange(self.window)
        onward = outcome.accepted.sum() + slots[:-1]
        iterate = predictions[jnp.minimum(onward, last)]
        if self.fill is not None:
            iterate = jnp.where(onward <= last, iterate, self.fill)
        pool = jnp.vstack([predictions[jnp.minimum(slots, last)], state.pool])[: self.recycled]
        is_solved = (row.length - row.prompt_length) % self.window == 0
        return JacobiState(iterate, pool, jnp.where(is_solved, 0, state.sweeps + 1))


def accept_certain(proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
    """Accepts a first branch whose scores are 1 as it is, and otherwise verifies exactly (arXiv 2506.13725)."""
    tree = proposal.tree
    last = (tree.valid & (tree.scores == 1))[1:].sum()
    bonus_token = row.append(tree.tokens[1:], last).sample(logits[last], row.length + last)
    verified = match_samples(tree, logits, row)
    return Verdict(jnp.where(last, last, verified.node), jnp.where(last, bonus_token, verified.token))
