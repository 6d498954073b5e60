"""The operations that the transformer is made of, in plain XLA: the reference for every other back end."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels import mesh as meshes
from pardec.kernels import quantization
from pardec.kernels.attention import xla
from pardec.kernels.attention.cases import Kernel, Shape
from pardec.kernels.attention.choice import Attention
from pardec.kernels.mesh import BY_ROW, CACHED_HEADS, NEW_HEADS, Axes
from pardec.kernels.operands import Matrix, Past, Rule, Tokens
from pardec.kernels.products import product


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernels:
    """A back end. Subclasses replace the operations that they can do better."""

    dtype: str = "float32"  # of the cache and of the products' operands; all else is float32
    attention: Attention | None = None  # in place of the back end's own
    mesh: Mesh | None = None

    @property
    def name(self) -> str:
        return "xla"

    @property
    def has_equal_bits(self) -> bool:
        """Whether a position's logits are the same whatever else the pass holds."""
        return False

    @property
    def skips_padding(self) -> bool:
        """Whether a token that is not live costs next to nothing."""
        return False

    def describe(self) -> dict[str, Any]:
        """As records state it."""
        attention, mesh = str(self.attention or self.name), meshes.describe(self.mesh)
        return {"kernels": self.name, "attention": attention, "dtype": self.dtype, "mesh": mesh}

    def pack(self, weight: Float[np.ndarray, "outputs inputs"], split: Axes = ()) -> Array:
        """Puts a weight on the devices, in the form that `linear` and `lookup` take."""
        # An accelerator widens a 16-bit weight as it reads it; XLA's CPU products would write it out in every pass.
        as_stored = self.dtype == "float32" and jax.default_backend() != "cpu"
        return meshes.place(self.mesh, weight, weight.dtype if as_stored else jnp.dtype(self.dtype), split)

    def quantize(self, weight: Array, bits: int) -> Array:
        """A copy of a packed weight with 4 or 8 bits, which only `linear` takes. For drafts."""
        is_described = isinstance(weight, jax.ShapeDtypeStruct)
        return (quantization.quantize.eval_shape if is_described else quantization.quantize)(weight, bits=bits)

    def lookup(self, table: Array, ids: Int[Array, "B T"], width: int) -> Float[Array, "B T width"]:
        return meshes.constrain(self.mesh, table[ids].astype(jnp.float32), BY_ROW)

    def linear(
        self,
        x: Float[Array, "B T inputs"],
        matrices: Sequence[Matrix],
        live: Bool[Array, "B T"],
        residual: Float[Array, "B T outputs"] | None = None,
    ) -> list[Float[Array, "B T outputs"]]:
        """`x @ weight.T + bias + residual` for each matrix. Rows that are not `live` come out as zeros."""
        results = []
        for weight, bias, outputs, low_rank in matrices:
            weight = weight[:outputs]
            y = self._multiply(x, quantization.dequantize(weight, x.shape[-1]) if weight.ndim == 3 else weight)
            y = y if low_rank is None else y + self._multiply(self._multiply(x, low_rank[0]), low_rank[1])
            y = y if bias is None else y + bias
            y = y if residual is None else y + residual
            results.append(jnp.where(live[..., None], y, 0))
        return results

    def normalize(
        self,
        x: Float[Array, "*rows E"],
        scale: Float[Array, " E"],
        bias: Float[Array, " E"] | None,
        *,
        epsilon: float,
        offset: float,
        center: bool,
    ) -> Float[Array, "*rows E"]:
        """RMS norm, or with `center` layer norm, times `offset + scale`."""
        x = x - x.mean(-1, keepdims=True) if center else x
        y = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * (offset + scale)
        return y if bias is None else y + bias

    def rotate(
        self, x: Float[Array, "B T H D"], cos: Float[Array, "B T D/2"], sin: Float[Array, "B T D/2"]
    ) -> Float[Array, "B T H D"]:
        first, second = jnp.split(x, 2, axis=-1)
        cos, sin = cos[:, :, None], sin[:, :, None]
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def activate(
        self, name: str, x: Float[Array, "B T F"], factor: Float[Array, "B T F"] | None = None
    ) -> Float[Array, "B T F"]:
        """`silu`, `gelu` (its tanh form) or `erf_gelu` of x, times a gated unit's `factor`."""
        y = jax.nn.silu(x) if name == "silu" else jax.nn.gelu(x, approximate=name == "gelu")
        return y if factor is None else y * factor

    def attend(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T G D"],
        values: Float[Array, "B T G D"],
        new: Tokens,
        past: Past,
        *,
        scale: float,
        window: int | None,
    ) -> Float[Array, "B T H D"]:
        """See `attention.xla.attend`."""
        kernel: Kernel = xla.attend
        if self.attention is not None and not isinstance(new.mask, Rule):
            kernel = self.attention.for_shape(self._shape(queries, past.keys, window))

        def on_device(fresh: list[Array], new: Tokens, cached: tuple[Array, ...], filling: tuple[Array, ...]) -> Array:
            return kernel(*fresh, new, Past(*cached, *filling), scale=scale, window=window)

        fresh = [x.astype(self.dtype) for x in (queries, keys, values)]
        operands = (fresh, NEW_HEADS), (new, BY_ROW), (past[:2], CACHED_HEADS), (past[2:], BY_ROW)
        return meshes.on_shards(self.mesh, on_device, *operands, like=0)

    def store(
        self,
        caches: Sequence[Float[Array, "B G S D"]],
        entries: Sequence[Float[Array, "B T G D"]],
        slots: Int[Array, "B T"],
    ) -> list[Float[Array, "B G S D"]]:
        """See `attention.xla.store`."""
        kernel = (
            xla.store
            if self.attention is None
            else self.attention.for_shape(self._shape(entries[0], caches[0]), "store")
        )
        operands = (list(caches), CACHED_HEADS), (entries, NEW_HEADS), (slots, BY_ROW)
        return meshes.on_shards(self.mesh, kernel, *operands, like=0)

    def _multiply(self, x: Array, weight: Array) -> Array:
        return product("bti,oi->bto", x.astype(self.dtype), weight)

    def _shape(self, new: Float[Array, "B T H D"], cache: Float[Array, "B G S D"], window: int | None = None) -> Shape:
        _, groups, capacity, size = meshes.local_shape(self.mesh, cache, CACHED_HEADS)
        batch, tokens, heads, _ = meshes.local_shape(self.mesh, new, NEW_HEADS)
        return Shape(batch, tokens, heads, groups, size, capacity, self.dtype, window)
