"""What decoding returns."""

import dataclasses
from typing import Any, Literal, NamedTuple

from pardec.core.recording import Call
from pardec.unmasking.canvas import Canvas


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """One prompt's output, with the statistics of its decoding.

    Prefill, decode and compile times are disjoint, and a batch's are divided among its rows.

    Attributes:
        index: The prompt's place in the input. With `num_samples`, it counts the outputs.
        text: The output, without the end token or stop string. From an encoder, it is the filled-in prompt.
        token_ids: The output's tokens, with the end token or the token that completed a stop string.
        finish_reason: `"length"` if the limit cut the output off, and otherwise `"stop"`.
        prompt_tokens: The length of the prompt after the chat template, or of an encoder-decoder's source text.
        cached_tokens: How many of the prompt's tokens came from the KV cache of another text, without prefill.
        passes: The target's passes after prefill.
        draft_passes: The passes of draft models and heads after prefill.
        decode_tokens: The number of tokens that the passes gave, which leaves out a template's known tokens.
        positions: The number of positions that the target was run on, summed over its passes.
        token_passes: For each token, the pass that gave it, from 1. A token is given once no mask stands to its left.
        unmask_passes: Where a strategy unmasks, the pass that decided each token, which may be an earlier one.
        prefill_seconds: The time of prefill, with that of any encoder.
        decode_seconds: The time of decoding.
        compile_seconds: The time of compiling programs or reading them from disk, and of `auto`'s planning.
        first_token_seconds: The time from the start of prefill to the first token, without compiling.
        logprobs: With the setting `logprobs`, each token's log-probability before processors, temperature and filters.
        language: A sound's language, as given or as the model detected it.
        plan: What `auto` chose.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int = 0
    passes: int
    draft_passes: int = 0
    decode_tokens: int
    positions: int
    token_passes: list[int]
    unmask_passes: list[int] | None = None
    prefill_seconds: float
    decode_seconds: float
    compile_seconds: float
    first_token_seconds: float
    logprobs: list[float] | None = None
    language: str | None = None
    plan: str | None = None
    # These are for the benchmark and the trace.
    drafter_seconds: float | None = None  # the part of decode_seconds outside the model, if it was measured
    batch_passes: float | None = None  # its share of its batch's passes, measured along with that
    calls: list[Call] | None = dataclasses.field(default=None, repr=False, compare=False)  # each pass, if traced
    canvases: list[Canvas] | None = dataclasses.field(default=None, repr=False, compare=False)  # and what it left

    @property
    def tokens_per_pass(self) -> float:
        """The mean number of tokens from one pass of the target. With a drafter, it is the acceptance length."""
        return self.decode_tokens / max(self.passes, 1)

    @property
    def tokens_per_second(self) -> float:
        """The decode speed, which leaves out prefill and compiling."""
        return self.decode_tokens / self.decode_seconds

    def record(self) -> dict[str, Any]:
        """Returns the fields as they are stored in JSON."""
        traced = ("calls", "canvases")
        return {name: value for name, value in vars(self).items() if value is not None and name not in traced}


class Piece(NamedTuple):
    """New text of one prompt. Its last piece carries the result."""

    number: int
    text: str
    tokens: int  # gained since its previous piece
    result: Generation | None
    chunk: int = 0  # of a long sound
