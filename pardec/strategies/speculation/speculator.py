"""The loop that all drafting with a model shares.

Cheap drafters seed a pool of candidates. In each round, the draft model reads the likeliest nodes that it has not
seen, judges their children and adds its own (OPT-Tree, DySpec, Ouroboros). The best of the pool are verified.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.engine.drafting import Outcome, each_row, judge, next_state
from pardec.engine.ranking import top_k
from pardec.engine.row import Row
from pardec.engine.strategy import Chunk, Model, State, Step, Strategy
from pardec.engine.tree import Tree, merge
from pardec.engine.verification import Verdict, match_samples
from pardec.models.cache import Cache, Pending
from pardec.models.draft import TARGET, DraftModel
from pardec.strategies.heads import HeadDrafter
from pardec.strategies.merged import Merged
from pardec.strategies.speculation.calibration import Calibration, hindsight
from pardec.strategies.speculation.pool import UNEXPANDED, Pool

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
    calibration: Calibration
    notes: State = ()  # a subclass's


class Growth(NamedTuple):
    pool: Pool
    picks: Int[Array, "B beam"]  # for the next round, parents first
    memory: Pending  # slot 0 is for the token before the root, which a second model may lack
    laws: Float[Array, "B M V"] | None  # by slot, if children are drawn


@dataclasses.dataclass(frozen=True)
class Speculator(Strategy):
    """Subclasses name the draft and the sizes, and say what is worth drafting and verifying."""

    guarantee = "exact"

    @abc.abstractmethod
    def draft_name(self) -> str | None: ...

    @abc.abstractmethod
    def shape(self) -> Shape: ...

    @abc.abstractmethod
    def guessers(self) -> Merged | None: ...

    @abc.abstractmethod
    def worth_reading(self, state: Speculation, pool: Pool, picks: Int[Array, " beam"]) -> Bool[Array, " beam"]:
        """Of the likeliest unread nodes, best first. What is false for a node must be so for all after it."""

    @abc.abstractmethod
    def worth_verifying(self, state: Speculation, tree: Tree) -> Bool[Array, " N"]: ...

    def first_notes(self, row: Row) -> State:
        return ()

    def learn(self, state: Speculation, rows: Row, outcome: Outcome, growth: Growth, cache: Cache) -> State:
        """The notes after a pass."""
        return state.notes

    def skipped(self, state: Speculation) -> Bool[Array, "B layers 2"] | None:
        return None

    def narrow_widths(self) -> tuple[int, ...]:
        """See `narrowest_pass`."""
        return ()

    def blur(self) -> float:
        return BLUR.get(str(self.draft_name()), USUAL_BLUR)

    def draft_vocabulary(self) -> int | None:
        return None

    @property
    def draws_children(self) -> bool:
        return False

    def verify(self, tree: Tree, logits: Float[Array, "N V"], laws: Float[Array, "N V"] | None, row: Row) -> Verdict:
        return match_samples(tree, logits, row)

    @property
    def draft(self) -> DraftModel:
        return self.given(str(self.draft_name()))

    def head_names(self) -> tuple[str, ...]:
        guessers = self.guessers()
        return (*filter(None, [self.draft_name()]), *(guessers.head_names() if guessers else ()))

    def with_heads(self, heads: Mapping[str, Any]) -> Self:
        bound, guessers = super().with_heads(heads), self.guessers()
        vars(bound)["_guessers"] = guessers and guessers.with_heads(heads)
        return bound

    @property
    def _bound_guessers(self) -> Merged | None:
        return vars(self)["_guessers"]

    def start(self, rows: Row) -> Speculation:
        has_cache = not (self.draft_name() or TARGET).startswith(TARGET)
        cache = self.draft.read_prompts(rows.tokens, rows.length - 1) if has_cache else None
        guessing = self._bound_guessers.start(rows) if self._bound_guessers else ()
        return Speculation(
            guessing, cache, *each_row(lambda row: (Calibration.trusting(), self.first_notes(row)), rows)
        )

    def read(self, state: Speculation, rows: Row, chunk: Chunk) -> Speculation:
        guessers = self._bound_guessers
        return state._replace(guessing=guessers.read(state.guessing, rows, chunk)) if guessers else state

    def step(self, state: Speculation, rows: Row, model: Model, cache: Cache) -> Step:
        pool, guessing, faults = each_row(self._seed, state.guessing, rows)
        own, state = state.cache, state._replace(guessing=guessing, cache=None)
        growth, own = self._grow(state, pool, rows, cache, own)
        trees, places = jax.vmap(self._select)(state, growth.pool)
        slots = jnp.take_along_axis(growth.pool.slots, places, 1)
        laws = None if growth.laws is None else jnp.take_along_axis(growth.laws, slots[..., None].clip(0), 1)

        def verify(trees: Tree, logits: Array, rows: Row) -> Verdict:
            return each_row(self.verify, trees, logits, laws, rows)

        step, outcome, grown = judge(trees, rows, model, cache, verify, faults, self.narrow_widths())
        state, kept = each_row(self._update, state, grown, outcome, growth.pool, places)
        if own is not None:  # it keeps what it has read of the new text
            kept = kept.at[:, 0].set((own.length == rows.length - 2) & (growth.pool.slots[:, 0] != UNEXPANDED))
            own = own.with_pending(growth.memory).commit(kept)
        notes = self.learn(state, grown, outcome, growth, step.cache)
        return step._replace(state=state._replace(cache=own, notes=notes))

    def explain_fault(self, *numbers: int) -> str:
        guessers = self.guessers()
        return guessers.explain_fault(*numbers) if guessers else super().explain_fault(*numbers)

    @property
    def _added(self) -> int:
        """Nodes in a round: the draft's children, and the cheap drafters' guesses after the best of them."""
        shape = self.shape()
        return shape.beam * shape.branches + (TWIG - 1) * (self._bound_guessers is not None)

    @property
    def _seeds(self) -> int:
        return self._bound_guessers.nodes if self._bound_guessers else 1

    def _seed(self, guessing: State, row: Row) -> tuple[Pool, State, Int[Array, " 3"]]:
        seeds, fault = Tree.chain(jnp.zeros(0, jnp.int32)), jnp.zeros(3, jnp.int32)
        if self._bound_guessers:
            seeds, guessing, fault = self._bound_guessers._draft(guessing, row)
        seeds = seeds._replace(tokens=seeds.tokens.at[0].set(row.root))
        return Pool.of(seeds, self._seeds + self.shape().rounds * self._added), guessing, fault

    def _grow(
        self, state: Speculation, pool: Pool, rows: Row, cache: Cache, own: Cache | None
    ) -> tuple[Growth, Cache | None]:
        if not self.draft_name():
            return Growth(pool, None, None, None), own  # type: ignore[arg-type]
        shape, picks = self.shape(), jax.vmap(self._pick)(state, pool, rows)
        if own is not None:
            cache = own = self.draft.read(
                own, rows.tokens, jnp.where(picks[:, 0] == NONE, 0, rows.length - 2), CATCH_UP
            )

        def one_round(carry: tuple[Array, Growth]) -> tuple[Array, Growth]:
            number, (pool, picks, memory, laws) = carry
            pool, tokens, positions, slots, sees = jax.vmap(self._feed, (0, 0, 0, 0, None))(
                pool, picks, rows, cache.length, number
            )
            hidden, memory = self.draft.extend(tokens, positions, slots, sees, cache, memory, self.skipped(state))
            logits = self.draft.logits(hidden[:, 1:], picks != NONE, self.draft_vocabulary())
            if self.draft.exact_head is not None:
                logits = self.draft.corrected(logits, hidden[:, 1:], top_k(logits, min(FAVOURITES, rows.vocab_size))[1])
            pool, drawn_from = jax.vmap(self.expand, (0, 0, 0, 0, 0, None))(state, pool, picks, logits, rows, number)
            if laws is not None and drawn_from is not None:
                laws = jax.lax.dynamic_update_slice_in_dim(laws, drawn_from, 1 + number * shape.beam, 1)
            if self._added > shape.beam * shape.branches:
                pool = jax.vmap(self._graft, (0, 0, 0, 0, None))(state, pool, picks, rows, number)
            return number + 1, Growth(pool, jax.vmap(self._pick)(state, pool, rows), memory, laws)

        def goes_on(carry: tuple[Array, Growth]) -> Array:
            return (carry[0] < shape.rounds) & (carry[1].picks != NONE).any()

        size = (len(picks), 1 + shape.rounds * shape.beam)
        laws = jnp.zeros((*size, rows.vocab_size)) if self.draws_children else None
        start = Growth(pool, picks, self.draft.empty_memory(*size), laws)
        return jax.lax.while_loop(goes_on, one_round, (jnp.int32(0), start))[1], own

    def _pick(self, state: Speculation, pool: Pool, row: Row) -> Int[Array, " beam"]:
        positions = row.length - 1 + pool.tree.depths()
        is_open = pool.tree.valid & (pool.slots == UNEXPANDED) & ~row.done
        is_open &= (positions + 2 < row.limit) & (positions < self.draft.context)
        # No child outranks its parent, and a tie goes to the parent, so a node is never read before its ancestors.
        scores, picks = jax.lax.top_k(jnp.where(is_open, pool.tree.scores, 0), self.shape().beam)
        picks = jnp.where(scores > 0, picks, NONE)
        return jnp.where(self.worth_reading(state, pool, picks), picks, NONE)

    def _feed(self, pool: Pool, picks: Array, row: Row, cached: Array, number: Array) -> tuple[Any, ...]:
        """Tokens, positions, slots and what each sees, after the token before the root."""
        shape, nodes = self.shape(), jnp.arange(len(pool.slots))
        slots = jnp.where(picks == NONE, NONE, 1 + number * shape.beam + jnp.arange(shape.beam))
        pool = pool._replace(slots=jnp.maximum(pool.slots, jnp.where(nodes[:, None] == picks, slots, NONE).max(1)))
        lags, memory = cached == row.length - 2, jnp.arange(1 + shape.rounds * shape.beam)
        sees = (pool.tree.ancestors()[picks, :, None] & (pool.slots[:, None] == memory)).any(1).at[:, 0].set(lags)
        return (
            pool,
            jnp.append(row.at(row.length - 2), pool.tree.tokens[picks]),
            row.length - 1 + jnp.append(-1, pool.tree.depths()[picks]),
            jnp.append(jnp.where(lags & (picks[0] == 0), 0, NONE), slots),
            jnp.vstack([memory == 0, sees]),
        )

    def first_child(self, number: Int[Array, ""]) -> Int[Array, ""]:
        return self._seeds + number * self._added

    def expand(
        self, state: Speculation, pool: Pool, picks: Array, logits: Float[Array, "beam V"], row: Row, number: Array
    ) -> tuple[Pool, Float[Array, "beam V"] | None]:
        """Gives the nodes that were read their children, and those that they had the draft's chances."""
        branches, count = self.shape().branches, min(max(FAVOURITES, self.shape().branches), row.vocab_size)
        positions = row.length + pool.tree.depths()[picks]
        nearness, tokens = jax.vmap(lambda own, position: row.favourites(own, position, count))(logits, positions)
        children = pool.children_of(picks)
        known = children[:, None] & (tokens[..., None] == pool.tree.tokens)
        guessed = (known * pool.chances).sum(2).clip(max=0.9)
        support = nearness.clip(-1e9) / self.blur()
        claims = jax.nn.softmax(support + jnp.log1p(AGREEMENT * guessed / (1 - guessed)))

        judged, again = children.any(0), (known * claims[..., None]).sum((0, 1))
        chances = jnp.where(judged, state.calibration(again), pool.chances)
        pool = pool._replace(chances=chances, claims=jnp.where(judged, again, pool.claims))
        claims, best = jax.lax.top_k(claims, min(branches, count))
        tokens, is_known = (jnp.take_along_axis(each, best, 1) for each in (tokens, known.any(2)))
        parents = jnp.broadcast_to(picks[:, None], tokens.shape)
        fields = tokens, parents.clip(0), (parents != NONE) & ~is_known, state.calibration(claims), claims
        return pool.with_nodes(self.first_child(number), *fields).rescored(), None

    def _graft(self, state: Speculation, pool: Pool, picks: Array, row: Row, number: Array) -> Pool:
        """Guesses on from the best leaf, so that the next round can read several tokens in a row."""
        assert self._bound_guessers is not None
        is_leaf = (pool.slots == UNEXPANDED) & ~pool.children_of(jnp.arange(len(pool.slots))).any(1)
        leaf, beam = (pool.tree.scores * is_leaf).argmax(), self.shape().beam
        ahead, parts = (
            row.append(*pool.path_to(leaf)),
            zip(self._bound_guessers.drafters, state.guessing.parts, strict=True),
        )
        # A head needs the target's hidden state, which a guess does not have.
        twigs = [
            part.propose(own, ahead)
            for part, own in parts
            if not isinstance(getattr(part, "drafter", part), HeadDrafter)
        ]
        twig = merge(twigs, TWIG)[0]
        twig = twig._replace(valid=twig.valid & is_leaf[leaf] & pool.tree.valid[leaf] & (picks[0] != NONE))
        return pool.grafted(self.first_child(number) + beam * self.shape().branches, leaf, twig)

    def _select(self, state: Speculation, pool: Pool) -> tuple[Tree, Int[Array, " N"]]:
        if self.draws_children:  # to drop a draw for what it is would bias the others
            return pool.tree, jnp.arange(len(pool.slots))
        tree, places = pool.tree.best(self.shape().nodes)
        return tree.keeping(self.worth_verifying(state, tree)), places

    def _update(
        self, state: Speculation, row: Row, outcome: Outcome, pool: Pool, places: Int[Array, " N"]
    ) -> tuple[Speculation, Bool[Array, " M"]]:
        """And the slots of the draft's memory that hold the new text, but for its last token."""
        if self._bound_guessers:
            is_seed = (places == jnp.arange(self._seeds)[:, None]) & outcome.tree.valid
            outcome = outcome._replace(own=jnp.where(is_seed.any(1), is_seed.argmax(1), -1))
            state = state._replace(guessing=next_state(self._bound_guessers, "update", state.guessing, row, outcome))
        right, judged = hindsight(pool.tree, outcome.positions[0], row)
        state = state._replace(calibration=state.calibration.learn(pool.claims, right, judged & (pool.claims > 0)))
        is_text = right & (pool.tree.depths() < outcome.accepted.sum())
        memory = jnp.arange(1 + self.shape().rounds * self.shape().beam)
        return state, (is_text[:, None] & (pool.slots[:, None] == memory)).any(0)
