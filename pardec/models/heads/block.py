"""A decoder block for a head of one's own, with a KV cache of constant size."""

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
    """The KV cache of a `HeadBlock` for one row, which holds its latest 512 positions. `HeadBlock.empty` makes one.

    Attributes:
        keys: The keys, after RoPE. A position's slot is its remainder by the number of slots.
        values: The values.
        positions: The position that each slot holds, or -1 if it is empty.
    """

    keys: Float[Array, "S G D"]
    values: Float[Array, "S G D"]
    positions: Int[Array, " S"]


@dataclasses.dataclass(frozen=True)
class HeadBlock:
    """A Llama block with a sliding window, over the arrays that `training.BlockObjective.new_block` made.

    A token sees itself, and the valid tokens at its own position and the 511 before it. The methods take one row and
    work under `jax.vmap`, and the same calls serve training and decoding.

    Attributes:
        head: The head that holds the arrays.
        prefix: The prefix that was given to `new_block`.

    Example:
        >>> block = pardec.HeadBlock(head, "layer.")
        >>> states, window = block(seen.hidden, seen.positions, final, block.empty())
    """

    head: Head
    prefix: str = ""

    def empty(self, slots: int = WINDOW) -> Window:
        """Returns the `Window` of a new row."""
        zeros = jnp.zeros((slots, self.head.sizes["kv_heads"], self.head.sizes["head_size"]))
        return Window(zeros, zeros, jnp.full(slots, -1))

    def __call__(
        self, x: Float[Array, "T E"], positions: Int[Array, " T"], valid: ArrayLike = True, window: Window | None = None
    ) -> tuple[Float[Array, "T E"], Window]:
        """Runs self-attention and the MLP, each with its norm and its residual connection.

        Args:
            x: The residual stream.
            positions: The position of each token.
            valid: Marks the tokens that others may see, and that enter the window.
            window: The earlier tokens. Without one there are none, and none are kept.

        Returns:
            The new residual stream, and the window with the valid tokens in it.
        """
        attended, window = self.attend(self._norm("attention_norm", x), positions, valid, window)
        x += attended
        return x + self.mlp(self._norm("mlp_norm", x)), window

    def attend(
        self, x: Float[Array, "T E"], positions: Int[Array, " T"], valid: ArrayLike = True, window: Window | None = None
    ) -> tuple[Float[Array, "T E"], Window]:
        """Runs self-attention alone, without its norm and its residual connection.

        Args:
            x: The normed inputs.
            positions: The position of each token.
            valid: Marks the tokens that others may see, and that enter the window.
            window: The earlier tokens. Without one there are none, and none are kept.

        Returns:
            What attention adds to the residual stream, and the window with the valid tokens in it.
        """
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
        """Attends to given keys and values, such as those of the target's KV cache.

        Args:
            x: The normed inputs, from which the queries are projected.
            positions: The position of each query, for RoPE.
            keys: The keys, after RoPE.
            values: The values.
            sees: Marks the keys that each query attends to. One that sees none attends to zeros.

        Returns:
            What attention adds to the residual stream.
        """
        _, groups, size = keys.shape
        queries = self._rotated(self._heads("query", x), positions).reshape(len(x), groups, -1, size)
        scores = product("tgqd,sgd->gqts", queries * size**-0.5, keys.astype(jnp.float32))
        weights = jax.nn.softmax(jnp.where(sees, scores, -1e30)) * sees
        attended = product("gqts,sgd->tgqd", weights, values.astype(jnp.float32))
        return self._linear("attention_output", attended.reshape(len(x), -1))

    def mlp(self, x: Float[Array, "*rows E"]) -> Float[Array, "*rows outputs"]:
        """Returns what the gated MLP adds to the residual stream, for normed inputs."""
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
