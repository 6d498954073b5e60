"""What `auto` runs: at each step, it drafts and verifies what repays its time at the pace that the row has reached."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.drafting.drafter import Outcome
from pardec.drafting.tree import Tree
from pardec.models.cache import Cache
from pardec.models.draft import TARGET
from pardec.strategies.merged import Merged
from pardec.strategies.speculation.calibration import Calibration
from pardec.strategies.speculation.growth import NONE, Growth, Shape, Speculation
from pardec.strategies.speculation.pool import UNEXPANDED, Pool
from pardec.strategies.speculation.speculator import Speculator

MEMORY = 0.93  # of the running means, per step
REGROWTH = 2.5  # rounds that the cheaper draft will spend on new guesses, after one of the better draft
RECOVERY = 0.02  # per step, so that a draft that has failed is tried again


class Pace(NamedTuple):
    tokens: Float[Array, "*B"]  # per step
    time: Float[Array, "*B"]  # per step, in plain passes
    skills: Float[Array, "*B K"]  # the chance of each draft's best child

    @property
    def price(self) -> Float[Array, "*B"]:
        """Of a plain pass's time, in tokens."""
        return jnp.maximum(self.tokens / self.time, 1)


class PricedDraft(NamedTuple):
    name: str
    costs: tuple[float, ...]
    usual_skill: float

    def __str__(self) -> str:
        source, _, bits = self.name.partition(":")
        model = "the model itself" if source == TARGET else "the draft model"
        return f"{model}{bits and f' at {bits} bits'} at {self.costs[0]:.2f} of a pass"


@dataclasses.dataclass(frozen=True)
class Paced(Speculator):
    """Costs are in plain passes, by width from 1 on."""

    name = "auto"

    seeds: Merged
    costs: tuple[float, ...]
    drafts: tuple[PricedDraft, ...] = ()
    rounds: int = 0
    skips_padding: bool = True

    def narrow_widths(self) -> tuple[int, ...]:
        return () if self.skips_padding else (1,)

    def draft_names(self) -> tuple[str, ...]:
        return tuple(draft.name for draft in self.drafts)

    def shape(self) -> Shape:
        beam = len(self.drafts[0].costs) if self.drafts else 1
        return Shape(len(self.costs), self.rounds, beam, 3 if len(self.costs) > 8 else 2)

    def guessers(self) -> Merged:
        return self.seeds

    def describe_plan(self) -> str:
        drafters = ", and ".join(map(str, (self.seeds.name, *self.drafts)))
        costs = " ".join(f"{cost:.2f}" for cost in self.costs[:16])
        return f"{drafters}; up to {len(self.costs)} positions, which cost {costs}"

    def first_notes(self, row: Row) -> Pace:
        return Pace(jnp.float32(2.6), jnp.float32(1.6), jnp.array([draft.usual_skill for draft in self.drafts], float))

    def worth_reading(
        self, level: int, state: Speculation, pool: Pool, picks: Int[Array, " beam"]
    ) -> Bool[Array, " beam"]:
        """A round moves the edge of the tree on, by a token for each node that it reads on the right path.

        Beyond those tokens, the cheap drafters will guess about as well as they do now.
        """
        pace, skill = state.notes, state.notes.skills[level]
        costs, scores = jnp.array(self.drafts[level].costs), pool.tree.scores[picks] * (picks != NONE)
        worthy = (scores * skill > pace.price * jnp.diff(costs, prepend=costs[0])).cumprod().astype(bool)
        gained = skill * (scores @ worthy - scores[0] * jnp.arange(len(picks))).clip(0, scores[0])
        before, after = (self._value(pace, jnp.append(pool.tree.scores, new)).max() for new in (0 * gained, gained))
        cost = costs[worthy.sum() - 1] + REGROWTH * sum(cheaper.costs[0] for cheaper in self.drafts[:level])
        return worthy & (after - before > pace.price * cost)

    def worth_verifying(self, state: Speculation, tree: Tree) -> Bool[Array, " N"]:
        return jnp.argsort(jnp.argsort(-tree.scores)) <= self._value(state.notes, tree.scores).argmax()

    def learn(self, state: Speculation, rows: Row, outcome: Outcome, growth: Growth, cache: Cache) -> Pace:
        pace, pool, beam = state.notes, growth.pool, self.shape().beam
        time, skills = jnp.array(self.costs)[outcome.tree.valid.sum(1) - 1], pace.skills
        for level, draft in enumerate(self.drafts):
            slots = pool.slots[:, level]
            is_read = slots != UNEXPANDED
            widths = (is_read[..., None] & ((slots[..., None] - 1) // beam == jnp.arange(self.rounds))).sum(1)
            time += jnp.array((0.0, *draft.costs))[widths].sum(1)
            claims = pool.claims[:, level] * (pool.tree.parents == 0) * pool.tree.valid
            best, skill = jax.vmap(Calibration.__call__)(state.calibrations[level], claims.max(1)), skills[:, level]
            skills = skills.at[:, level].add(
                jnp.where(claims.any(1), (1 - MEMORY) * (best - skill), RECOVERY * (draft.usual_skill - skill))
            )
        tokens = MEMORY * pace.tokens + (1 - MEMORY) * outcome.accepted.sum(1)
        return Pace(tokens, MEMORY * pace.time + (1 - MEMORY) * time, skills)

    def _value(self, pace: Pace, scores: Float[Array, " n"]) -> Float[Array, " N"]:
        """Of verifying the best 1, 2, ... nodes: the tokens to expect, less the price of the time."""
        best = -jnp.sort(-jnp.pad(scores, (0, len(self.costs))))[: len(self.costs)]
        return best.cumsum() - pace.price * jnp.array(self.costs)
