import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.api import MAX_NODES, Canvas, Machine, Masking, Row, Span, Strategy, Unmasker, UsageError, Verifier, option
from pardec.strategies.options import POLICY_HELP, VERIFIER_HELP
from pardec.strategies.verified_blocks import VerifiedBlocks, fastest_block, position_price

VERIFIED_BLOCK = 4  # small, since a verified pass grows with the square of the block


@dataclasses.dataclass(frozen=True)
class SetBlock(Unmasker):
    """Unmasks one block at a time, after a causal past with an exact KV cache (Gat et al. 2025, arXiv 2509.04185).

    Each pass draws x_i ~ p(x_i | x_<t, the block's known tokens) independently for every mask i of the block that
    starts at t, and the policy picks those that are written. The pass that opens a block also caches the last one.
    With `verified`, blocks are draft tokens for the same model's next-token predictions, which is exact.

    Example:
        >>> result = model.generate(prompt, pardec.SetBlock(policy="entropy_bound:0.35", block=8))
    """

    suits = ("set_block",)

    policy: str = option("entropy_bound:0.35", POLICY_HELP)
    block: int | None = option(
        None,
        f"Block size; none is the largest that was trained, {VERIFIED_BLOCK} if verified, or the fastest if causal.",
        low=1,
        high=128,
    )
    verified: bool = option(False, "Exact: blocks are only drafts, which the next pass verifies (SPACE, TiDAR).")
    verifier: str | Verifier = option("exact", VERIFIER_HELP, quiet=True)
    price: float | None = option(
        None,
        "With causal masks, the expected tokens that a position must gain. none is its cost, or 0 if block is given.",
        low=0,
        high=1,
        quiet=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.verifier != "exact" and not self.verified:
            raise UsageError("Only verified blocks have a verifier. Add verified=true.")
        if self.verified:
            object.__setattr__(self, "guarantee", VerifiedBlocks(1, verifier=self.verifier).guarantee)
            if (self.policy, self.order, self.postpone_end) != (SetBlock.policy, None, False):
                raise UsageError("Verified blocks have no policy. Leave out policy, order and postpone_end.")
            if self.block and self.block * (self.block + 1) > MAX_NODES:
                raise UsageError(f"A verified pass has block * (block + 1) positions. Stay within {MAX_NODES}.")

    def check_model(self, masking: Masking) -> None:
        super().check_model(masking)
        if masking.shifted and not self.verified:
            raise UsageError("This model's masks are causal, and can only draft. Use set_block:verified=true.")
        if self.price is not None and not masking.shifted:
            raise UsageError("Only causal masks can be left out of a block one by one. Leave out price.")
        if (self.block or 0) > (masking.block or 0):
            raise UsageError(f"This model was trained on blocks of up to {masking.block}. Lower block={self.block}.")

    def check_template(self) -> None:
        if self.verified:
            raise UsageError(f"{self.name} cannot keep a template when it verifies blocks. Leave out verified=true.")

    def block_size(self, row: Row) -> int:
        return self.filter_block(row) or self.block or row.masking.block or 1

    def widths(self, row: Row) -> Sequence[int]:
        return self.block_size(row), 2 * self.block_size(row)

    def span(self, canvas: Canvas, row: Row, cached: Int[Array, ""]) -> Span:
        segments = jnp.minimum(canvas.positions, canvas.block.start)  # causal up to the block, which is one segment
        return Span.after_cache(canvas, cached, segments)

    def planned(self, machine: Machine) -> Strategy:
        if not self.verified:
            return self
        largest = machine.masking.block or 1
        if not machine.masking.shifted:
            return VerifiedBlocks(self.block or min(VERIFIED_BLOCK, largest), verifier=self.verifier)
        if not machine.skips_padding:
            return VerifiedBlocks(self.block or fastest_block(machine), self.price or 0.0, verifier=self.verifier)
        price = position_price(machine) if self.price is None and not self.block else self.price
        return VerifiedBlocks(self.block or largest, price or 0.0, bits=4, verifier=self.verifier)
