"""Follows a running batch from the host: streams its text, finds stop strings, and shares out its time."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from pardec.core.recording import Call
from pardec.runtime.results import Generation, Piece
from pardec.runtime.runner import Progress, Run
from pardec.text.batching import Request
from pardec.text.tokenizer import Tokenizer
from pardec.text.transcript import Transcript
from pardec.unmasking.canvas import Canvas


@dataclasses.dataclass(frozen=True)
class Watch:
    """How closely the host looks. A visit costs about as much as a small layer."""

    steps: int = 16  # between visits; enough to hear Ctrl-C
    trace: bool = False  # keep each pass's inputs
    time_drafter: bool = False


QUIET = Watch()
STREAMING = Watch(steps=4)


class RowReader:
    """Gathers one row's result. Passes that ran beyond a stop string are not counted."""

    def __init__(self, request: Request, tokenizer: Tokenizer, end_tokens: Sequence[int]):
        self.request = request
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        continues = not (request.opens_turn or request.fills_prompt)
        self._transcript = Transcript(tokenizer, request.settings.stop, request.tokens if continues else ())
        self._frame = tokenizer.frame() if request.fills_prompt else []
        for token in request.tokens if request.fills_prompt else ():  # the text is the whole prompt, filled in
            self._write(token, is_given=True)
        self.tokens: list[int] = []
        self.calls: list[Call] = []
        self.canvases: list[Canvas] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self.compile_seconds = 0.0
        self.first_token_seconds = 0.0
        self.drafter_seconds = 0.0
        self.batch_passes = 0.0
        self.cached_tokens = 0

    def read(self, progress: Progress, row: int) -> None:
        self.calls += [jax.tree.map(lambda x: x[row], call) for call in progress.calls if call.mask[row].trace()]
        if progress.canvas is not None:
            self.canvases.append(jax.tree.map(lambda field: field[row], progress.canvas))
        for token in progress.tokens[row, len(self.request.tokens) + len(self.tokens) : progress.lengths[row]].tolist():
            self._write(token, is_given=not self.request.is_output(len(self.tokens)))
            self.tokens.append(token)
            if token in self._end_tokens or self._transcript.stopped:
                is_forced = self.request.forces_end and len(self.tokens) == self.request.max_new_tokens
                self.finish_reason = "length" if is_forced else "stop"
                return
        if progress.done[row]:
            self.finish_reason = "stop" if self.request.is_closed else "length"

    def _write(self, token: int, is_given: bool) -> None:
        if token not in (self._frame if is_given else (*self._end_tokens, *self.request.unwritten)):
            self._transcript.add(token)

    def release(self) -> str:
        return self._transcript.release(finished=self.finish_reason is not None)

    def result(self, progress: Progress, row: int, watch: Watch, plan: str | None) -> Generation | None:
        if self.finish_reason is None:
            return None
        places = np.flatnonzero(list(map(self.request.is_output, range(len(self.tokens)))))
        passes, positions, draft_passes, logprobs, unmasked_in = (
            None if field is None else field[row, len(self.request.tokens) + places].tolist()
            for field in progress.counters
        )
        assert passes and positions and draft_passes
        at = self.request.language_at
        return Generation(
            index=self.request.number,
            text=self._transcript.text,
            token_ids=[self.tokens[place] for place in places],
            finish_reason=self.finish_reason,
            prompt_tokens=self.request.prompt_tokens,
            cached_tokens=self.cached_tokens,
            passes=passes[-1],
            draft_passes=draft_passes[-1],
            decode_tokens=sum(map(self.request.is_written, range(len(self.tokens)))),
            positions=positions[-1],
            token_passes=passes,
            unmask_passes=unmasked_in if self.request.template or any(unmasked_in or ()) else None,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            compile_seconds=self.compile_seconds,
            first_token_seconds=self.first_token_seconds,
            logprobs=logprobs if self.request.settings.logprobs else None,
            language=None if at is None else self._tokenizer.decode([int(progress.tokens[row, at])]).strip("<|>"),
            plan=plan,
            drafter_seconds=min(self.drafter_seconds, self.decode_seconds) if watch.time_drafter else None,
            batch_passes=self.batch_passes if watch.time_drafter else None,
            calls=self.calls if watch.trace else None,
            canvases=self.canvases or None,
        )


class Follower:
    """The readers of the rows that run. The time that the consumer of their pieces takes is not counted."""

    def __init__(self, run: Run, watch: Watch):
        self.run = run
        self.readers: dict[int, RowReader] = {}
        self._watch = watch
        self._passes = np.zeros(run.size, int)
        self._visits = 0
        self._drafter_seconds = 0.0
        self._compile_seconds = 0.0  # of the run's, those that have been shared out

    def add(self, readers: Mapping[int, RowReader], prefilled: Run) -> None:
        """Follows rows that were just prefilled, in this run or in one that has joined it."""
        lengths = np.array([reader.request.prompt_tokens for reader in readers.values()])
        uncached = lengths - prefilled.cached_tokens[: len(readers)]
        for place, (row, reader) in enumerate(readers.items()):
            reader.cached_tokens = prefilled.cached_tokens[place]
            reader.prefill_seconds = prefilled.prefill_seconds * float(uncached[place] / uncached.sum())
            reader.compile_seconds = 0 if prefilled is self.run else prefilled.compile_seconds
            self._passes[row] = 0
        self.readers |= readers
        for reader in self.readers.values():
            reader.first_token_seconds += 0 if reader.tokens else prefilled.prefill_seconds

    def advance(self, steps: int) -> list[Piece]:
        """Takes some steps, and returns a piece for each row. Those that have finished leave `readers`."""
        run = self.run
        watch = self._watch
        if watch.time_drafter and self._visits < 3:  # the last of these is in the thick of the text
            self._drafter_seconds = run.time_strategy()
        began = run.clock()
        known = {row: len(reader.tokens) for row, reader in self.readers.items()}
        progress = run.advance(steps if self._visits else 1, self.readers, watch.trace)  # for an early first token
        self._visits += 1
        for row, reader in self.readers.items():
            reader.read(progress, row)
        seconds = run.clock() - began

        taken = np.asarray(progress.counters.passes)[:, -1] - self._passes
        self._passes = self._passes + taken
        compiling = (run.compile_seconds - self._compile_seconds) / len(known)
        self._compile_seconds = run.compile_seconds
        weights = np.maximum(taken[list(known)], 1)
        pieces = []
        for row, share in zip(known, (weights / weights.sum()).tolist(), strict=True):
            reader = self.readers[row]
            reader.decode_seconds += share * seconds
            reader.compile_seconds += compiling
            reader.first_token_seconds += 0 if known[row] else seconds
            reader.batch_passes += share * int(taken.max())
            reader.drafter_seconds = reader.batch_passes * self._drafter_seconds
            if result := reader.result(progress, row, watch, run.plan):
                del self.readers[row]
            gained = len(reader.tokens) - known[row]
            pieces.append(Piece(reader.request.number, reader.release(), gained, result, reader.request.chunk))
        return pieces
