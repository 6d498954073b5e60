"""How long a whole step takes by its width, and how long memory needs just to deliver the weights."""

import concurrent.futures
import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.engine.drafting import Drafter
from pardec.engine.row import Row
from pardec.engine.strategy import State
from pardec.engine.tree import Tree
from pardec.generation import LanguageModel
from pardec.kernels.cpu.build import thread_count
from pardec.settings import Settings
from pardec.text.batching import Request

CACHED, REPEATS, STEPS = 512, 6, 3


@dataclasses.dataclass(frozen=True)
class Filler(Drafter):
    """Feeds `width` positions that cost what any guesses would, and of which at most one is accepted."""

    width: int

    def propose(self, state: State, row: Row) -> Tree:
        tokens = (row.length + 97 * jnp.arange(self.width)) % row.vocab_size
        return Tree(tokens, jnp.zeros(self.width, jnp.int32), jnp.ones(self.width, bool), jnp.ones(self.width))


def widths_up_to(widest: float) -> list[int]:
    return [width for width in (1, 2, 4, 8, 16, 32, 64, 128, 256) if width <= 16 or width < 2 * widest]


def measure_pass_cost(model: LanguageModel, widths: Sequence[int], tick: Callable[[], None]) -> dict[str, Any]:
    """Medians at batch 1, logits and sampling included. The widths take turns, and `tick` follows each."""
    repeats = max(1, min(REPEATS, (model.context - 8) // (2 * STEPS * len(widths)) - 1))
    room = min(model.context - 1, 2 * STEPS * len(widths) * (repeats + 1) + 2)
    prompt = [token % model.vocab_size for token in range(min(CACHED + 1, model.context - room))]
    run = model.with_end_tokens(()).begin([Request(0, prompt, room)], 1, Filler(1), Settings())

    seconds: dict[int, list[float]] = {width: [] for width in widths}
    reads = []
    for _ in range(repeats + 1):  # the first time round warms up
        reads.append(_time_reading(model.engine.weights))
        for width in widths:
            run.strategy, began = Filler(width), run.clock()
            run.advance(STEPS, np.zeros(1, bool))
            seconds[width].append((run.clock() - began) / STEPS)
            tick()
    return {
        "cached_tokens": len(prompt) - 1,
        "widths": list(widths),
        "seconds": [statistics.median(seconds[width][1:]) for width in widths],
        "weight_bytes": sum(weight.nbytes for weight in model.engine.weights),
        "read_seconds": statistics.median(reads[1:]),
    }


@jax.jit
def _largest(weights: list[Array]) -> Array:
    return jnp.stack([weight.max().astype(jnp.float32) for weight in weights]).max()


def _time_reading(weights: list[Array]) -> float:
    """With code that owes nothing to pardec's kernels: on a CPU, NumPy's maximum on as many threads."""
    if jax.default_backend() != "cpu":
        began = time.perf_counter()
        _largest(weights).block_until_ready()
        return time.perf_counter() - began

    def read(arrays: Sequence[np.ndarray]) -> None:
        for array in arrays:
            array.max(initial=0)

    threads = thread_count()
    pieces = [np.array_split(np.asarray(weight).reshape(-1).view(np.uint8), threads) for weight in weights]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        list(pool.map(read, zip(*pieces, strict=True)))
        return time.perf_counter() - began
