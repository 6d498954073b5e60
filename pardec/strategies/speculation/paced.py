"""What `auto` runs: at each step, it drafts and verifies what repays its time at the pace that the row has reached."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.engine.drafting import Outcome
from pardec.engine.row import Row
from pardec.engine.tree import Tree
from pardec.models.cache import Cache
from pardec.strategies.merged import Merged
from pardec.strategies.speculation.pool import UNEXPANDED, Pool
from pardec.strategies.speculation.speculator import NONE, Growth, Shape, Speculation, Speculator

MEMORY = 0.93  # of the running means, per step
THRIFT = 1.0
RECOVERY = 0.02  # per step, so that a draft that has failed is tried again


class Pace(NamedTuple):
    tokens: Float[Array, "*B"]  # per step
    time: Float[Array, "*B"]  # per step, in plain passes
    skill: Float[Array, "*B"]  # the chance of the draft's best child

    @property
    def price(self) -> Float[Array, "*B"]:
        """Of a plain pass's time, in tokens."""
        return jnp.maximum(self.tokens / self.time, 1)


@dataclasses.dataclass(frozen=True)
class Paced(Speculator):
    """Costs are in plain passes, by width from 1 on."""

    name = "auto"

    seeds: Merged
    costs: tuple[float, ...]
    drafter: str | None = None
    draft_costs: tuple[float, ...] = ()
    rounds: int = 0
    usual_skill: float = 0.0
    skips_padding: bool = True

    def narrow_widths(self) -> tuple[int, ...]:
        return () if self.skips_padding else (1,)

    def draft_name(self) -> str | None:
        return self.drafter

    def shape(self) -> Shape:
        return Shape(len(self.costs), self.rounds, max(len(self.draft_costs), 1), 3 if len(self.costs) > 8 else 2)

    def guessers(self) -> Merged:
        return self.seeds

    def describe_plan(self) -> str:
        source, _, bits = (self.drafter or "").partition(":")
        draft = {"self": "the model itself", "model": "the draft model"}.get(source, "") + (bits and f" at {bits} bits")
        draft = draft and f", and {draft} at {self.draft_costs[0]:.2f} of a pass"
        costs = " ".join(f"{cost:.2f}" for cost in self.costs[:16])
        return f"{self.seeds.name}{draft}; up to {len(self.costs)} positions, which cost {costs}"

    def first_notes(self, row: Row) -> Pace:
        return Pace(jnp.float32(2.6), jnp.float32(1.6), jnp.float32(self.usual_skill))

    def worth_reading(self, state: Speculation, pool: Pool, picks: Int[Array, " beam"]) -> Bool[Array, " beam"]:
        """A round moves the edge of the tree on, by a token for each node that it reads on the right path.

        Beyond those tokens, the cheap drafters will guess about as well as they do now.
        """
        pace, costs, scores = state.notes, jnp.array(self.draft_costs), pool.tree.scores[picks] * (picks != NONE)
        worthy = (scores * pace.skill > pace.price * jnp.diff(costs, prepend=costs[0])).cumprod().astype(bool)
        gained = pace.skill * (scores @ worthy - scores[0] * jnp.arange(len(picks))).clip(0, scores[0])
        before, after = (self._value(pace, jnp.append(pool.tree.scores, new)).max() for new in (0 * gained, gained))
        return worthy & (after - before > THRIFT * pace.price * costs[worthy.sum() - 1])

    def worth_verifying(self, state: Speculation, tree: Tree) -> Bool[Array, " N"]:
        return jnp.argsort(jnp.argsort(-tree.scores)) <= self._value(state.notes, tree.scores).argmax()

    def learn(self, state: Speculation, rows: Row, outcome: Outcome, growth: Growth, cache: Cache) -> Pace:
        pace, pool, beam = state.notes, growth.pool, self.shape().beam
        time, skill = jnp.array(self.costs)[outcome.tree.valid.sum(1) - 1], pace.skill
        if self.drafter:
            is_read = pool.slots != UNEXPANDED
            widths = (is_read[..., None] & ((pool.slots[..., None] - 1) // beam == jnp.arange(self.rounds))).sum(1)
            time += jnp.array((0.0, *self.draft_costs))[widths].sum(1)
            best = (pool.chances * (pool.tree.parents == 0) * pool.tree.valid)[:, 1:].max(1)
            skill += jnp.where(is_read[:, 0], (1 - MEMORY) * (best - skill), RECOVERY * (self.usual_skill - skill))
        tokens = MEMORY * pace.tokens + (1 - MEMORY) * outcome.accepted.sum(1)
        return Pace(tokens, MEMORY * pace.time + (1 - MEMORY) * time, skill)

    def _value(self, pace: Pace, scores: Float[Array, " n"]) -> Float[Array, " N"]:
        """Of verifying the best 1, 2, ... nodes: the tokens to expect, less the price of the time."""
        best = -jnp.sort(-jnp.pad(scores, (0, len(self.costs))))[: len(self.costs)]
        return best.cumsum() - pace.price * jnp.array(self.costs)
