"""What `auto` decides in each step."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.api import Row, Scheduler, StepReport
from pardec.strategies.auto.tuning import Tuning


class Throughput(NamedTuple):
    """One row's running means."""

    tokens: Float[Array, ""]  # per step
    cost: Float[Array, ""]  # per step
    acceptance: Float[Array, " K"]  # the acceptance rate of each draft's best token

    @property
    def rate(self) -> Float[Array, ""]:
        """Tokens in the time of a plain pass. Plain decoding always gives 1."""
        return jnp.maximum(self.tokens / self.cost, 1)


@dataclasses.dataclass(frozen=True)
class CostAware(Scheduler):
    """Spends time wherever it promises more tokens than the row has been gaining in that time.

    With throughput r, it verifies the n best nodes that maximise (s_1 + ... + s_n) - r cost(n), where s is a node's
    acceptance probability. It takes a draft pass if that should raise the maximum by more than r times its cost.
    """

    costs: tuple[float, ...]  # of the target, by width from 1 on
    draft_costs: tuple[tuple[float, ...], ...]  # the same for each draft
    usual_acceptance: tuple[float, ...]
    tuning: Tuning

    def init(self, row: Row) -> Throughput:
        acceptance = jnp.array(self.usual_acceptance, jnp.float32)
        return Throughput(jnp.float32(self.tuning.initial_tokens), jnp.float32(self.tuning.initial_cost), acceptance)

    def worth_expanding(
        self, state: Throughput, level: int, frontier: Float[Array, " beam"], scores: Float[Array, " P"]
    ) -> Bool[Array, " beam"]:
        acceptance = state.acceptance[level]
        costs = jnp.array(self.draft_costs[level])
        pays_its_width = (frontier * acceptance > state.rate * jnp.diff(costs, prepend=costs[0])).cumprod().astype(bool)

        # A pass moves the edge of the tree on by a token for each node on the right path. These are the new scores.
        new_scores = acceptance * (frontier @ pays_its_width - frontier[0] * jnp.arange(len(frontier))).clip(
            0, frontier[0]
        )
        before = self._net_gains(state, scores).max()
        after = self._net_gains(state, jnp.append(scores, new_scores)).max()
        regrowth = self.tuning.regrowth * sum(cheaper[0] for cheaper in self.draft_costs[:level])
        return pays_its_width & (after - before > state.rate * (costs[pays_its_width.sum() - 1] + regrowth))

    def worth_verifying(self, state: Throughput, scores: Float[Array, " N"]) -> Bool[Array, " N"]:
        ranks = jnp.argsort(jnp.argsort(-scores))
        return ranks <= self._net_gains(state, scores).argmax()

    def update(self, state: Throughput, report: StepReport) -> Throughput:
        decay = self.tuning.decay
        cost = jnp.array(self.costs)[report.verified - 1]
        for costs, widths in zip(self.draft_costs, report.draft_widths, strict=True):
            cost += jnp.array((0.0, *costs))[widths].sum()
        observed = (1 - decay) * (report.root_acceptance - state.acceptance)
        recovered = self.tuning.recovery * (jnp.array(self.usual_acceptance) - state.acceptance)
        return Throughput(
            tokens=decay * state.tokens + (1 - decay) * report.tokens,
            cost=decay * state.cost + (1 - decay) * cost,
            acceptance=state.acceptance + jnp.where(jnp.isnan(report.root_acceptance), recovered, observed),
        )

    def _net_gains(self, state: Throughput, scores: Float[Array, " n"]) -> Float[Array, " N"]:
        """Returns the tokens to expect from verifying the best 1, 2, ... nodes, less those that the time is worth."""
        best = -jnp.sort(-jnp.pad(scores, (0, len(self.costs))))[: len(self.costs)]
        return best.cumsum() - state.rate * jnp.array(self.costs)
