import dataclasses

import jax.numpy as jnp

from pardec.engine.drafting import Drafter
from pardec.engine.row import Row
from pardec.engine.strategy import State
from pardec.engine.tree import Tree


@dataclasses.dataclass(frozen=True)
class Autoregressive(Drafter):
    """One token per pass: the baseline, through the same loop and kernels."""

    def propose(self, state: State, row: Row) -> Tree:
        return Tree.chain(jnp.zeros(0, jnp.int32))
