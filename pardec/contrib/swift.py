import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

import pardec
from pardec import Cache, Lasting, Outcome, Proposal, Resource, Row, SelfDraft, option
from pardec.contrib._bayesian import Search, largest
from pardec.contrib._layers import num_layers
from pardec.contrib._options import keep_option

BANDS = (0.5, 0.8, 0.95)  # of confidence
WIDTHS = (10, 8, 5, 3)


@dataclasses.dataclass(frozen=True)
class Swift(pardec.BatchDrafter):
    """SWIFT: the target drafts without layers that it searches for as it goes (Xia et al. 2024, arXiv 2410.06916).

    Each step scores a set by the share of the last `window` tokens that it predicts. The sets are random, but every
    25th is Bayesian optimisation's. The search ends at a score of 0.93, after 300 failures in a row or after 1,000
    trials. The draft stops below `confidence`, and each depth has 3, 5, 8 or 10 tokens as its confidence falls.
    """

    skip_share: float = option(0.45, "The share of the inner layers' attentions and MLPs to skip.", low=0, high=1)
    window: int = option(32, "The latest tokens of the output, on which a set is scored.", low=1, high=256)
    confidence: float = option(0.8, "The draft stops after a token with less.", low=0, high=1)
    depth: int = option(4, "The most draft tokens in a row.", accelerator=25, low=1, high=25)
    keep: bool = keep_option()

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (SelfDraft(),)

    def start(self, rows: Row) -> Lasting[Search]:
        parts = jnp.arange(2 * (num_layers(rows) - 2))  # the attentions and MLPs of the inner layers
        every_other_layer = largest(-(parts // 2 % 2), self._size(rows))
        return Lasting(jax.vmap(lambda _: Search.starting_at(every_other_layer))(rows.done), self.keep)

    def propose(self, state: Lasting[Search], rows: Row, cache: Cache) -> tuple[Proposal, Lasting[Search]]:
        draft = rows.resources[SelfDraft()]

        def predict(drafted: Row, carry: tuple[Any, Array], wanted: Array) -> tuple[Array, Any, Array]:
            logits, scratch = draft.next_logits_on(drafted, cache, carry[0], wanted, _skipped(state.value.best))
            confidence = drafted.confidence(logits)
            width = jnp.array(WIDTHS)[jnp.searchsorted(jnp.array(BANDS), confidence)]
            widths = carry[1].at[:, (drafted.length - rows.length)[0]].set(width)
            return logits, (scratch, widths), confidence >= self.confidence

        first = draft.empty_scratch(len(rows.done), self.depth), jnp.zeros((len(rows.done), self.depth), jnp.int32)
        proposal, (_, widths) = pardec.sample_chain(predict, rows, first, self.depth, max(WIDTHS))
        is_inside = (jnp.arange(proposal.branches) < widths[..., None]).reshape(len(widths), -1)
        tree = proposal.tree._replace(valid=proposal.tree.valid & jnp.insert(is_inside, 0, True, 1))
        return dataclasses.replace(proposal, tree=tree), state

    def update(self, state: Any, rows: Row, outcome: Outcome, proposal: Proposal, cache: Cache) -> Lasting[Search]:
        search = state.value
        goes_on = (search.best_score <= 0.93) & (search.failures < 300) & (search.trials < 1000)
        tries = goes_on & (rows.length - rows.prompt_length > self.window) & ~rows.done

        def candidate(search: Search, row: Row) -> Bool[Array, " P"]:
            key = row.with_fresh_noise(-row.length).key
            random = largest(jax.random.uniform(key, search.best.shape), self._size(row))
            promising = search.most_promising(key)
            return jnp.select([search.trials == 0, search.trials % 25 == 24], [search.best, promising], random)

        def tried() -> Search:
            sets = jax.vmap(candidate)(search, rows)
            scores = rows.resources[SelfDraft()].agreement(rows, cache, self.window, tries, _skipped(sets))
            new = jax.vmap(Search.noted)(search, sets, scores)
            return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(tries, new, old), new, search)

        return state.holding(jax.lax.cond(tries.any(), tried, lambda: search))

    def _size(self, rows: Row) -> int:
        return int(self.skip_share * 2 * (rows.num_layers - 2))


def _skipped(sets: Bool[Array, "B P"]) -> Bool[Array, "B layers 2"]:
    return jnp.pad(sets, ((0, 0), (2, 2))).reshape(len(sets), -1, 2)
