"""The host's side of the loop: compiles it once per shape, drives it, and times it."""

import functools
import math
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from pardec.engine import loop
from pardec.engine.strategy import Model, Strategy


class Programs(NamedTuple):
    start: Callable[..., loop.Loop]
    prefill: Callable[..., loop.Loop]
    decode: Callable[..., loop.Loop]


class Progress(NamedTuple):
    """A batch as the host sees it after some passes."""

    tokens: Int[np.ndarray, "B S"]
    lengths: Int[np.ndarray, " B"]
    done: Bool[np.ndarray, " B"]
    passes: Int[np.ndarray, " B"]
    token_passes: Int[np.ndarray, "B S"]


def chunk_width(batch_size: int) -> int:
    """Wide enough to be bound by arithmetic and not by reading weights; narrow enough for its logits to fit."""
    return min(128, max(16, 1024 // batch_size))


class Engine:
    """A model and the programs compiled for it."""

    def __init__(self, model: Model, vocab_size: int):
        self.model, self.vocab_size = model, vocab_size
        # Flattened once, because flattening a module takes as long as a pass.
        self.weights, self._structure = jax.tree.flatten(model)
        self._programs: dict[Hashable, Programs] = {}

    def programs(self, strategy: Strategy, batch: loop.Batch) -> Programs:
        key = (strategy, jax.tree.structure(batch), batch.tokens.shape, batch.end_tokens.shape)
        if key not in self._programs:
            self._programs[key] = self._compile(strategy, batch)
        return self._programs[key]

    def _compile(self, strategy: Strategy, batch: loop.Batch) -> Programs:
        def compiled(function: Callable[..., loop.Loop], *arguments: Any, donate: bool = True) -> Any:
            def program(weights: list[jax.Array], *arguments: Any) -> loop.Loop:
                return function(jax.tree.unflatten(self._structure, weights), strategy, *arguments)

            return jax.jit(program, donate_argnums=(1,) if donate else ()).lower(self.weights, *arguments).compile()

        size = len(batch.lengths)
        start = compiled(functools.partial(loop.start, vocab_size=self.vocab_size), batch, donate=False)
        prefill = compiled(functools.partial(loop.prefill, width=chunk_width(size)), start.out_info)
        return Programs(start, prefill, compiled(loop.decode, start.out_info, np.int32(0), np.zeros(size, bool)))


class Run:
    """One batch under way. Creating it compiles what is missing and reads the prompts."""

    def __init__(self, engine: Engine, strategy: Strategy, batch: loop.Batch):
        began = time.perf_counter()
        self._weights, self._programs = engine.weights, engine.programs(strategy, batch)
        compiled = time.perf_counter()
        self._loop = self._programs.start(self._weights, batch)
        for _ in range(math.ceil((int(batch.lengths.max()) - 1) / chunk_width(len(batch.lengths)))):
            self._loop = self._programs.prefill(self._weights, self._loop)
            self._loop.cache.length.block_until_ready()  # so that Ctrl-C is heard between chunks
        jax.block_until_ready(self._loop)
        self.compile_seconds, self.prefill_seconds = compiled - began, time.perf_counter() - compiled

    def advance(self, steps: int, halted: Bool[np.ndarray, " B"]) -> Progress:
        self._loop = now = self._programs.decode(self._weights, self._loop, np.int32(steps), halted)
        # Copies: a view of a buffer would keep the next call from reusing it.
        fields = (now.rows.tokens, now.rows.length, now.rows.done, now.passes, now.token_passes)
        return Progress(*(np.array(field) for field in fields))
