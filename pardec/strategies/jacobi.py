import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.engine.drafting import Drafter, Outcome
from pardec.engine.options import MAX_NODES, option
from pardec.engine.row import Row
from pardec.engine.tree import Tree
from pardec.errors import UsageError

Guesses = Int[Array, " window-1"]
HYBRID_LENGTH = 32
CHANCE = 0.1  # of each guess, on a model that was not tuned for this


@dataclasses.dataclass(frozen=True)
class Jacobi(Drafter):
    """Refines a window of guesses until they are the model's own predictions (Santilli et al. 2023, arXiv 2305.10427).

    Under sampling, guesses are drawn with the noise that will judge them (arXiv 2510.24211).
    """

    window: int = option(4, "Tokens solved at once.", accelerator=16, low=1, high=MAX_NODES)
    form: Literal["sliding", "block", "hybrid"] = option(
        "sliding", "sliding refills the window in every pass; block finishes it first; hybrid is block, then plain."
    )
    hybrid_length: int | None = option(
        None, f"Tokens after which hybrid decodes plainly; none is {HYBRID_LENGTH}.", low=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hybrid_length is not None and self.form != "hybrid":
            raise UsageError("jacobi's hybrid_length has no effect on this form. Add form=hybrid.")

    def init(self, row: Row) -> Guesses:
        return jnp.full(self.window - 1, row.root)

    def propose(self, state: Guesses, row: Row) -> Tree:
        solved = row.length - row.prompt_length
        unsolved = self.window if self.form == "sliding" else self.window - solved % self.window
        if self.form == "hybrid":
            unsolved = jnp.minimum(unsolved, (self.hybrid_length or HYBRID_LENGTH) - solved)
        return Tree.chain(state, valid=jnp.arange(1, self.window) < unsolved, chances=CHANCE)

    def update(self, state: Guesses, row: Row, outcome: Outcome) -> Guesses:
        predictions = jax.vmap(row.sample)(outcome.logits, outcome.positions + 1)[outcome.own]
        # The window moves past the new tokens, and the last prediction fills its tail.
        shifted = outcome.accepted.sum() + jnp.arange(self.window - 1)
        return predictions[jnp.minimum(shifted, (outcome.own >= 0).sum() - 1)]
