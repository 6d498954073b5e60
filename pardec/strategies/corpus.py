"""Texts with their positions sorted by what precedes them, so that the longest match is a binary search away."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pardec.api import Loader, UsageError
from pardec.strategies.files import FileResource

CONTEXT = 8  # tokens by which positions are sorted
NEIGHBOURS = 16  # that vote on the next token
BORDER = -2  # between texts; unlike what lies outside a row, so that the two never match


class Corpus(NamedTuple):
    tokens: Int[Array, " n"]
    ends: Int[Array, " m"]  # positions, sorted by their own token, then by the one before, and so on

    @classmethod
    def of(cls, texts: Iterable[Sequence[int]]) -> "Corpus":
        border = np.full(CONTEXT, BORDER, np.int32)
        tokens = np.concatenate([border, *(np.append(np.array(text, np.int32), border[:1]) for text in texts)])
        ends = np.flatnonzero((tokens[:-1] != BORDER) & (tokens[1:] != BORDER)).astype(np.int32)
        order = np.lexsort([tokens[ends - back] for back in reversed(range(CONTEXT))])
        return cls(tokens, ends[order])  # type: ignore[arg-type]

    def continuation(self, context: Int[Array, " CONTEXT"], count: int) -> tuple[Int[Array, " count"], Int[Array, ""]]:
        """Returns what most often follows the longest match of `context` (newest token first), and its length."""
        ends, matched = self._nearest(context)
        following = self.tokens[ends + 1]
        longest = matched == matched.max()
        votes = ((following[:, None] == following) & longest).sum(1) * longest
        return self._after(ends[votes.argmax()], count), matched.max()

    def continuations(self, context: Int[Array, " c"], count: int) -> tuple[Int[Array, "k count"], Int[Array, ""]]:
        """Returns what follows up to 16 of the longest matches, with -1 in place of the others, and their length."""
        ends, matched = self._nearest(jnp.pad(context, (0, CONTEXT), constant_values=-1)[:CONTEXT])
        is_longest = (matched == matched.max()) & (matched > 0)
        return jnp.where(is_longest[:, None], self._after(ends, count), -1), matched.max()

    def _after(self, ends: Array, count: int) -> Array:
        return self.tokens[jnp.minimum(ends[..., None] + 1 + jnp.arange(count), len(self.tokens) - 1)]

    def _nearest(self, context: Int[Array, " CONTEXT"]) -> tuple[Int[Array, " k"], Int[Array, " k"]]:
        """Returns the places that sort next to the context, and how many of its tokens match there."""

        def before(end: Array) -> Array:
            return self.tokens[end[..., None] - jnp.arange(CONTEXT)]

        def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = (low + high) // 2
            found = before(self.ends[middle])
            is_below = (found < context)[(found != context).argmax()] & (low < high)
            return jnp.where(is_below, middle + 1, low), jnp.where(is_below, high, middle)

        size = len(self.ends)
        place = jax.lax.fori_loop(0, size.bit_length(), halve, (jnp.int32(0), jnp.int32(size)))[0]
        first = (place - NEIGHBOURS // 2).clip(0, max(size - NEIGHBOURS, 0))
        ends = self.ends[first + jnp.arange(min(NEIGHBOURS, size))]
        return ends, (before(ends) == context).cumprod(1).sum(1)


@dataclasses.dataclass(frozen=True)
class CorpusFile(FileResource):
    """The texts of a file in any form that `--prompts` reads, indexed for retrieval.

    Its value has `tokens`, with a negative one between texts, and `continuations(context, count)`. That returns the
    `count` tokens after up to 16 of the longest matches of a context, newest token first, and those matches' length.

    Attributes:
        path: The file. One that has changed is read again.

    Example:
        >>> corpus = row.resources[pardec.CorpusFile("answers.jsonl")]
        >>> branches, matched = corpus.continuations(row.recent(8), 4)
    """

    description = "corpus"

    def load(self, loader: Loader) -> Corpus:
        corpus = Corpus.of(loader.texts(self.path))
        if not len(corpus.ends):
            raise UsageError(f"The corpus {self.path} has no text of two tokens or more. Name another file.")
        return corpus
