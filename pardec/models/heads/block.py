"""A decoder block for a head of one's own, with a KV cache of constant size. All of it is for one row."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from pardec.kernels.products import product
from pardec.kernels.xla import Kernels
from pardec.models.heads.head import Head
from pardec.models.heads.layer import HeadLayer

WINDOW = 512


class Window(NamedTuple):
    """The keys and values of a `HeadBlock`'s latest 512 positions."""

    keys: Float[Array, "S G D"]
    values: Float[Array, "S G D"]
    positions: Int[Array, " S"]  # -1 in an empty slot


@dataclasses.dataclass(frozen=True)
class HeadBlock:
    """The arrays that `training.BlockObjective.new_block` made under a prefix: Llama's block, with a sliding window.

    A position sees itself, and the valid ones that are not later than it. So equal positions see each other.
    The methods work under `jax.vmap`, and the same calls serve training and decoding.

    Example:
        >>> block = pardec.HeadBlock(head, "layer.")
        >>> states, window = block(seen.hidden, seen.positions, final, block.empty())
    """

    head: Head
    prefix: str = ""

    def empty(self, slots: int = WINDOW) -> Window:
        """Returns the KV cache of a new row."""
        zeros = jnp.zeros((slots, self.head.sizes["kv_heads"], self.head.sizes["head_size"]))
        return Window(zeros, zeros, jnp.full(slots, -1))

    def __call__(
        self, x: Float[Array, "T E"], positions: Int[Array, " T"], valid: ArrayLike = True, window: Window | None = None
    ) -> tuple[Float[Array, "T E"], Window]:
        """Runs attention and MLP, each with its norm and its residual connection."""
        attended, window = self.attend(self._norm("attention_norm", x), positions, valid, window)
        x += attended
        return x + self.mlp(self._norm("mlp_norm", x)), window

    def attend(
        self, x: Float[Array, "T E"], positions: Int[Array, " T"], valid: ArrayLike = True, window: Window | None = None
    ) -> tuple[Float[Array, "T E"], Window]:
        """Returns what self-attention adds for normed inputs, and the window with the valid positions in it."""
        window = self.empty(0) if window is None else window
        keys = self._rotated(self._heads("key", x), positions)
        new = Window(keys, self._heads("value", x), jnp.where(jnp.asarray(valid), positions, -1))
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), window, new)
        age = positions[:, None] - both.positions
        size = len(window.positions)
        is_own = jnp.eye(len(x), len(both.positions), size, bool)
        sees = is_own | ((both.positions >= 0) & (age >= 0) & (age < WINDOW))
        if size:
            slots = jnp.where(new.positions >= 0, positions % size, size)
            window = jax.tree.map(lambda old, own: old.at[slots].set(own, mode="drop"), window, new)
        return self.attend_to(x, positions, both.keys, both.values, sees), window

    def attend_to(
        self,
        x: Float[Array, "T E"],
        positions: Int[Array, " T"],
        keys: Float[Array, "S G D"],
        values: Float[Array, "S G D"],
        sees: Bool[Array, "T S"],
    ) -> Float[Array, "T E"]:
        """Returns what attention to given keys and values adds, such as the target's. Seeing none adds nothing."""
        _, groups, size = keys.shape
        queries = self._rotated(self._heads("query", x), positions).reshape(len(x), groups, -1, size)
        scores = product("tgqd,sgd->gqts", queries * size**-0.5, keys.astype(jnp.float32))
        weights = jax.nn.softmax(jnp.where(sees, scores, -1e30)) * sees
        attended = product("gqts,sgd->tgqd", weights, values.astype(jnp.float32))
        return self._linear("attention_output", attended.reshape(len(x), -1))

    def mlp(self, x: Float[Array, "*rows E"]) -> Float[Array, "*rows outputs"]:
        """Returns what the gated MLP adds for normed inputs."""
        return self._layer.mlp(x)

    @property
    def _layer(self) -> HeadLayer:
        return HeadLayer(self.head, self.head.sizes, self.prefix)

    def _heads(self, name: str, x: Array) -> Float[Array, "T heads D"]:
        return self._linear(name, x).reshape(len(x), -1, self.head.sizes["head_size"])

    def _rotated(self, x: Float[Array, "T heads D"], positions: Array) -> Array:
        return Kernels().rotate(x[None], *self._layer.rope.rotation(positions[None]))[0]

    def _linear(self, name: str, x: Array) -> Array:
        return self.head.linear(self.prefix + name, x)

    def _norm(self, name: str, x: Array) -> Array:
        return self.head.norm(self.prefix + name, x)
