"""Follows a running batch from the host: streams its text, finds stop strings, and shares out its time."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

import jax
import numpy as np

from pardec.core.recording import Call
from pardec.runtime.results import Generation, Piece
from pardec.runtime.runner import Progress, Run
from pardec.runtime.settings import Settings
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

    def __init__(self, request: Request, tokenizer: Tokenizer, settings: Settings, end_tokens: Sequence[int]):
        self.request = request
        self._end_tokens = end_tokens
        continues = not (request.opens_turn or request.fills_prompt)
        self._transcript = Transcript(tokenizer, settings.stop, request.tokens if continues else ())
        self._frame = tokenizer.frame() if request.fills_prompt else []
        for token in request.tokens if request.fills_prompt else ():  # the text is the whole prompt, filled in
            self._write(token, is_given=True)
        self.tokens: list[int] = []
        self.calls: list[Call] = []
        self.canvases: list[Canvas] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.decode_seconds = self.first_token_seconds = self.drafter_seconds = self.batch_passes = 0.0

    def read(self, progress: Progress, row: int) -> None:
        self.calls += [Call(*(field[row] for field in call)) for call in progress.calls if call.mask[row].trace()]
        if progress.canvas is not None:
            self.canvases.append(jax.tree.map(lambda field: field[row], progress.canvas))
        for token in progress.tokens[row, len(self.request.tokens) + len(self.tokens) : progress.lengths[row]].tolist():
            self._write(token, is_given=not self.request.is_output(len(self.tokens)))
            self.tokens.append(token)
            if token in self._end_tokens or self._transcript.stopped:
                self.finish_reason = "stop"
                return
        if progress.done[row]:
            self.finish_reason = "stop" if self.request.is_closed else "length"

    def _write(self, token: int, is_given: bool) -> None:
        if token not in (self._frame if is_given else self._end_tokens):
            self._transcript.add(token)

    def release(self) -> str:
        return self._transcript.release(finished=self.finish_reason is not None)

    def result(
        self, progress: Progress, row: int, watch: Watch, prefill: float, compiling: float, plan: str | None
    ) -> Generation | None:
        if self.finish_reason is None:
            return None
        places = np.flatnonzero(list(map(self.request.is_output, range(len(self.tokens)))))
        passes, positions, draft_passes, logprobs, unmasked_in = (
            None if field is None else field[row, len(self.request.tokens) + places].tolist()
            for field in progress.counters
        )
        assert passes and positions and draft_passes
        return Generation(
            index=self.request.number,
            text=self._transcript.text,
            token_ids=[self.tokens[place] for place in places],
            finish_reason=self.finish_reason,
            prompt_tokens=self.request.prompt_tokens,
            passes=passes[-1],
            draft_passes=draft_passes[-1],
            decode_tokens=sum(map(self.request.is_written, range(len(self.tokens)))),
            positions=positions[-1],
            token_passes=passes,
            unmask_passes=unmasked_in if self.request.template or any(unmasked_in or ()) else None,
            prefill_seconds=prefill,
            decode_seconds=self.decode_seconds,
            compile_seconds=compiling,
            first_token_seconds=self.first_token_seconds,
            logprobs=logprobs,
            plan=plan,
            drafter_seconds=min(self.drafter_seconds, self.decode_seconds) if watch.time_drafter else None,
            batch_passes=self.batch_passes if watch.time_drafter else None,
            calls=self.calls if watch.trace else None,
            canvases=self.canvases or None,
        )


def follow(run: Run, readers: Sequence[RowReader], watch: Watch) -> Iterator[Piece]:
    """Drives a batch to its end. The time that the consumer takes is not counted."""
    active = dict(enumerate(readers))
    prompt_tokens = sum(reader.request.prompt_tokens for reader in readers)
    passes = np.zeros(run.size, int)
    elapsed = run.prefill_seconds
    drafter_seconds = 0.0
    steps = 1  # at first, for an early first token
    while active:
        if watch.time_drafter and passes.max() <= 1 + watch.steps:  # the last of these is in the thick of the text
            drafter_seconds = run.time_strategy()
        began = run.clock()
        known = [len(reader.tokens) for reader in readers]
        progress = run.advance(steps, active, watch.trace)
        for row, reader in active.items():
            reader.read(progress, row)
        seconds = run.clock() - began
        elapsed += seconds

        taken = np.asarray(progress.counters.passes)[:, -1] - passes
        passes = passes + taken
        steps = watch.steps
        weights = np.maximum(taken[list(active)], 1)
        for (row, reader), share in zip(list(active.items()), (weights / weights.sum()).tolist(), strict=True):
            reader.decode_seconds += share * seconds
            reader.batch_passes += share * int(taken.max())
            reader.drafter_seconds = reader.batch_passes * drafter_seconds
            reader.first_token_seconds = reader.first_token_seconds if known[row] else elapsed
            prefill = run.prefill_seconds * reader.request.prompt_tokens / prompt_tokens
            if result := reader.result(progress, row, watch, prefill, run.compile_seconds / len(readers), run.plan):
                del active[row]
            yield Piece(reader.request.number, reader.release(), len(reader.tokens) - known[row], result)
