"""Self-attention, the mixer of every built-in family."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.errors import UsageError, check_range
from pardec.kernels.operands import Past
from pardec.models.blocks.block import Mixer, Pass, add_to_residual, post_normed
from pardec.models.blocks.primitives import Linear, Norm, NormConfig
from pardec.models.cache import Entries, KeyValueCache, LayerCache
from pardec.models.rope import Rope


class Attention(Mixer):
    """Grouped-query attention over the KV cache and the new tokens: `x + output(attend(norm(x)))`.

    Attributes:
        num_heads: The number of query heads.
        num_kv_heads: The number of key-value heads, which divides `num_heads`.
        head_size: The size of each head.
        rope: The rotary position embedding, if there is one.
        window: The sliding window, if there is one: keys this far away or further are hidden.
        scale: The factor on the scores. None is `head_size ** -0.5`.
        norm: The norm of the input, or None.
        query_key_norm: The norm of each head's queries and keys, as in Qwen 3.
        output_norm: The norm of what is added to the residual stream, as in Gemma 3.
        qkv_bias: Whether the query, key and value projections have a bias.
        output_bias: Whether the output projection has one.
        rotary_size: How many of a head's first dimensions `rope` turns. None is all.
        post_norm: The norm of the new residual stream, as in BERT.

    Example:
        >>> full = Attention(num_heads=4, num_kv_heads=2, head_size=16, rope=Rope.of(16))
        >>> sliding = full.clone(window=128)
        >>> sliding.window, sliding.score_scale
        (128, 0.25)
    """

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope | None = None
    window: int | None = None
    scale: float | None = None
    norm: NormConfig | None = NormConfig()
    query_key_norm: NormConfig | None = None
    output_norm: NormConfig | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    rotary_size: int | None = None
    post_norm: NormConfig | None = None

    def __post_init__(self) -> None:
        for name in ("num_heads", "num_kv_heads", "head_size"):
            check_range(name, getattr(self, name), 1, whole=True)
        if self.window is not None:
            check_range("window", self.window, 1, whole=True)
        if self.num_heads % self.num_kv_heads:
            raise UsageError(f"num_key_value_heads={self.num_kv_heads} does not divide the {self.num_heads} heads")
        rotary_size = self.rotary_size or self.head_size
        if self.rope is not None and 2 * len(self.rope.frequencies) != rotary_size:
            raise UsageError(f"the rope turns {2 * len(self.rope.frequencies)} dimensions; use Rope.of({rotary_size})")
        super().__post_init__()

    @property
    def score_scale(self) -> float:
        """The factor on the scores."""
        return self.scale or self.head_size**-0.5

    @nn.compact
    def __call__(self, x: Float[Array, "B T E"], now: Pass, cache: LayerCache) -> tuple[Float[Array, "B T E"], Entries]:
        normed = x if self.norm is None else Norm(self.norm, name="attention_norm")(x, now.kernels)
        queries, entries = self.project(normed, now)
        attended = self.attend(queries, entries, now, cache).reshape(*x.shape[:2], -1)
        output = Linear(x.shape[-1], self.output_bias, name="attention_output")
        norm = None if self.output_norm is None else Norm(self.output_norm, name="attention_output_norm")
        x = add_to_residual(x, attended, now, output, norm)
        return post_normed(x, now, self.post_norm, "attention_post_norm"), entries

    def project(self, x: Float[Array, "B T E"], now: Pass) -> tuple[Float[Array, "B T H D"], Entries]:
        """Returns the queries, and the keys and values."""
        queries, keys, values = self.heads_of(
            x, now, query=self.num_heads, key=self.num_kv_heads, value=self.num_kv_heads
        )
        return self.positioned(queries, now, "query_norm"), Entries(self.positioned(keys, now, "key_norm"), values)

    def heads_of(self, x: Float[Array, "B T E"], now: Pass, **heads: int) -> list[Float[Array, "B T heads D"]]:
        """Applies a projection of each name, with that many heads."""
        linears = [Linear(count * self.head_size, self.qkv_bias, name=name) for name, count in heads.items()]
        projected = now.kernels.linear(x, [linear.matrix(x.shape[-1]) for linear in linears], now.live)
        return [y.reshape(*x.shape[:2], -1, self.head_size) for y in projected]

    def positioned(self, x: Float[Array, "B T heads D"], now: Pass, norm_name: str) -> Float[Array, "B T heads D"]:
        """Applies the norm of queries or keys, and then RoPE."""
        if self.query_key_norm is not None:
            x = Norm(self.query_key_norm, name=norm_name)(x, now.kernels)
        if self.rope is None:
            return x
        if self.rotary_size is None:
            return now.kernels.rotate(x, *now.position_encoding)
        turning, still = jnp.split(x, [self.rotary_size], -1)
        return jnp.concatenate([now.kernels.rotate(turning, *now.position_encoding), still], -1)

    def attend(
        self, queries: Float[Array, "B T H D"], entries: Entries, now: Pass, cache: LayerCache
    ) -> Float[Array, "B T H D"]:
        """Attends to the cache, and under the mask to the new tokens or to the draft tree that they join."""
        assert isinstance(cache.stack, KeyValueCache)
        past = Past(cache.stack.keys, cache.stack.values, cache.positions, cache.length, cache.layer, cache.shared)
        options: dict[str, Any] = {"scale": self.score_scale, "window": self.window}
        if now.position_bias is not None:
            options["bias"] = now.position_bias
        if (sinks := self.sink_logits()) is not None:
            options["sinks"] = sinks
        if (slots := now.slots) is None:
            return now.kernels.attend(queries, *entries, now.tokens, past, **options)
        keys = slots.scatter(entries.keys, cache.scratch.keys)
        values = slots.scatter(entries.values, cache.scratch.values)
        return now.kernels.attend_chosen(queries, keys, values, slots.tokens, past, slots.of_token, **options)

    def sink_logits(self) -> Float[Array, " H"] | None:
        """Returns a logit for each head that joins its softmax without a value, if it has those."""
        return None

    @nn.nowrap
    def empty_cache(self, layers: int, batch: int, capacity: int, dtype: str) -> KeyValueCache:
        return KeyValueCache.empty((layers, batch, self.num_kv_heads, capacity, self.head_size), dtype)

    @nn.nowrap
    def encode_positions(self, positions: Int[Array, "B T"]) -> tuple[Array, Array] | None:
        return None if self.rope is None else self.rope.rotation(positions)
