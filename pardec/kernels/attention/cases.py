"""Random operands for attention, on which a kernel is compared with plain XLA and timed."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pardec.kernels.attention import xla
from pardec.kernels.operands import Past, Tokens

Kernel = Callable[..., Any]  # with the arguments of `xla.attend` or of `xla.store`
# For values of variance 1. A faulty kernel is off by about 1.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2, "float16": 1e-2}


class Shape(NamedTuple):
    """The sizes of one attention call on one device."""

    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    capacity: int
    dtype: str
    window: int | None = None

    def operands(self, length: int) -> tuple[Any, ...]:
        """Returns a chain of new tokens after `length` cached ones. A few keys hold most of each query's weight."""
        rng = np.random.default_rng(0)

        def normal(*shape: int, scale: float = 1) -> Array:
            return jnp.asarray((scale * rng.standard_normal((self.batch, *shape), np.float32)).astype(self.dtype))

        def each_row(x: Any) -> Array:
            return jnp.asarray(np.broadcast_to(x, (self.batch, *np.shape(x))))

        fresh = (self.tokens, self.kv_heads, self.head_size)
        cached = (self.kv_heads, self.capacity, self.head_size)
        new = Tokens(each_row(length + np.arange(self.tokens)), each_row(np.tri(self.tokens, dtype=bool)))
        # The second layer of two, so that a kernel which ignores the index is found out.
        keys = jnp.stack([normal(*cached), normal(*cached)])
        values = jnp.stack([normal(*cached), normal(*cached)])
        past = Past(keys, values, each_row(np.arange(self.capacity)), each_row(length), jnp.int32(1))
        return normal(self.tokens, self.heads, self.head_size, scale=4), normal(*fresh), normal(*fresh), new, past

    def bound(self, attend: Kernel) -> Kernel:
        return functools.partial(attend, scale=self.head_size**-0.5, window=self.window)

    def error(self, kernel: Kernel, operation: str = "attend") -> float:
        """Returns the largest difference from plain XLA, over an empty cache, a partly filled and a full one."""

        def run(kernel: Kernel, queries: Array, keys: Array, values: Array, new: Tokens, past: Past) -> Array:
            if operation == "store":
                return kernel([past.keys], [jnp.stack([keys, values])], new.positions)[0].astype(jnp.float32)
            return self.bound(kernel)(queries, keys, values, new, past)

        differ = jax.jit(lambda *case: abs(run(kernel, *case) - run(getattr(xla, operation), *case)).max())
        return float(np.max([differ(*self.operands(length)) for length in (0, self.capacity // 3, self.capacity)]))

    def seconds_per_call(self, rivals: list[Kernel], layers: int, repeats: int, length: int) -> list[float]:
        """Times the kernels in turns. As in a model, each call waits for the last and has a KV cache of its own."""
        queries, keys, values, new, past = self.operands(length)
        operands = queries, keys, values, new, [jax.tree.map(jnp.copy, past) for _ in range(layers)]

        def through_layers(attend: Kernel) -> Any:
            def run(queries: Array, keys: Array, values: Array, new: Tokens, pasts: list[Past]) -> Array:
                for past in pasts:
                    queries = self.bound(attend)(queries, keys, values, new, past).astype(queries.dtype)
                return queries

            return jax.jit(run).lower(*operands).compile()

        def timed(program: Any) -> float:
            began = time.perf_counter()
            program(*operands).block_until_ready()
            return (time.perf_counter() - began) / layers

        programs = list(map(through_layers, rivals))
        rounds = [list(map(timed, programs)) for _ in range(1 + repeats)]
        return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
