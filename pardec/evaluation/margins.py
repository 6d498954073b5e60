"""Explains why two outputs differ: where they part, and how close the model's own decision was there."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pardec.core.model import Model
from pardec.kernels.operands import Rule
from pardec.runtime.language_model import LanguageModel


class Parting(NamedTuple):
    position: int  # in the output
    expected: int | None  # None where that output has ended
    actual: int | None
    margin: float | None  # the expected token's logit less the actual one's


def parting(model: LanguageModel, prompt: Sequence[int], expected: Sequence[int], actual: Sequence[int]) -> Parting:
    pairs = enumerate(zip(expected, actual, strict=False))
    position = next((index for index, (a, b) in pairs if a != b), min(len(expected), len(actual)))
    wanted, found = (next(iter(output[position:]), None) for output in (expected, actual))
    if wanted is None or found is None or not 0 <= found < model.vocab_size:
        return Parting(position, wanted, found, None)
    logits = next_logits(model, [*prompt, *expected[:position]])
    return Parting(position, wanted, found, float(logits[wanted] - logits[found]))


def next_logits(model: LanguageModel, tokens: Sequence[int]) -> Float[np.ndarray, " V"]:
    """From one causal pass with no cache, which owes nothing to any strategy."""
    padded = np.zeros(max(128, 1 << (len(tokens) - 1).bit_length()), np.int32)
    padded[: len(tokens)] = tokens
    program = model.engine.program(_uncached_logits, None, padded, length := np.int32(len(tokens)))
    return np.array(program(model.engine.weights, padded, length), np.float64)


def _uncached_logits(model: Model, _: None, tokens: Array, length: Array) -> Array:
    positions = jnp.arange(len(tokens), dtype=jnp.int32)
    mask = Rule.causal(positions[None], positions[None] < length)
    hidden, _cache = model(tokens[None], jnp.minimum(positions, length - 1)[None], mask, model.empty_cache(1, 1))
    return model.logits(jax.lax.dynamic_slice_in_dim(hidden, length - 1, 1, axis=1))[0, 0]
