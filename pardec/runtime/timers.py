"""Times one pass of a model, or one whole step of a strategy, over a half-filled KV cache."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from pardec.core import loop
from pardec.core.contracts import raise_for
from pardec.core.model import Model
from pardec.core.resources import NO_RESOURCES, DraftModel, Resource, Resources, SelfDraft
from pardec.core.sampling import Sampler
from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.models.cache import Cache
from pardec.text.batching import Request, make_batch

TEXT = "The river rose by 3 metres overnight, so the council closed both bridges and asked drivers to wait until noon."
DraftKey = DraftModel | SelfDraft | None
Timer = Callable[[int], float]  # from the positions in each row to seconds


def pass_timer(engine: Any, draft: DraftKey, batch_size: int, capacity: int, padded_to: int | None) -> Timer:
    """With `padded_to`, one program of that width serves all narrower passes."""
    timed = _Timed(draft, _text_tokens(engine))
    weights = engine.weights_for(timed)
    cache = engine.program(_timed_cache, timed, NO_RESOURCES, sizes=(batch_size, capacity))(weights, NO_RESOURCES)

    def seconds(width: int) -> float:
        arguments = NO_RESOURCES, cache, np.int32(width)
        program = engine.program(_one_pass, timed, *arguments, width=padded_to or width)
        began = time.perf_counter()
        program(weights, *arguments).block_until_ready()
        return time.perf_counter() - began

    return seconds


def step_timer(engine: Any, strategy: Strategy, batch_size: int, capacity: int, steps: int = 1) -> Timer:
    """Each call gives the mean of the real loop's next greedy `steps`. The strategy decides the width."""
    prompt = [position % min(7, engine.vocab_size) for position in range(capacity // 2 + 1)]
    requests = [Request(0, prompt, capacity - len(prompt))] * batch_size
    batch = make_batch(requests, batch_size, capacity, seed=0, sampler=Sampler(), end_tokens=(), logprobs=False)
    weights = engine.weights_for(strategy)
    start = engine.program(_half_way, strategy, batch, vocab_size=engine.vocab_size, masking=engine.masking)
    now = start(weights, batch)
    arguments = np.int32(steps), np.zeros(batch_size, bool)
    decode = engine.program(loop.decode, strategy, now, *arguments, donate=True)

    def seconds(_: int) -> float:
        nonlocal now
        began = time.perf_counter()
        now = decode(weights, now, *arguments)
        now.rows.length.block_until_ready()
        seconds = time.perf_counter() - began
        raise_for(np.array(now.faults), strategy.explain_fault)  # after which the loop takes no steps
        return seconds / steps

    return seconds


def _text_tokens(engine: Any) -> tuple[int, ...]:
    """Returns a real text's tokens if there is a tokenizer, since the tokens decide how many experts a pass reads."""
    try:
        return tuple(engine.tokenizer.encode_bare(TEXT))
    except UsageError:
        return tuple(np.random.default_rng(0).integers(engine.vocab_size, size=32).tolist())


@dataclasses.dataclass(frozen=True)
class _Timed:
    """The model whose pass is timed: a draft, or the target."""

    draft: DraftKey
    tokens: tuple[int, ...]

    def required_resources(self) -> tuple[Resource[Any], ...]:
        return (self.draft,) if self.draft else ()

    def network(self, target: Model, resources: Resources) -> Any:
        return resources[self.draft] if self.draft else target


def _half_filled(cache: Any) -> Any:
    slots = jnp.arange(cache.positions.shape[1], dtype=jnp.int32)
    cache = dataclasses.replace(cache, positions=cache.positions + slots, length=cache.length + len(slots) // 2)
    if isinstance(getattr(cache, "source", None), Cache):
        return dataclasses.replace(cache, source=_filled(cache.source))
    return cache


def _filled(source: Cache) -> Cache:
    """Its zeros are written, since pages that were never touched cost nothing to read."""
    stacks = jax.tree.map(lambda zeros: zeros + 1, source.stacks)
    return dataclasses.replace(source, stacks=stacks, length=source.length + source.positions.shape[1])


def _timed_cache(model: Model, timed: _Timed, resources: Resources, sizes: tuple[int, int]) -> Any:
    return _half_filled(timed.network(model, resources).empty_cache(*sizes))


def _half_way(model: Model, strategy: Strategy, batch: loop.Batch, **static: Any) -> loop.Loop:
    begun = loop.start(model, strategy, batch, **static)
    return begun._replace(cache=_half_filled(begun.cache))


def _one_pass(model: Model, timed: _Timed, resources: Resources, cache: Any, live: Int[Array, ""], width: int) -> Array:
    network = timed.network(model, resources)
    nodes = jnp.arange(width, dtype=jnp.int32)
    valid = jnp.tile(nodes < live, (len(cache.length), 1))
    positions = cache.length[:, None] + nodes
    tokens = jnp.array(timed.tokens)[positions % len(timed.tokens)]
    hidden, _ = network(tokens, positions, jnp.tri(width, dtype=bool) & valid[..., None], cache)
    return network.logits(hidden, valid)[..., 0]
