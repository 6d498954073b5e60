"""The host's side of the loop: drives one batch, and times it."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from pardec.core import joining, loop
from pardec.core.contracts import StrategyError, raise_for
from pardec.core.lasting import lasting_values
from pardec.core.model import Model
from pardec.core.recording import Call, Replayer
from pardec.core.strategy import State, Strategy
from pardec.drafting.step import DraftAndVerify, Drafting
from pardec.errors import plain_out_of_memory
from pardec.kernels.mesh import to_host
from pardec.models.cache import chunk_width
from pardec.runtime.prefixes import Prefix, PrefixStore, in_chunks
from pardec.runtime.programs import Engine, Legacies
from pardec.unmasking.canvas import Canvas
from pardec.unmasking.predictions import MAX_PASSES_PER_TOKEN

RESTORED_AT_ONCE = 32  # tokens; many known openings are as short as a system prompt
MAX_IDLE_STEPS = 1024  # without a token, after which a strategy counts as stuck


class Progress(NamedTuple):
    """A batch as the host sees it after some steps."""

    tokens: Int[np.ndarray, "B S"]
    lengths: Int[np.ndarray, " B"]
    done: Bool[np.ndarray, " B"]
    counters: loop.Counters
    calls: list[Call]  # if traced
    canvas: Canvas | None = None  # if traced, and the strategy has one


class Run:
    """One batch under way. Creating it prefills the prompts, but for the openings that are `known`.

    With `legacies`, its rows inherit the `Lasting` parts of their state from there, and can bequeath them.
    """

    @plain_out_of_memory()
    def __init__(
        self,
        engine: Engine,
        strategy: Strategy,
        batch: loop.Batch,
        known: Sequence[Prefix | None] = (),
        is_planned: bool = False,
        legacies: Legacies | None = None,
    ):
        strategy.check_model(engine.masking)
        began = time.perf_counter()
        self._engine = engine
        self.strategy = strategy if is_planned else strategy.planned(engine.machine(engine, *batch.tokens.shape))
        engine.weights_for(self.strategy)  # so that making a quantized copy counts as compiling
        engine.spare.clear()
        self.plan = self.strategy.describe_plan()
        self.programs: dict[Hashable, Any] = {}
        self.compile_seconds = time.perf_counter() - began
        self.size = len(batch.lengths)
        self._idle_steps = 0
        self._lengths = np.array(batch.lengths)

        began = self.clock()
        self._loop = self._call(loop.start, batch, vocab_size=engine.vocab_size, masking=engine.masking)
        self._legacies = {} if legacies is None else legacies
        if self.strategy in self._legacies:
            self._loop = self._call(joining.inherit, self._loop, self._legacies[self.strategy], donate=True)
        known = [] if self.strategy.reads_prompt() else known
        known = [*known, *[None] * (self.size - len(known))]
        self.cached_tokens = [len(prefix.tokens) if prefix else 0 for prefix in known]
        width = chunk_width(self.size)
        for chunk in in_chunks(known, min(width, RESTORED_AT_ONCE)):
            self._loop = self._call(joining.restore, self._loop, *chunk, donate=True)
        uncached = int((self._lengths - self.cached_tokens).max()) - 1 if self.strategy.prefills(engine.masking) else 0
        for _ in range(math.ceil(uncached / width)):
            self._loop = self._call(loop.prefill, self._loop, donate=True, width=width)
        self.prefill_seconds = self.clock() - began

    def join(self, newcomer: "Run", row: int) -> bool:
        """Puts a run of one in place of a finished row, and returns whether the strategy's state allows that."""
        if not joining.can_join(self._loop, newcomer._loop):
            return False
        began = self.clock()
        spent = self.compile_seconds
        self._loop = self._call(joining.join, self._loop, newcomer._loop, np.int32(row), donate=True)
        self._lengths[row] = newcomer._lengths[0]
        newcomer.prefill_seconds += self.clock() - began
        newcomer.compile_seconds += self.compile_seconds - spent
        self.compile_seconds = spent
        return True

    def fork(self, prefilled: "Run", seed: int, indices: Sequence[int], shares: bool) -> bool:
        """Fills this empty batch with samples of a run of one, and returns whether the strategy's state allows that."""
        if not joining.can_join(self._loop, prefilled._loop):
            return False
        began = self.clock()
        noise = np.uint32(seed), np.resize(np.array(indices, np.uint32), self.size)
        self._loop = self._call(joining.fork, self._loop, prefilled._loop, *noise, donate=True, shares=shares)
        self._lengths[:] = prefilled._lengths[0]
        self.prefill_seconds += prefilled.prefill_seconds + self.clock() - began
        self.compile_seconds += prefilled.compile_seconds
        self.cached_tokens = [prefilled.cached_tokens[0], *[int(self._lengths[0]) - 1] * (self.size - 1)]
        return True

    def keep_prefix(self, row: int, store: PrefixStore, bound: int) -> None:
        """Adds a row's text to the store, unless a step of the user's own may have cached something else."""
        cache = self._loop.cache
        length = int(np.array(cache.length)[row])
        if type(self.strategy).step not in (Drafting.step, DraftAndVerify.step) or self.strategy.reads_prompt():
            return
        if row and getattr(cache, "shared", None) is not None:
            return
        store.add(np.array(self._loop.rows.tokens)[row, : min(length, self._lengths[row] - 1)], cache, row, bound)

    def bequeath(self, row: int) -> None:
        """Leaves a finished row's `Lasting` values to the rows that start later."""
        if values := lasting_values(self._loop.state):
            self._legacies[self.strategy] = jax.tree.map(lambda rows: np.array(rows[row]), to_host(values))

    @property
    def state(self) -> State:
        """The strategy's state, on the host."""
        return to_host(self._loop.state)

    def clock(self) -> float:
        """Returns the seconds on a clock that stands still while this run compiles."""
        return time.perf_counter() - self.compile_seconds

    def advance(self, steps: int, active: Iterable[int] | None = None, traced: bool = False) -> Progress:
        """Rows that are not `active` end. A traced run takes one step at a time, and reports its model calls."""
        halted = np.zeros(self.size, bool) if active is None else ~np.isin(range(self.size), list(active))
        if traced:
            self._loop, calls = self._call(_traced_step, self._loop, halted, donate=True)
            return self._progress(1, calls)
        self._loop = self._call(loop.decode, self._loop, np.int32(steps), halted, donate=True)
        return self._progress(steps)

    def observe(self, step: Callable[[Model, Strategy, loop.Loop], tuple[loop.Loop, Any]]) -> tuple[Progress, Any]:
        """Takes one step through a function that also returns what it saw there."""
        self._loop, seen = self._call(step, self._loop, donate=True)
        return self._progress(1), to_host(seen)

    def _progress(self, steps: int, calls: list[Call] | None = None) -> Progress:
        rows = self._loop.rows
        has_canvas = isinstance(self._loop.state, Canvas)
        canvas = self._loop.state._replace(extra=()) if calls is not None and has_canvas else None
        progress = to_host(Progress(rows.tokens, rows.length, rows.done, self._loop.counters, calls or [], canvas))

        raise_for(np.array(self._loop.faults), self.strategy.explain_fault)
        text = progress.tokens[np.arange(progress.tokens.shape[1]) < progress.lengths[:, None]]
        if len(invalid := text[(text < 0) | (text >= rows.vocab_size)]):
            raise StrategyError(
                f"{self.strategy.name} gave the token {invalid[0]}. Ids run from 0 to {rows.vocab_size - 1}."
            )
        self._idle_steps = self._idle_steps + steps if (progress.lengths == self._lengths).all() else 0
        self._lengths = progress.lengths.copy()
        # A whole canvas may be unmasked, and revised, behind its first mask. Superposed drafts come at the end too.
        is_causal = rows.masking.is_causal and self.strategy.has_causal_logits
        steps_per_position = MAX_PASSES_PER_TOKEN if has_canvas else int(not is_causal)
        if self._idle_steps > (patience := MAX_IDLE_STEPS + steps_per_position * progress.tokens.shape[1]):
            raise StrategyError(f"{self.strategy.name} gave no token in {patience} steps. Check its counts.")
        return progress

    def finish(self) -> Progress:
        while not (progress := self.advance(16)).done.all():
            pass
        return progress

    def time_strategy(self) -> float:
        """Returns the seconds per pass that the next step would spend outside the model. The run does not move on."""
        spent = self.compile_seconds
        answers, calls = self._call(_recorded_step, self._loop)

        def seconds(function: Callable[..., Any]) -> float:
            began = self.clock()
            self._call(function, self._loop, answers)
            return self.clock() - began

        own = statistics.median(seconds(_replayed_step) - seconds(_no_step) for _ in range(7))
        self.compile_seconds = spent  # a user's run would not compile these
        return max(own, 0) / max(len(calls), 1)

    @plain_out_of_memory()
    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Waits for the result, which keeps the times apart and lets Ctrl-C be heard."""
        if (key := (function, self.strategy)) not in self.programs:
            began = time.perf_counter()
            self.programs[key] = self._engine.program(function, self.strategy, *arguments, **options)
            self.compile_seconds += time.perf_counter() - began
        result = self.programs[key](self._engine.weights_for(self.strategy), *arguments)
        jax.tree.leaves(result)[0].block_until_ready()
        return result


def _traced_step(model: Model, strategy: Strategy, now: loop.Loop, halted: Array) -> tuple[loop.Loop, list[Call]]:
    now, recorder = loop.take_step(model, strategy, loop.halt(now, halted))
    return now, [*recorder.calls[:-1], *(call._replace(scores=recorder.node_scores) for call in recorder.calls[-1:])]


def _recorded_step(model: Model, strategy: Strategy, now: loop.Loop) -> tuple[list[Any], list[Call]]:
    recorder = loop.take_step(model, strategy, now)[1]
    return recorder.answers, recorder.calls


def _replayed_step(model: Model, strategy: Strategy, now: loop.Loop, answers: list[Any]) -> Any:
    now, recorder = loop.take_step(Replayer(model, answers), strategy, now)
    return now.rows.tokens, now.state, recorder.calls


def _no_step(model: Model, strategy: Strategy, now: loop.Loop, answers: list[Any]) -> Any:
    """Shows what a call from the host costs by itself, which the loop does not pay per step."""
    return now.rows.tokens, now.state
