import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.core.options import MAX_NODES, option
from pardec.core.row import Row
from pardec.core.strategy import Model, State, Step
from pardec.errors import UsageError
from pardec.models.cache import Cache
from pardec.models.masking import Masking
from pardec.strategies.verified_blocks import verified_step
from pardec.unmasking.canvas import Canvas, Stretch
from pardec.unmasking.unmasker import POLICY_HELP, Unmasker, after_cache

VERIFIED_BLOCK = 4


@dataclasses.dataclass(frozen=True)
class SetBlock(Unmasker):
    """A causal past with an exact cache, and one block that is unmasked (Gat et al. 2025, arXiv 2509.04185)."""

    suits = ("set_block",)

    policy: str = option("entropy_bound:0.35", POLICY_HELP)
    block: int | None = option(
        None, f"none is the largest that the model was trained on, or {VERIFIED_BLOCK} if verified.", low=1, high=128
    )
    verified: bool = option(False, "Exact: blocks are only drafts, which the next pass verifies (SPACE, TiDAR).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verified:
            object.__setattr__(self, "guarantee", "exact")
            if (self.policy, self.order, self.postpone_end) != (SetBlock.policy, None, False):
                raise UsageError("Verified blocks have no policy. Leave out policy, order and postpone_end.")
            if self.block and self.block * (self.block + 1) > MAX_NODES:
                raise UsageError(f"A verified pass feeds block * (block + 1) positions. Stay within {MAX_NODES}.")

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        if (self.block or 0) > (masking.block or 0):
            raise UsageError(f"This model was trained on blocks of up to {masking.block}. Lower block={self.block}.")

    def block_size(self, row: Row) -> int:
        largest = row.masking.block or 1
        return self.block or (min(VERIFIED_BLOCK, largest) if self.verified else largest)

    def widths(self, row: Row) -> Sequence[int]:
        return self.block_size(row), 2 * self.block_size(row)

    def stretch(self, canvas: Canvas, row: Row, cached: Int[Array, ""]) -> Stretch:
        return after_cache(canvas, cached, jnp.minimum(canvas.positions, canvas.block.start))

    def start(self, rows: Row) -> Any:
        return jnp.full((len(rows.done), self.block_size(rows) - 1), -1) if self.verified else super().start(rows)

    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        return verified_step(state, rows, model, cache) if self.verified else super().step(state, rows, model, cache)
