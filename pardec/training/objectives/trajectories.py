"""Jacobi trajectories: collected by decoding, and packed beside the clean text so that one pass trains on both."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pardec.core.row import Row
from pardec.drafting.drafter import Outcome
from pardec.drafting.tree import Tree
from pardec.kernels.operands import Rule
from pardec.strategies.jacobi import Jacobi
from pardec.training.features import Example
from pardec.training.objectives.objective import padded

SHORTEST_LOOP = 10


@dataclasses.dataclass(frozen=True)
class Collecting(Jacobi):
    """Keeps the draft tokens of each pass at its first unsolved position. All else is -1."""

    def init(self, row: Row) -> Any:
        return super().init(row), jnp.full((len(row.tokens), self.window - 1), -1)

    def propose(self, state: Any, row: Row) -> Tree:
        return super().propose(state[0], row)

    def update(self, state: Any, row: Row, outcome: Outcome) -> Any:
        drafted = jnp.where(outcome.tree.valid, outcome.tree.tokens, -1)[1:]
        slot = jnp.where(outcome.tree.valid[0], outcome.positions[0] + 1, len(row.tokens))
        return super().update(state[0], row, outcome), state[1].at[slot].set(drafted, mode="drop")


class State(NamedTuple):
    """One iterate of a block: the text is right before `start`, and goes on with `tokens`, the first of them wrong."""

    start: int
    tokens: Int[np.ndarray, " n"]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def trajectories(example: Example, block: int) -> Iterator[tuple[range, list[State]]]:
    """Yields each block's positions, and its states before the fixed point. The last token is no input, so has none."""
    tokens = example.tokens[:-1]
    first = int(example.is_answer.argmax())
    for begin in range(first, len(tokens), block):
        span = range(begin, min(begin + block, len(tokens)))
        states = []
        for position in span:
            drafted = example.features[position][example.features[position] >= 0][: span.stop - position]
            if len(wrong := np.flatnonzero(drafted != tokens[position : position + len(drafted)])):
                states.append(State(position + wrong[0], drafted[wrong[0] :]))
        yield span, states


def augmented(states: Sequence[State], example: Example, rng: np.random.Generator) -> list[State]:
    """Corrects up to half of the wrong tokens of all but the last state, and never the first of them."""

    def corrected(state: State) -> State:
        right = example.tokens[state.start : state.end]
        wrong = np.flatnonzero(state.tokens != right)
        chosen = rng.choice(wrong[1:], len(wrong) // 2)
        return State(state.start, np.where(np.isin(np.arange(len(right)), chosen), right, state.tokens))

    return [*map(corrected, states[:-1]), *states[-1:]]


def loops(answer: Sequence[int]) -> bool:
    """Says whether some tokens come again at once, over a stretch of at least `SHORTEST_LOOP`."""
    tokens = np.array(answer)
    for period in range(1, len(tokens) // 2 + 1):
        repeats = tokens[period:] == tokens[:-period]
        if bytes([True]) * max(period, SHORTEST_LOOP - period) in repeats.tobytes():
            return True
    return False


class Packed(NamedTuple):
    """The clean text, in which a slot is a position, and after it noisy streams."""

    tokens: Int[Array, "*B L"]
    positions: Int[Array, "*B L"]
    rule: Rule
    sources: Int[Array, "*B A"]  # the slots that have a loss, or teach one that has; -1 for padding
    teachers: Int[Array, "*B A"]  # the place among those whose prediction this one should match, or -1
    labels: Int[Array, "*B A"]  # of the next-token loss, or -1


class Packer:
    """Writes one row of `Packed`."""

    def __init__(self, example: Example, length: int):
        self._length = length
        self._streams = 0
        self._slots = [(token, position, 0, 0, -1) for position, token in enumerate(example.tokens.tolist())]
        self._scored = np.flatnonzero(example.is_answer) - 1

    @property
    def room(self) -> int:
        return self._length - len(self._slots)

    def add_stream(self, start: int, tokens: Any, teachers: Any) -> range:
        """Adds tokens that see the clean text before `start` and each other causally, and returns their slots."""
        self._streams += 1
        first = len(self._slots)
        pairs = enumerate(zip(tokens, teachers, strict=True), start)
        self._slots += [(token, position, self._streams, start, teacher) for position, (token, teacher) in pairs]
        return range(first, len(self._slots))

    def packed(self) -> Packed:
        slots = np.array(self._slots + [(0, 0, -1, 0, -1)] * self.room, np.int32)
        tokens, positions, streams, forks, teachers = slots.T
        sources = np.append(self._scored, np.flatnonzero(streams > 0))
        taught_by = np.where(teachers[sources] < 0, -1, np.searchsorted(sources, teachers[sources]))
        scored: Any = padded([sources, taught_by, tokens[self._scored + 1]], self._length, -1).astype(np.int32)
        return Packed(tokens, positions, Rule(streams.clip(max=0), streams, positions, forks), *scored)
