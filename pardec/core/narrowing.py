"""A pass at the narrowest of a few fixed widths, for strategies whose passes are sometimes far smaller."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pardec.core.model import Model
from pardec.core.options import MAX_NODES
from pardec.kernels.operands import Mask, Rule, Tokens


def narrowest_pass(
    model: Model, inputs: Array, positions: Array, mask: Mask, cache: Any, widths: Sequence[int]
) -> tuple[Array, Any]:
    """Leaves out the padding at the end of all rows. Each width adds a copy of the model to the program."""
    full = positions.shape[1]

    def run(width: int) -> tuple[Array, Any]:
        if isinstance(mask, Rule):
            rule = Rule(*(labels[:, :width] for labels in mask))
            visible: Mask = rule.sees(rule) if width <= MAX_NODES else rule
        else:
            visible = mask[:, :width, :width]
        return model(inputs[:, :width], positions[:, :width], visible, cache)

    def padded(width: int) -> Any:
        hidden, passed = run(width)
        return jnp.pad(hidden, [(0, 0), (0, full - width), (0, 0)]), passed.padded(full).pending

    if not (narrow := sorted({width for width in widths if 0 < width < full})):
        return run(full)
    needed = (Tokens(positions, mask).live() * jnp.arange(1, full + 1)).max()
    branches = [lambda width=width: padded(width) for width in (*narrow, full)]
    hidden, pending = jax.lax.switch((jnp.array(narrow) < needed).sum(), branches)
    return hidden, cache.with_pending(pending)
