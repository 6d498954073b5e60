"""One pass verifies a chain, and drafts the next one for every way that the verdict may go."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pardec.api import BatchDrafter, Cache, Outcome, Probes, Proposal, Resource, Row, SelfDraft

Chain = Int[Array, "B block-1"]


@dataclasses.dataclass(frozen=True)
class VerifiedBlocks(BatchDrafter):
    """After each node of the chain hangs a block of masks, which sees the text up to there and itself."""

    name = "set_block"

    block: int

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (SelfDraft(),)

    def start(self, rows: Row) -> Chain:
        return jnp.full((len(rows.done), self.block - 1), -1)

    def propose(self, state: Chain, rows: Row, cache: Cache) -> tuple[Proposal, Chain]:
        anchors, offsets = jnp.divmod(jnp.arange(self.block**2), self.block)
        masks = Probes(jnp.full(len(anchors), rows.masking.token), anchors, 1 + offsets, anchors[:, None] == anchors)
        probes = jax.tree.map(lambda field: jnp.broadcast_to(field, (len(state), *field.shape)), masks)
        return dataclasses.replace(Proposal.chain(state), probes=probes), state

    def update(self, state: Chain, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> Chain:
        """The first mask after the last accepted node stands where the bonus token now does. The others draft."""
        assert outcome.probe_hidden is not None
        ahead = jnp.arange(self.block - 1)
        places = self.block * (outcome.accepted.sum(1, keepdims=True) - 1) + 1 + ahead
        hidden = jnp.take_along_axis(outcome.probe_hidden, places[..., None], 1)
        return rows.sample_each(rows.resources[SelfDraft()].logits(hidden), rows.length[:, None] + ahead)
