"""What `auto` decides in each step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.api import Row, Scheduler, StepReport
from pardec.strategies.auto.tuning import Tuning

Costs = tuple[tuple[float, ...], ...]  # by the number of live rows and by width, both from 1 on


class Throughput(NamedTuple):
    """One row's running means."""

    tokens: Float[Array, ""]  # per step
    cost: Float[Array, ""]  # per step
    acceptance: Float[Array, " K"]  # the acceptance rate of each draft's best token
    live_rows: Int[Array, ""]  # of the batch, in the last step

    @property
    def rate(self) -> Float[Array, ""]:
        """Tokens in the time of a plain pass. Plain decoding always gives 1."""
        return jnp.maximum(self.tokens / self.cost, 1)

    def now(self, costs: Costs) -> Float[Array, " widths"]:
        """Returns the costs by width, if every live row takes that many positions."""
        return jnp.array(costs)[self.live_rows.clip(1, len(costs)) - 1]


@dataclasses.dataclass(frozen=True)
class CostAware(Scheduler):
    """Spends time wherever it promises more tokens than the row has been gaining in that time.

    With throughput r, it verifies the n best nodes that maximise (s_1 + ... + s_n) - r cost(n), where s is a node's
    acceptance probability. It takes a draft pass if that should raise the maximum by more than r times its cost.
    """

    costs: Costs  # of the target
    draft_costs: tuple[Costs, ...]
    usual_acceptance: tuple[float, ...]
    tuning: Tuning

    def init(self, row: Row) -> Throughput:
        return Throughput(
            tokens=jnp.float32(self.tuning.initial_tokens),
            cost=jnp.float32(self.tuning.initial_cost),
            acceptance=jnp.array(self.usual_acceptance, jnp.float32),
            live_rows=jnp.int32(len(self.costs)),
        )

    def worth_expanding(
        self, state: Throughput, level: int, frontier: Float[Array, " beam"], scores: Float[Array, " P"]
    ) -> Bool[Array, " beam"]:
        acceptance = state.acceptance[level]
        costs = state.now(self.draft_costs[level])
        pays_its_width = (frontier * acceptance > state.rate * jnp.diff(costs, prepend=costs[0])).cumprod().astype(bool)

        # A pass moves the edge of the tree on by a token for each node on the right path. These are the new scores.
        remaining = frontier @ pays_its_width - frontier[0] * jnp.arange(len(frontier))
        new_scores = acceptance * remaining.clip(0, frontier[0])
        before = self._net_gains(state, scores).max()
        after = self._net_gains(state, jnp.append(scores, new_scores)).max()
        regrowth = self.tuning.regrowth * sum(state.now(cheaper)[0] for cheaper in self.draft_costs[:level])
        return pays_its_width & (after - before > state.rate * (costs[pays_its_width.sum() - 1] + regrowth))

    def worth_verifying(self, state: Throughput, scores: Float[Array, " N"]) -> Bool[Array, " N"]:
        ranks = jnp.argsort(jnp.argsort(-scores))
        return ranks <= self._net_gains(state, scores).argmax()

    def update(self, state: Throughput, report: StepReport) -> Throughput:
        decay = self.tuning.decay
        cost = state.now(self.costs)[report.verified - 1]
        for costs, widths in zip(self.draft_costs, report.draft_widths, strict=True):
            cost += jnp.append(0, state.now(costs))[widths].sum()
        observed = (1 - decay) * (report.root_acceptance - state.acceptance)
        recovered = self.tuning.recovery * (jnp.array(self.usual_acceptance) - state.acceptance)
        return Throughput(
            tokens=decay * state.tokens + (1 - decay) * report.tokens,
            cost=decay * state.cost + (1 - decay) * cost,
            acceptance=state.acceptance + jnp.where(jnp.isnan(report.root_acceptance), recovered, observed),
            live_rows=report.live_rows,
        )

    def _net_gains(self, state: Throughput, scores: Float[Array, " n"]) -> Float[Array, " N"]:
        """Returns the tokens to expect from verifying the best 1, 2, ... nodes, less those that the time is worth."""
        costs = state.now(self.costs)
        best = jax.lax.top_k(jnp.pad(scores, (0, len(costs))), len(costs))[0]
        return best.cumsum() - state.rate * costs
