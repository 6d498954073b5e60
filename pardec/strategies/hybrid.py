import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from pardec.api import BatchDrafter, Cache, DraftModel, Outcome, Proposal, Resource, Row, option
from pardec.strategies.options import nodes_option


class HybridState(NamedTuple):
    draft_cache: Any
    transcript: Int[Array, "B S"]  # the draft's whole output, in the rows' own layout, and then -1
    is_written: Bool[Array, " B"]
    cursor: Int[Array, " B"]  # the place in it of the next draft token; within a patch, that of the mismatch
    patched: Int[Array, " B"]  # the tokens of the patch so far, or 0 outside one


@dataclasses.dataclass(frozen=True)
class Hybrid(BatchDrafter):
    """A fast decoder, given as --draft, writes the whole output, and the target patches it (arXiv 2508.19671).

    At the first mismatch the target decodes K tokens plainly. They replace the draft's from the mismatch up to the
    patch's last token, if that is among the next 2K, and otherwise K of them. The rest is verified again.

    Example:
        >>> model = pardec.load(large_model, draft=small_model)
        >>> result = model.generate(prompt, pardec.Hybrid(patch=3))
    """

    nodes: int = nodes_option(accelerator=128, default=16)
    patch: int = option(3, "K: the tokens that the target writes after a mismatch.", low=1, high=32)

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (DraftModel(),)

    def start(self, rows: Row) -> HybridState:
        draft_cache = rows.resources[DraftModel()].prefill(rows)
        unwritten = jnp.zeros_like(rows.done)
        return HybridState(draft_cache, rows.tokens, unwritten, rows.length, jnp.zeros_like(rows.length))

    def propose(self, state: HybridState, rows: Row, cache: Cache) -> tuple[Proposal, HybridState]:
        state, draft_passes = self._with_transcripts(state, rows)
        places = state.cursor[:, None] + jnp.arange(self.nodes - 1)
        tokens = jnp.take_along_axis(state.transcript, places, 1, mode="fill", fill_value=-1)
        valid = (tokens >= 0) & (state.patched == 0)[:, None]
        return Proposal.chain(tokens, valid=valid, draft_passes=draft_passes), state

    def update(self, state: HybridState, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> HybridState:
        gained = rows.length - 1 - outcome.positions[:, 0]
        cursor, patched = jax.vmap(self._followed)(state.transcript, state.cursor, state.patched, rows, gained)
        return state._replace(cursor=cursor, patched=patched)

    def _with_transcripts(self, state: HybridState, rows: Row) -> tuple[HybridState, Int[Array, " B"]]:
        """Lets the draft decode to the end, in a row's first step only."""
        draft = rows.resources[DraftModel()]

        def write_token(carry: tuple[Row, Any]) -> tuple[Row, Any]:
            rows, draft_cache = carry
            logits, draft_cache = draft.next_logits(rows, draft_cache, may_lag=True)
            token = rows.sample(logits, rows.length)[:, None]
            longer = rows.append(token, jnp.where(rows.done, 0, 1))
            done = rows.done | rows.is_end(token)[:, 0] | (longer.length >= rows.limit)
            return dataclasses.replace(longer, done=done), draft_cache

        waiting = dataclasses.replace(rows, done=rows.done | state.is_written)
        written, draft_cache = jax.lax.while_loop(
            lambda carry: ~carry[0].done.all(), write_token, (waiting, state.draft_cache)
        )
        new = jnp.where(jnp.arange(rows.tokens.shape[1]) < written.length[:, None], written.tokens, -1)
        transcript = jnp.where(state.is_written[:, None], state.transcript, new)
        state = state._replace(draft_cache=draft_cache, transcript=transcript, is_written=jnp.ones_like(rows.done))
        return state, written.length - rows.length

    def _followed(
        self, transcript: Array, cursor: Array, patched: Array, row: Row, gained: Array
    ) -> tuple[Array, Array]:
        """Returns the cursor and the patch's length after a row has gained some tokens."""
        ahead = jnp.arange(len(transcript))
        expected = transcript.at[cursor + ahead].get(mode="fill", fill_value=-1)
        agrees = (expected == row.at(row.length - gained + ahead)) & (ahead < gained) & (patched == 0)
        matched = agrees.cumprod().sum()
        cursor += matched
        patched += gained - matched

        is_last = jnp.roll(expected, -matched)[: 2 * self.patch] == row.root
        replaced = jnp.where(is_last.any(), is_last.argmax() + 1, patched)
        is_complete = patched >= self.patch
        return cursor + replaced * is_complete, patched * ~is_complete
