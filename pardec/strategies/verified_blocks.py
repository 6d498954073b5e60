"""One pass verifies a chain, and drafts the next one for every way that the verdict may go."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pardec.api import BatchDrafter, Cache, Machine, Masking, Outcome, Probes, Proposal, Resource, Row, SelfDraft

ACCEPTANCE_RATE = 0.5  # of each draft token, for a model that does not state its own
USUAL_SPEED_UP = 1.25
TIMED_WIDTHS = (4, 12)


class Chain(NamedTuple):
    tokens: Int[Array, "B depth"]
    scores: Float[Array, "B depth"]  # the probability that each is accepted, by the masks' own confidence


@dataclasses.dataclass(frozen=True)
class VerifiedBlocks(BatchDrafter):
    """After each node of the chain hangs a block of masks, which sees the text up to there and itself.

    Attributes:
        block: The masks after a node.
        price: The expected tokens that a position must gain, or it is left out. Only causal masks can be.
        bits: The bits of the LM head with which the masks draft, or None for the target's own.
    """

    name = "set_block"

    block: int
    price: float = 0.0
    bits: int | None = None

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (SelfDraft(self.bits),)

    def describe_plan(self) -> str:
        blocks = f"blocks of {self.block} masks"
        return f"{blocks}, each where it gains {self.price} tokens" if self.price else blocks

    def start(self, rows: Row) -> Chain:
        depth = self.block if rows.masking.shifted else self.block - 1
        shape = (len(rows.done), depth)
        return Chain(jnp.full(shape, -1), jnp.zeros(shape))

    def propose(self, state: Chain, rows: Row, cache: Cache) -> tuple[Proposal, Chain]:
        anchors, ahead = np.divmod(np.arange((1 + state.tokens.shape[1]) * self.block), self.block)
        sees = anchors[:, None] == anchors
        sees = np.tril(sees) if rows.masking.shifted else sees
        masks = np.full(len(anchors), rows.masking.token), anchors, 1 + ahead, sees
        probes = Probes(*(jnp.broadcast_to(field, (len(rows.done), *field.shape)) for field in masks))

        # A mask gains a token if its anchor is the last accepted node, and its draft token is then accepted.
        is_drafted = state.scores >= self.price
        ends_here = -jnp.diff(jnp.where(is_drafted, state.scores, 0), prepend=1, append=0)
        pays = ends_here[:, anchors] * acceptance_of(rows.masking)[ahead] >= self.price
        probes = probes._replace(mask=probes.mask & pays[..., None])
        return dataclasses.replace(Proposal.chain(state.tokens, valid=is_drafted), probes=probes), state

    def update(self, state: Chain, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> Chain:
        """The block after the last accepted node drafts. Unless it is shifted, its first mask is the bonus token's."""
        assert outcome.probe_hidden is not None and proposal.probes is not None
        node = outcome.accepted.sum(1, keepdims=True) - 1
        ahead = jnp.arange(state.tokens.shape[1])
        first_mask = 0 if rows.masking.shifted else 1
        places = jnp.arange(len(node))[:, None], node * self.block + first_mask + ahead
        was_run = proposal.probes.mask.any(2)[places]
        logits = rows.resources[SelfDraft(self.bits)].logits(outcome.probe_hidden[places], was_run)
        tokens = rows.sample_each(logits, rows.length[:, None] + ahead)
        confidence = jnp.take_along_axis(jax.nn.softmax(logits), tokens[..., None], 2)[..., 0] if self.price else 1.0
        return Chain(jnp.where(was_run, tokens, -1), (was_run * confidence).cumprod(1))


def acceptance_of(masking: Masking) -> Float[np.ndarray, " block"]:
    return np.array(masking.acceptance or ACCEPTANCE_RATE ** (1 + np.arange(masking.block or 1)))


def position_price(machine: Machine) -> float:
    """Returns the tokens that could be decoded in the time of two positions: a mask, and then its draft token."""
    slope = np.diff(machine.costs(TIMED_WIDTHS)) / np.diff(TIMED_WIDTHS)
    return round(max(0.01, 2 * USUAL_SPEED_UP * slope.item()), 2)


def fastest_block(machine: Machine) -> int:
    """Returns the block with the most tokens for its cost, where all positions of a pass cost, used or not."""
    tokens = 1 + acceptance_of(machine.masking).cumsum()
    costs = machine.costs([(block + 1) ** 2 for block in range(1, len(tokens) + 1)])
    return 1 + int((tokens / costs).argmax())
