"""What decoding returns, and how a row's result is gathered while its batch runs."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pardec.engine.runner import Progress
from pardec.text.batching import Request
from pardec.text.transcript import Transcript


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """One prompt's output. The three times are disjoint, and a batch's are divided among its rows."""

    index: int  # the prompt's place in the input
    text: str  # without the end token or stop string
    token_ids: list[int]  # with it
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    passes: int  # of the model, after prefill
    decode_tokens: int
    token_passes: list[int]  # the pass, from 1, that gave each token
    prefill_seconds: float
    decode_seconds: float
    compile_seconds: float

    @property
    def tokens_per_pass(self) -> float:
        return self.decode_tokens / self.passes

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens / self.decode_seconds


class Piece(NamedTuple):
    """New text of one prompt. Its last piece carries the result."""

    number: int
    text: str
    result: Generation | None


@dataclasses.dataclass
class RowReader:
    """Follows one row of a batch on the host. Passes that ran beyond a stop string are not counted."""

    request: Request
    transcript: Transcript
    end_tokens: Sequence[int]
    prefill_seconds: float
    compile_seconds: float
    decode_seconds: float = 0.0
    tokens: list[int] = dataclasses.field(default_factory=list)
    token_passes: list[int] = dataclasses.field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    def read(self, progress: Progress, row: int) -> None:
        for position in range(len(self.request.tokens) + len(self.tokens), progress.lengths[row]):
            self.tokens.append(token := int(progress.tokens[row, position]))
            self.token_passes.append(int(progress.token_passes[row, position]))
            if token not in self.end_tokens:
                self.transcript.add(token)
            if token in self.end_tokens or self.transcript.stopped:
                self.finish_reason = "stop"
                return
        if progress.done[row]:
            self.finish_reason = "length"

    def piece(self) -> Piece:
        text = self.transcript.release(finished=self.finish_reason is not None)
        if self.finish_reason is None:
            return Piece(self.request.number, text, None)
        result = Generation(
            index=self.request.number,
            text=self.transcript.text,
            token_ids=self.tokens,
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.request.tokens),
            passes=self.token_passes[-1],
            decode_tokens=len(self.tokens),
            token_passes=self.token_passes,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            compile_seconds=self.compile_seconds,
        )
        return Piece(self.request.number, text, result)
