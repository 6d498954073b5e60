import dataclasses

import jax.numpy as jnp

from pardec.api import Drafter, Row, State, Tree


@dataclasses.dataclass(frozen=True)
class Autoregressive(Drafter):
    """Decodes one token per pass: the baseline, through the same loop and kernels.

    Example:
        >>> result = model.generate("What is 12 + 7?", pardec.Autoregressive())
    """

    def propose(self, state: State, row: Row) -> Tree:
        return Tree.chain(jnp.zeros(0, jnp.int32))
