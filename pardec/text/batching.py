"""Pads prompts into batches of a few fixed shapes, so that new prompts reuse compiled programs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pardec.core.loop import Batch
from pardec.core.row import HOLE
from pardec.core.sampling import Sampler

SMALLEST_BUCKET = 512
SMALLEST_CANVAS = 128  # where every pass is as wide as the buffer


class Request(NamedTuple):
    number: int  # its place in the input, which with the seed decides its noise
    tokens: Sequence[int]
    max_new_tokens: int
    template: Sequence[int] = ()  # to fill in: the prompt from its first mask on, with HOLE for each

    @classmethod
    def to_fill(cls, number: int, tokens: Sequence[int], mask: int) -> "Request":
        first = tokens.index(mask)
        template = [HOLE if token == mask else token for token in tokens[first:]]
        return cls(number, tokens[:first], len(template), template)

    @property
    def prompt_tokens(self) -> int:
        return len(self.tokens) + len(self.template)

    def is_written(self, place: int) -> bool:
        """Whether the model writes the token at that place after `tokens`."""
        return not self.template or self.template[place] == HOLE


def bucket(length: int, context: int, smallest: int = SMALLEST_BUCKET) -> int:
    """The cache size for a sequence: a power of two, or the whole context."""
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
    rows = [*requests, *[Request(0, [0], 0)] * (size - len(requests))]
    limits = [len(row.tokens) + row.max_new_tokens for row in rows]
    tokens = np.full((size, bucket(max(limits), context, smallest)), HOLE, np.int32)
    for buffer, row in zip(tokens, rows, strict=True):
        buffer[: row.prompt_tokens] = [*row.tokens, *row.template]
    fields: dict[str, Any] = {  # NumPy's arrays, since making JAX's would compile
        "tokens": tokens,
        "lengths": np.array([len(row.tokens) for row in rows], np.int32),
        "limits": np.array(limits, np.int32),
        "indices": np.array([row.number for row in rows], np.uint32),
        "seed": np.uint32(seed),
        "end_tokens": np.array(end_tokens or [-1], np.int32),
        "logprobs": np.zeros(tokens.shape, np.float32) if logprobs else None,
    }
    return Batch(sampler=sampler, **fields)
