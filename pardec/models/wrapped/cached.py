"""A wrapped model that leaves attention to pardec, and so gets its KV cache and kernels."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.errors import UsageError
from pardec.kernels.operands import Mask, Tokens
from pardec.kernels.xla import Kernels
from pardec.models.cache import Cache, Entries, KeyValueCache, Pending
from pardec.models.slots import Slots, empty_scratch
from pardec.models.wrapped.wrapped import Wrapped, require_tokens
from pardec.system.tracing import trace_level


class KeyShape(NamedTuple):
    num_kv_heads: int
    head_size: int


class Attend:
    """The `attend` of one pass. Its nth call is the nth attention layer."""

    def __init__(self, attend_layer: Callable[..., Array]):
        self._attend_layer = attend_layer
        self._level = trace_level()
        self.entries: list[Entries] = []
        self.last_output: Array | None = None

    def __call__(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T G D"],
        values: Float[Array, "B T G D"],
        *,
        scale: float | None = None,
        window: int | None = None,
    ) -> Float[Array, "B T H D"]:
        if trace_level() != self._level:
            raise UsageError(
                "attend was called inside scan, vmap, remat or jit, where pardec cannot tell the layers apart. "
                "Call it from a Python loop over the layers, or leave out cached=True."
            )
        _check_shapes(queries, keys, values)
        entries = Entries(keys.astype(jnp.float32), values.astype(jnp.float32))
        options = {"scale": float(scale or queries.shape[3] ** -0.5), "window": window}
        self.last_output = self._attend_layer(len(self.entries), queries.astype(jnp.float32), entries, **options)
        self.entries.append(entries)
        return self.last_output.astype(queries.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cached(Wrapped):
    """Wraps `apply(params, tokens, positions, attend)`."""

    kernels: Kernels = dataclasses.field(metadata={"static": True})
    layers: tuple[KeyShape, ...] = dataclasses.field(default=(), metadata={"static": True})

    def with_layers_found(self) -> "Cached":
        """Traces `apply` to learn what each attention layer needs cached."""

        def find_entries(model: Cached, tokens: Array) -> list[Entries]:
            attend = Attend(lambda layer, queries, entries, **options: queries)
            model._run(tokens, tokens, attend)
            return attend.entries

        tokens = jax.ShapeDtypeStruct((2, 3), jnp.int32)
        shapes = [entries.keys.shape for entries in jax.eval_shape(find_entries, self, tokens)]
        if not shapes:
            raise UsageError("apply never calls attend. Call it in each attention layer, or leave out cached=True.")
        if any(shape[:2] != tokens.shape for shape in shapes):
            raise UsageError("attend takes arrays of shape [batch, tokens, heads, head size]. Transpose them to that.")
        return dataclasses.replace(self, layers=tuple(KeyShape(*shape[2:]) for shape in shapes))

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        shapes = [(1, batch, layer.num_kv_heads, capacity, layer.head_size) for layer in self.layers]
        stacks = [KeyValueCache.empty(shape, self.kernels.cache_dtype) for shape in shapes]
        return Cache.of_stacks(self.kernels, batch, capacity, stacks)

    def __call__(
        self, inputs: Int[Array, "B T"], positions: Int[Array, "B T"], mask: Mask, cache: Cache
    ) -> tuple[Float[Array, "B T V"], Cache]:
        def attend_layer(layer: int, queries: Array, entries: Entries, **options: Any) -> Array:
            return self.kernels.attend(queries, *entries, Tokens(positions, mask), cache.layer(layer), **options)

        require_tokens(inputs)
        logits, pending = self._through_layers(inputs, positions, attend_layer)
        return logits, cache.with_pending(pending)

    def empty_scratch(self, batch: int, slots: int) -> Pending:
        return empty_scratch(self.empty_cache(batch, 0), slots)

    def extend(
        self,
        tokens: Int[Array, "B T"],
        positions: Int[Array, "B T"],
        slots: Int[Array, "B T"],
        sees: Bool[Array, "B T M"],
        cache: Cache,
        scratch: Pending,
        skipped: None = None,
    ) -> tuple[Float[Array, "B T V"], Pending]:
        """Runs on new nodes of a draft tree; see `Network.extend`."""
        placed = Slots.of(slots, positions, sees, scratch.positions)

        def attend_layer(layer: int, queries: Array, entries: Entries, **options: Any) -> Array:
            keys, values = jax.tree.map(lambda new, old: placed.scatter(new, old[0]), entries, scratch.entries[layer])
            queries = placed.scatter(queries, 0)
            attended = self.kernels.attend(queries, keys, values, placed.tokens, cache.layer(layer), **options)
            return placed.gather(attended)

        logits, new = self._through_layers(tokens, positions, attend_layer)
        return logits, placed.extended(scratch, new)

    def _through_layers(
        self, tokens: Array, positions: Array, attend_layer: Callable[..., Array]
    ) -> tuple[Float[Array, "B T V"], Pending]:
        attend = Attend(attend_layer)
        logits = self._run(tokens, positions, attend)
        assert attend.last_output is not None
        entries = jax.tree.map(lambda x: x[None], tuple(attend.entries))
        return logits, Pending(entries, positions, attend.last_output[:, :, 0, 0])


def _check_shapes(queries: Array, keys: Array, values: Array) -> None:
    has_heads = queries.ndim == keys.ndim == 4
    is_like_queries = has_heads and keys.shape == (*queries.shape[:2], keys.shape[2], queries.shape[3])
    if not is_like_queries or keys.shape != values.shape or queries.shape[2] % keys.shape[2]:
        raise UsageError(
            f"attend got queries {list(queries.shape)}, keys {list(keys.shape)} and values {list(values.shape)}. "
            "Give queries [B, T, H, D], and keys and values [B, T, G, D], where G divides H."
        )
