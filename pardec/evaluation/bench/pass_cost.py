"""How long a whole step takes by its width, and how long memory needs just to deliver the weights."""

import concurrent.futures
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.core.row import Row
from pardec.core.strategy import State
from pardec.drafting.drafter import Drafter
from pardec.drafting.tree import Tree
from pardec.kernels.cpu.build import thread_count
from pardec.models.masking import KINDS
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.settings import Settings

CACHED = 512
STEPS = 4
SAMPLES = 8  # spread over a benchmark, so that they meet the same noise as its contenders
UNMEASURED = {"cached_tokens": 0, "widths": [], "seconds": [], "weight_bytes": 0, "read_seconds": math.nan}


@dataclasses.dataclass(frozen=True)
class Filler(Drafter):
    """Drafts `width` positions that cost what any would, and of which at most one is accepted."""

    suits = KINDS

    width: int

    def propose(self, state: State, row: Row) -> Tree:
        tokens = (row.length + 97 * jnp.arange(self.width)) % row.vocab_size
        return Tree(tokens, jnp.zeros(self.width, jnp.int32), jnp.ones(self.width, bool), jnp.ones(self.width))


def widths_for(batch_size: int) -> list[int]:
    return [width for width in (1, 2, 4, 8, 16, 32, 64, 128, 256) if width <= max(32, 8 * batch_size)]


def sample_pass_cost(model: LanguageModel, widths: Sequence[int]) -> dict[str, Any]:
    """Returns the seconds of a step at batch 1, logits and sampling included, and of one reading of the weights."""
    steps = max(1, min(STEPS, model.context // (4 * len(widths)) - 1))
    room = min(model.context - 1, 2 * (steps + 1) * len(widths) + 2)
    prompt = [token % model.vocab_size for token in range(min(CACHED + 1, model.context - room))]
    run = model.with_end_tokens(()).begin(
        [model.blank_request(prompt, room)], 1, Filler(1), Settings(checkpoint_rules=False)
    )
    seconds = []
    for width in widths:
        run.strategy = Filler(width)
        run.advance(1)  # to warm up
        began = run.clock()
        run.advance(steps)
        seconds.append((run.clock() - began) / steps)
    weights = model.engine.decoder_weights
    return {
        "cached_tokens": len(prompt) - 1,
        "widths": list(widths),
        "seconds": seconds,
        "weight_bytes": sum(weight.nbytes for weight in weights),
        "read_seconds": min(time_reading(weights) for _ in range(3)),
    }


def median_cost(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return samples[0] | {
        name: np.median([s[name] for s in samples], 0).tolist() for name in ("seconds", "read_seconds")
    }


@jax.jit
def _largest(weights: list[Array]) -> Array:
    return jnp.stack([weight.max().astype(jnp.float32) for weight in weights]).max()


def time_reading(weights: list[Array]) -> float:
    """Returns the seconds to read the weights without pardec's kernels: on a CPU, by NumPy on as many threads."""
    if jax.default_backend() != "cpu" or len(weights[0].sharding.device_set) > 1:
        began = time.perf_counter()
        _largest(weights).block_until_ready()
        return time.perf_counter() - began

    def read(arrays: Sequence[np.ndarray]) -> None:
        for array in arrays:
            array.max(initial=0)

    threads = thread_count()
    matrices = [np.asarray(weight).reshape(-1).view(np.uint8) for weight in weights if weight.ndim > 1]
    pieces = [np.array_split(matrix, threads) for matrix in matrices]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(read, zip(*pieces, strict=True)))
        return time.perf_counter() - began
