import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from pardec.api import MAX_NODES, Chunk, Drafter, Outcome, Row, Tree, UsageError, argmax, option
from pardec.strategies.ring import Ring

CANDIDATE_ACCEPTANCE = 0.3
WINDOW_SCORE = 0.08  # more than its acceptance rate, so that a merge with room to spare keeps the window going


class LookaheadState(NamedTuple):
    window: Int[Array, "ngram-1 window"]  # the latest Jacobi iterates, oldest first; cell (0, 0) is the root
    pool: Ring  # of n-grams


@dataclasses.dataclass(frozen=True)
class Lookahead(Drafter):
    """Collects n-grams from a Jacobi window and verifies them in the same pass (Fu et al. 2024, arXiv 2402.02057).

    The window keeps the last N - 1 iterates of W positions. Each column and its new prediction is an n-gram for the
    pool, and up to G pooled n-grams that start with the root are verified.

    Example:
        >>> result = model.generate("What is 12 + 7?", pardec.Lookahead(window=4, ngram=3, candidates=4))
    """

    window: int = option(2, "Columns of the window (W).", accelerator=7, low=1)
    ngram: int = option(3, "Length of the n-grams (N).", accelerator=5, low=2)
    candidates: int = option(2, "N-grams verified in a pass at most (G).", accelerator=7, low=1)
    pool: int = option(4096, "N-grams remembered.", low=1, high=1 << 20)
    from_text: bool = option(True, "Also pool the n-grams of prompt and output.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (nodes := (self.window + self.candidates) * (self.ngram - 1)) > MAX_NODES:
            raise UsageError(
                f"lookahead would verify (window + candidates) * (ngram - 1) = {nodes} positions. "
                f"Keep that within {MAX_NODES}."
            )

    def init(self, row: Row) -> LookaheadState:
        cells = jnp.arange((self.ngram - 1) * self.window).reshape(-1, self.window)
        window = row.at((cells - cells.size) % row.length)  # any tokens will do; these end the prompt
        return LookaheadState(window, Ring.empty(self.pool, jnp.zeros(self.ngram, jnp.int32)))

    def observe(self, state: LookaheadState, row: Row, chunk: Chunk) -> LookaheadState:
        return state._replace(pool=self._pool_text(state.pool, row, chunk.positions + 1, chunk.valid))

    def phrases(self, state: LookaheadState, root: Int[Array, ""], count: int) -> Int[Array, "count ngram-1"]:
        """Returns the rest of the newest distinct n-grams that start with `root`, and -1 where there are too few."""
        matching = state.pool.entries[:, 0] == root
        ngrams = []
        for _ in range(count):
            (ngram,), (exists,) = state.pool.best(matching, 1)
            matching &= (state.pool.entries != ngram).any(1)
            ngrams.append(jnp.where(exists > 0, ngram[1:], -1))
        return jnp.stack(ngrams)

    def pooling(
        self, state: LookaheadState, ngrams: Int[Array, "n ngram"], wanted: Bool[Array, " n"]
    ) -> LookaheadState:
        """Returns the state with the wanted n-grams in its pool."""
        return state._replace(pool=state.pool.add(ngrams, wanted))

    def propose(self, state: LookaheadState, row: Row) -> Tree:
        ngrams = self.phrases(state, row.root, self.candidates).ravel()

        # The window's first level is a chain, and each column hangs from it. Each candidate hangs from the root.
        cells = np.arange(state.window.size)
        steps = np.tile(np.arange(self.ngram - 1), self.candidates)
        window_parents = np.where(cells < self.window, np.maximum(cells - 1, 0), cells - self.window)
        candidate_parents = np.where(steps == 0, 0, cells.size + np.arange(steps.size) - 1)
        window_scores = np.full(cells.size, WINDOW_SCORE)
        return Tree(
            tokens=jnp.concatenate([state.window.ravel(), ngrams]),
            parents=jnp.concatenate([window_parents, candidate_parents], dtype=jnp.int32),
            valid=jnp.concatenate([np.ones(cells.size, bool), ngrams >= 0]),
            scores=jnp.concatenate([window_scores, CANDIDATE_ACCEPTANCE ** (steps + 1)], dtype=jnp.float32),
        )

    def update(self, state: LookaheadState, row: Row, outcome: Outcome) -> LookaheadState:
        window = state.window.at[0, 0].set(outcome.tree.tokens[0])
        newest = outcome.own[window.size - self.window : window.size]
        predicted = jnp.where(newest >= 0, jax.vmap(argmax)(outcome.logits[newest]), window[-1])
        levels = jnp.concatenate([window, predicted[None]])
        pool = state.pool.add(levels.T, newest >= 0)
        return LookaheadState(levels[1:], self._pool_text(pool, row, outcome.positions + 1, outcome.accepted))

    def _pool_text(self, pool: Ring, row: Row, ends: Int[Array, " n"], wanted: Bool[Array, " n"]) -> Ring:
        if not self.from_text:
            return pool
        return pool.add(row.at(ends[:, None] + jnp.arange(1 - self.ngram, 1)), wanted & (ends >= self.ngram - 1))
