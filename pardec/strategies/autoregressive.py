import dataclasses

import jax.numpy as jnp

from pardec.core.row import Row
from pardec.core.strategy import State
from pardec.drafting.drafter import Drafter
from pardec.drafting.tree import Tree


@dataclasses.dataclass(frozen=True)
class Autoregressive(Drafter):
    """One token per pass: the baseline, through the same loop and kernels."""

    def propose(self, state: State, row: Row) -> Tree:
        return Tree.chain(jnp.zeros(0, jnp.int32))
