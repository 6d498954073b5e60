"""Pads prompts into batches of a few fixed shapes, so that new prompts reuse compiled programs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pardec.core.loop import Batch
from pardec.core.row import HOLE
from pardec.core.sampling import Sampler
from pardec.models.encoders.encoder import Source

SMALLEST_BUCKET = 512
LONG_BUCKET = 2048  # where unused slots are free
SMALLEST_CANVAS = 128  # where every pass is as wide as the buffer
SMALLEST_SOURCE = 64  # tokens


class Request(NamedTuple):
    """A tokenised prompt, and what is known of its output.

    Attributes:
        number: Its place in the input, which with the seed decides its noise.
        tokens: The prompt.
        max_new_tokens: The output's greatest length, the template included.
        template: What the canvas starts with, with HOLE for each mask. Any further positions are masks.
        fills_prompt: Whether the template is the rest of an encoder's prompt, so that only its masks are output.
        opens_turn: Whether the output begins a chat's turn, and does not continue the prompt's text.
        settings: Its own `Settings`, in place of the run's.
        source: What the model's encoder reads.
        later_chunks: Each gives the source of a further row, whose output continues this one's.
        chunk: Which of those rows this is, from 0.
        language_at: The place in `tokens` that names the language. If it holds HOLE, the model chooses.
        unwritten: Tokens that stay out of the text, besides the end tokens.
        forces_end: Whether a rule puts an end token at the limit, where the output is then cut off all the same.
        noise: The number that decides its noise, where `number` only tells the rows apart.
    """

    number: int
    tokens: Sequence[int]
    max_new_tokens: int
    template: Sequence[int] = ()
    fills_prompt: bool = False
    opens_turn: bool = False
    settings: Any = None
    source: Source | None = None
    later_chunks: Sequence[Callable[[], Source]] = ()
    chunk: int = 0
    language_at: int | None = None
    unwritten: Sequence[int] = ()
    forces_end: bool = False
    noise: int | None = None

    @classmethod
    def to_fill(cls, number: int, tokens: Sequence[int], mask: int) -> "Request":
        """Returns an encoder's request, whose canvas is the prompt from its first mask on."""
        first = tokens.index(mask)
        template = [HOLE if token == mask else token for token in tokens[first:]]
        return cls(number, tokens[:first], len(template), template, fills_prompt=True)

    @property
    def source_tokens(self) -> list[int]:
        """An encoder-decoder's source text, if it has one."""
        return self.source.inputs.tolist() if self.source is not None and self.source.inputs.ndim == 1 else []

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt as the user gave it."""
        return len(self.source_tokens) or len(self.tokens) + (len(self.template) if self.fills_prompt else 0)

    @property
    def slots(self) -> int:
        """The least capacity of a batch that holds it."""
        return max(len(self.tokens) + self.max_new_tokens, len(self.source_tokens))

    @property
    def last_given(self) -> int:
        """The place of the template's last known token, or 0 if there is none."""
        return max((place for place, token in enumerate(self.template) if token != HOLE), default=0)

    @property
    def is_closed(self) -> bool:
        """Whether the output is complete at its limit, because a prompt or a template sets its end."""
        return self.fills_prompt or (len(self.template) > 0 and self.template[-1] != HOLE)

    def samples(self, count: int) -> list["Request"]:
        """Returns it `count` times, numbered as if every prompt of the input were repeated so."""
        return [self._replace(number=self.number * count + sample) for sample in range(count)]

    def is_written(self, place: int) -> bool:
        """Returns whether the model writes the token at that place after `tokens`."""
        return place >= len(self.template) or self.template[place] == HOLE

    def is_output(self, place: int) -> bool:
        """Returns whether the token at that place after `tokens` is one of the result's `token_ids`."""
        return self.is_written(place) or not self.fills_prompt


class Form(NamedTuple):
    """What a batch's programs are compiled for, besides the strategy and the number of rows."""

    capacity: int
    sampler: Sampler
    logprobs: bool

    def widened(self, other: "Form") -> "Form":
        """Returns a form that gives the same tokens as this one, and as far as it can has what the other needs."""
        sampler = self.sampler.with_stages_of(other.sampler)
        return Form(max(self.capacity, other.capacity), sampler, self.logprobs or other.logprobs)

    def takes(self, other: "Form") -> bool:
        """Returns whether a row of the other form can run in this form's programs."""
        return self._signature() == other.widened(self)._signature()

    def _signature(self) -> Any:
        leaves, structure = jax.tree.flatten(self.sampler)
        return self.capacity, self.logprobs, structure, list(map(np.shape, leaves))


def bucket(length: int, context: int, smallest: int = SMALLEST_BUCKET) -> int:
    """Returns the size of the KV cache for a sequence: a power of two, or the whole context."""
    return min(context, max(smallest, 1 << (length - 1).bit_length()))


def make_batch(
    requests: Sequence[Request],
    size: int,
    context: int,
    *,
    seed: int,
    sampler: Sampler,
    end_tokens: Sequence[int],
    logprobs: bool,
    smallest: int = SMALLEST_BUCKET,
) -> Batch:
    """Returns a batch of `size` rows, each with its prompt, its template and then masks. Spare rows are padding."""
    rows = [*requests, *[Request(0, [0], 0)] * (size - len(requests))]
    limits = [len(row.tokens) + row.max_new_tokens for row in rows]
    tokens = np.full((size, bucket(max(row.slots for row in rows), context, smallest)), HOLE, np.int32)
    for buffer, row in zip(tokens, rows, strict=True):
        given = [*row.tokens, *row.template]
        buffer[: len(given)] = given
    fields: dict[str, Any] = {  # NumPy's arrays, since making JAX's would compile
        "tokens": tokens,
        "lengths": np.array([len(row.tokens) for row in rows], np.int32),
        "limits": np.array(limits, np.int32),
        "indices": np.array([row.number if row.noise is None else row.noise for row in rows], np.uint32),
        "seed": np.uint32(seed),
        "end_tokens": np.array(end_tokens or [HOLE], np.int32),
        "logprobs": np.zeros(tokens.shape, np.float32) if logprobs else None,
    }
    return Batch(sampler=sampler, source=stack_sources([row.source for row in rows], tokens.shape[1]), **fields)


def stack_sources(sources: Sequence[Source | None], capacity: int) -> Source | None:
    """Pads texts and tiles to a power of two, since each size compiles the encoder. A spectrogram has one size."""
    given = [source for source in sources if source is not None]
    if not given:
        return None
    like = given[0]
    longest = max(len(source.inputs) for source in given)
    widths = {1: bucket(longest, capacity, SMALLEST_SOURCE), 2: longest, 4: bucket(longest, capacity, 1)}
    inputs = np.zeros((len(sources), widths[like.inputs.ndim], *like.inputs.shape[1:]), like.inputs.dtype)
    for buffer, source in zip(inputs, sources, strict=True):
        if source is not None:
            buffer[: len(source.inputs)] = source.inputs
    lengths = np.array([0 if source is None else source.length for source in sources], np.int32)
    parts: Any = inputs, lengths, None if like.languages is None else np.tile(like.languages, (len(sources), 1))
    return Source(*parts)
