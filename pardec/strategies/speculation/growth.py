"""How all drafting with a model grows its tree.

Cheap drafters seed a pool of candidates. In each round, a draft model reads the likeliest nodes that it has not
seen, judges their children and adds its own (OPT-Tree, DySpec, Ouroboros).
With two drafts, the cheap one guesses for the better one: its rounds come before each of the other's.
"""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.row import Row
from pardec.core.strategy import State, Strategy
from pardec.drafting.tree import Tree, merge
from pardec.models.cache import Cache, Pending
from pardec.models.draft import DraftModel
from pardec.strategies.heads import HeadDrafter
from pardec.strategies.merged import Merged
from pardec.strategies.speculation.calibration import Calibration
from pardec.strategies.speculation.pool import UNEXPANDED, Pool, write_at

FAVOURITES = 8  # of a draft's prediction, among which the chances are shared
# The draft's logits differ from the target's by about this much, which says how often its choice is the target's.
BLUR = {"self:4": 0.15, "self:8": 0.04}
USUAL_BLUR = 0.6
AGREEMENT = 2.0  # how much a cheap drafter's odds on a token raise the draft's
TWIG = 6  # nodes that the cheap drafters add in a round, their root included
CATCH_UP = 16  # tokens in a pass, for a draft that has fallen behind
NONE = -1


class Shape(NamedTuple):
    nodes: int  # that are verified at most
    rounds: int
    beam: int  # nodes that the draft reads in a round
    branches: int  # children that it gives each


class Speculation(NamedTuple):
    guessing: State  # the cheap drafters'
    cache: Cache | None  # a second model's own
    calibrations: tuple[Calibration, ...]  # one for each draft
    notes: State = ()  # a subclass's


class Growth(NamedTuple):
    pool: Pool
    rounds: Int[Array, ""]  # so far
    memories: tuple[Pending, ...]  # slot 0 is for the token before the root, which a second model may lack
    laws: Float[Array, "B M V"] | None  # by slot, if children are drawn


@dataclasses.dataclass(frozen=True)
class Grower(Strategy):
    """Subclasses name the drafts and the sizes, and say what is worth reading."""

    @abc.abstractmethod
    def draft_names(self) -> tuple[str, ...]:
        """By `level`: at most two, the cheaper first. Only the first may be a second model."""

    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def guessers(self) -> Merged | None: ...

    @abc.abstractmethod
    def worth_reading(
        self, level: int, state: Speculation, pool: Pool, picks: Int[Array, " beam"]
    ) -> Bool[Array, " beam"]:
        """Of the likeliest unread nodes, best first. What is false for a node must be so for all after it."""

    def skipped(self, state: Speculation) -> Bool[Array, "B layers 2"] | None:
        return None

    def blur(self, level: int) -> float:
        return BLUR.get(self.draft_names()[level], USUAL_BLUR)

    def draft_vocabulary(self) -> int | None:
        return None

    @property
    def draws_children(self) -> bool:
        return False

    def draw_children(
        self, number: Array, pool: Pool, picks: Array, logits: Float[Array, "beam V"], row: Row
    ) -> tuple[Pool, Float[Array, "beam V"]]:
        """If `draws_children`: the pool with that round's, and the laws that they were drawn from."""
        raise TypeError(f"{self.name} sets draws_children, so it must define draw_children.")

    def draft(self, level: int = 0) -> DraftModel:
        return self.given(self.draft_names()[level])

    def head_names(self) -> tuple[str, ...]:
        guessers = self.guessers()
        return (*self.draft_names(), *(guessers.head_names() if guessers else ()))

    def with_heads(self, heads: Mapping[str, Any]) -> Self:
        bound, guessers = super().with_heads(heads), self.guessers()
        vars(bound)["_guessers"] = guessers and guessers.with_heads(heads)
        return bound

    @property
    def _bound_guessers(self) -> Merged | None:
        return vars(self)["_guessers"]

    @property
    def _added(self) -> int:
        """Nodes in a round: the draft's children, and the cheap drafters' guesses after the best of them."""
        shape = self.shape()
        return shape.beam * shape.branches + (TWIG - 1) * (self._bound_guessers is not None)

    @property
    def _seeds(self) -> int:
        return self._bound_guessers.nodes if self._bound_guessers else 1

    @property
    def _slots(self) -> int:
        return 1 + self.shape().rounds * self.shape().beam

    def _seed(self, guessing: State, row: Row) -> tuple[Pool, State, Int[Array, " 3"]]:
        seeds, fault = Tree.chain(jnp.zeros(0, jnp.int32)), jnp.zeros(3, jnp.int32)
        if self._bound_guessers:
            seeds, guessing, fault = self._bound_guessers._draft(guessing, row)
        seeds = seeds._replace(tokens=seeds.tokens.at[0].set(row.root))
        size = self._seeds + self.shape().rounds * self._added
        return Pool.of(seeds, size, len(self.draft_names())), guessing, fault

    def _grow(
        self, state: Speculation, pool: Pool, rows: Row, cache: Cache, own: Cache | None
    ) -> tuple[Growth, Cache | None]:
        levels, most, size = range(len(self.draft_names())), self.shape().rounds, (len(rows.done), self._slots)
        laws = jnp.zeros((*size, rows.vocab_size)) if self.draws_children else None
        growth = Growth(pool, jnp.int32(0), tuple(self.draft(level).empty_memory(*size) for level in levels), laws)
        if not levels:
            return growth, own
        if own is not None:  # a draft that may not be asked stays behind for now
            is_asked = (self._picks(0, state, pool, rows)[:, 0] != NONE) | (len(levels) > 1)
            own = self.draft().read(own, rows.tokens, jnp.where(is_asked, rows.length - 2, 0), CATCH_UP)
        first_cache = cache if own is None else own
        if len(levels) == 1:
            return self._rounds(0, state, growth, rows, first_cache, most), own

        def turn(carry: tuple[Growth, Array]) -> tuple[Growth, Array]:
            guessed = self._rounds(0, state, carry[0], rows, first_cache, most - 1)
            judged = self._rounds(1, state, guessed, rows, cache, jnp.minimum(guessed.rounds + 1, most))
            return judged, judged.rounds > guessed.rounds

        return jax.lax.while_loop(lambda carry: carry[1], turn, (growth, jnp.bool(True)))[0], own

    def _rounds(
        self, level: int, state: Speculation, growth: Growth, rows: Row, cache: Cache, until: Array | int
    ) -> Growth:
        """One draft goes on while that is worthwhile."""

        def with_picks(growth: Growth) -> tuple[Growth, Array]:
            return growth, self._picks(level, state, growth.pool, rows)

        return jax.lax.while_loop(
            lambda carry: (carry[0].rounds < until) & (carry[1] != NONE).any(),
            lambda carry: with_picks(self._round(level, state, *carry, rows, cache)),
            with_picks(growth),
        )[0]

    def _round(self, level: int, state: Speculation, growth: Growth, picks: Array, rows: Row, cache: Cache) -> Growth:
        (pool, number, memories, laws), draft, shape = growth, self.draft(level), self.shape()
        pool, fed, positions, slots, sees = jax.vmap(functools.partial(self._feed, level, number))(
            pool, picks, rows, cache.length
        )
        hidden, memory = draft.extend(fed, positions, slots, sees, cache, memories[level], self.skipped(state))
        # Where a better draft has spoken, this one only reads along.
        is_settled = (pool.slots[:, level + 1 :] != UNEXPANDED).any(1)
        picks = jnp.where(jnp.take_along_axis(is_settled, picks, 1), NONE, picks)
        logits = draft.logits(hidden[:, 1:], picks != NONE, self.draft_vocabulary())
        if laws is None:
            nearness, tokens = jax.vmap(self._favourites)(pool, picks, logits, rows)
            nearness += draft.rounding_errors(logits, hidden[:, 1:], tokens)
            pool = jax.vmap(functools.partial(self._expand, level, number))(state, pool, picks, nearness, tokens)
        else:
            pool, drawn_from = jax.vmap(functools.partial(self.draw_children, number))(pool, picks, logits, rows)
            laws = jax.lax.dynamic_update_slice_in_dim(laws, drawn_from, 1 + number * shape.beam, 1)
        if self._bound_guessers:
            pool = jax.vmap(functools.partial(self._graft, number))(state, pool, picks, rows)
        return Growth(pool, number + 1, (*memories[:level], memory, *memories[level + 1 :]), laws)

    def _picks(self, level: int, states: Speculation, pools: Pool, rows: Row) -> Int[Array, "B beam"]:
        """What a draft should read next, parents first."""

        def pick(state: Speculation, pool: Pool, row: Row) -> Int[Array, " beam"]:
            positions = row.length - 1 + pool.tree.depths()
            is_open = before_the_end(pool.tree, row).valid & (pool.slots[level] == UNEXPANDED) & ~row.done
            is_open &= (positions + 2 < row.limit) & (positions < self.draft(level).context)
            # No child outranks its parent, and a tie goes to the parent, so a node is never read before its ancestors.
            scores, picks = jax.lax.top_k(jnp.where(is_open, pool.tree.scores, 0), self.shape().beam)
            picks = jnp.where(scores > 0, picks, NONE)
            return jnp.where(self.worth_reading(level, state, pool, picks), picks, NONE)

        return jax.vmap(pick)(states, pools, rows)

    def _feed(self, level: int, number: Array, pool: Pool, picks: Array, row: Row, cached: Array) -> tuple[Any, ...]:
        """Tokens, positions, slots and what each sees, after the token before the root."""
        beam, nodes, lags = self.shape().beam, jnp.arange(len(pool.chances)), cached == row.length - 2
        slots = jnp.where(picks == NONE, NONE, 1 + number * beam + jnp.arange(beam))
        pool = pool._replace(slots=pool.slots.at[level].max(jnp.where(nodes[:, None] == picks, slots, NONE).max(1)))
        sees = pool.slots_of(level, pool.tree.ancestors()[picks], self._slots).at[:, 0].set(lags)
        return (
            pool,
            jnp.append(row.at(row.length - 2), pool.tree.tokens[picks]),
            row.length - 1 + jnp.append(-1, pool.tree.depths()[picks]),
            jnp.append(jnp.where(lags & (picks[0] == 0), 0, NONE), slots),
            jnp.vstack([jnp.arange(self._slots) == 0, sees]),
        )

    def first_child(self, number: Int[Array, ""]) -> Int[Array, ""]:
        return self._seeds + number * self._added

    def _favourites(self, pool: Pool, picks: Array, logits: Float[Array, "beam V"], row: Row) -> tuple[Array, Array]:
        count = min(max(FAVOURITES, self.shape().branches), row.vocab_size)
        return jax.vmap(functools.partial(row.favourites, count=count))(logits, row.length + pool.tree.depths()[picks])

    def _expand(
        self, level: int, number: Array, state: Speculation, pool: Pool, picks: Array, nearness: Array, tokens: Array
    ) -> Pool:
        """Gives the nodes that were read their children, and those that they had the draft's chances."""
        children = pool.children_of(picks)
        known = children[:, None] & (tokens[..., None] == pool.tree.tokens)
        guessed = (known * pool.chances).sum(2).clip(max=0.9)
        support = nearness.clip(-1e9) / self.blur(level)
        claims = jax.nn.softmax(support + jnp.log1p(AGREEMENT * guessed / (1 - guessed)))

        calibration, judged, again = state.calibrations[level], children.any(0), (known * claims[..., None]).sum((0, 1))
        claims, best = jax.lax.top_k(claims, min(self.shape().branches, tokens.shape[1]))
        all_claims = write_at(self.first_child(number), jnp.where(judged, again, pool.claims[level]), claims)
        chances = jnp.where(judged, calibration(again), pool.chances)
        pool = pool._replace(chances=chances, claims=pool.claims.at[level].set(all_claims))
        tokens, is_known = (jnp.take_along_axis(each, best, 1) for each in (tokens, known.any(2)))
        parents = jnp.broadcast_to(picks[:, None], tokens.shape)
        fields = tokens, parents.clip(0), (parents != NONE) & ~is_known, calibration(claims)
        return pool.with_nodes(self.first_child(number), *fields)

    def _graft(self, number: Array, state: Speculation, pool: Pool, picks: Array, row: Row) -> Pool:
        """Guesses on from the best leaf, so that the next round can read several tokens in a row."""
        assert self._bound_guessers is not None
        leaf, exists = pool.best_leaf()
        ahead = row.append(*pool.path_to(leaf))
        parts = zip(self._bound_guessers.drafters, state.guessing.parts, strict=True)
        # A head needs the target's hidden state, which a guess does not have.
        twigs = [
            part.propose(own, ahead)
            for part, own in parts
            if not isinstance(getattr(part, "drafter", part), HeadDrafter)
        ]
        twig = merge(twigs, TWIG)[0]
        twig = twig._replace(valid=twig.valid & exists & (picks != NONE).any())
        return pool.grafted(self.first_child(number) + self.shape().beam * self.shape().branches, leaf, twig)


def before_the_end(tree: Tree, row: Row) -> Tree:
    """Nothing follows an end token, so it need not be fed."""
    return tree.keeping(~row.is_end(tree.tokens))
