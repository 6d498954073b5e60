"""A head is named arrays and the operations on them. One function over it serves both training and decoding."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from pardec.kernels.mesh import place
from pardec.kernels.operands import Matrix
from pardec.kernels.xla import Kernels

VOCABULARY = "vocabulary"  # the target's id for each output of a head
IMPOSSIBLE = -1e9  # a logit that, unlike -inf, may be multiplied by 0


def is_matrix(name: str, values: Any) -> bool:
    return name.endswith(".weight") and values.ndim == 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """The arrays of a draft head, and operations on them that take any leading axes and work under `jax.vmap`.

    A `HeadDrafter` finds it in `self.head`, and an objective gets it as an argument, so one function serves both
    decoding and training.

    Attributes:
        arrays: The arrays by name. A matrix `NAME.weight` may be packed for the kernels, so use `linear` or `lookup`.
        kernels: The back end that multiplies.
        spelled_sizes: `sizes` as JSON, which can be hashed.
        base_embedding: The target's embedding, for a head without its own.
        base_logits: The target's LM head, for a head without its own.

    Example:
        >>> arrays = {"output.weight": np.eye(2, 3), "vocabulary": np.array([7, 4])}
        >>> head = pardec.Head.of(arrays, {"width": 3}, Kernels())
        >>> logits = head.logits(jnp.array([1.0, 2.0, 3.0]))
        >>> logits.tolist(), int(head.vocabulary[logits.argmax()])
        ([1.0, 2.0], 4)
    """

    arrays: dict[str, Any]
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    spelled_sizes: str = dataclasses.field(metadata={"static": True})
    base_embedding: Partial | None = None
    base_logits: Partial | None = None

    @classmethod
    def of(cls, arrays: Mapping[str, Any], sizes: Mapping[str, Any], kernels: Kernels) -> Self:
        """Puts a head's arrays on the devices.

        Args:
            arrays: The arrays by name.
            sizes: The head's `sizes`, as values that JSON can hold.
            kernels: The back end, which chooses the format of the matrices.

        Returns:
            The head, without the target's embedding and LM head; see `over`.
        """

        def placed(name: str, values: Any) -> Any:
            if is_matrix(name, values):
                return kernels.pack(values)
            return place(kernels.mesh, values, np.int32 if np.issubdtype(values.dtype, np.integer) else np.float32)

        spelled = json.dumps(dict(sizes), sort_keys=True)
        return cls({name: placed(name, values) for name, values in arrays.items()}, kernels, spelled)

    def over(self, embed: Callable[[Array], Array], logits: Partial | None = None) -> Self:
        """Returns the head with the target's embedding and LM head, which a head may share and not store."""
        embed = embed if isinstance(embed, Partial) else Partial(embed)
        return dataclasses.replace(self, base_embedding=embed, base_logits=logits)

    @functools.cached_property
    def sizes(self) -> dict[str, Any]:
        """The sizes and switches that were stored with the head, such as its hidden size, `width`."""
        return json.loads(self.spelled_sizes)

    @property
    def vocabulary(self) -> Int[Array, " W"]:
        """The target's id for each of its logits. A head may keep only the tokens most frequent in its data."""
        return self.arrays[VOCABULARY]

    @property
    def epsilon(self) -> float:
        """What its norms add to the variance."""
        return self.sizes.get("epsilon", 1e-6)

    def has(self, name: str) -> bool:
        """Returns whether it has the array `NAME.weight`."""
        return f"{name}.weight" in self.arrays

    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows E"]:
        """Returns the tokens' embeddings, from the head's own table, `embedding`, or else the target's."""
        if self.has("embedding"):
            return self.lookup("embedding", tokens)
        assert self.base_embedding is not None
        return self._by_id(self.base_embedding, tokens)

    def logits(self, hidden: Float[Array, "*rows E"]) -> Float[Array, "*rows W"]:
        """Returns the draft logits over `vocabulary`, from the head's own LM head, `output`, or else the target's."""
        if self.has("output"):
            return self.linear("output", hidden)
        assert self.base_logits is not None
        return row_wise(self.kernels, self.base_logits, hidden)

    def widened(self, logits: Float[Array, "*rows W"], vocab_size: int) -> Float[Array, "*rows V"]:
        """Spreads draft logits over the target's vocabulary.

        Args:
            logits: The logits over `vocabulary`.
            vocab_size: The size of the target's vocabulary.

        Returns:
            The logits by the target's ids, with `IMPOSSIBLE` for the tokens that the head lacks.
        """
        return jnp.full((*logits.shape[:-1], vocab_size), IMPOSSIBLE).at[..., self.vocabulary].set(logits)

    def lookup(self, name: str, ids: Int[Array, "*rows"]) -> Float[Array, "*rows inputs"]:
        """Returns the rows `ids` of the matrix `NAME.weight`."""
        return self._by_id(Partial(self.kernels.lookup, self.arrays[f"{name}.weight"]), ids)

    def linear(self, name: str, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        """Applies a linear layer.

        Args:
            name: Names the arrays `NAME.weight`, of shape [outputs, inputs], and `NAME.bias`, which may be absent.
            x: The inputs.

        Returns:
            `x @ weight.T + bias`, in float32.
        """
        weight = self.arrays[f"{name}.weight"]
        if weight.shape[1] != x.shape[-1]:
            raise ValueError(f"The head's {name}.weight does not take {x.shape[-1]} inputs.")
        return multiply_rows(self.kernels, x, Matrix(weight, self.arrays.get(f"{name}.bias"), weight.shape[0]))

    def norm(self, name: str | None, x: Float[Array, "*rows E"]) -> Float[Array, "*rows E"]:
        """Applies RMSNorm over the last axis.

        Args:
            name: Names the scale, `NAME.weight`. With None there is no scale.
            x: The inputs.

        Returns:
            `x / sqrt(mean(x ** 2) + epsilon) * scale`.
        """
        scale = jnp.ones(()) if name is None else self.arrays[f"{name}.weight"]
        return Kernels().normalize(x, scale, None, epsilon=self.epsilon, offset=0, center=False)

    def _by_id(self, look_up: Partial, ids: Array) -> Array:
        of_column = Partial(lambda look_up, ids: look_up(ids[..., 0]), look_up)
        return row_wise(self.kernels, of_column, jnp.asarray(ids)[..., None])


def multiply_rows(kernels: Kernels, x: Float[Array, "*rows inputs"], matrix: Matrix) -> Float[Array, "*rows outputs"]:
    """Acts like `Kernels.linear`, but takes any leading axes and works under `vmap`."""

    def multiply(weight: Any, bias: Array | None, rows: Array) -> Array:
        return kernels.linear(rows, [Matrix(weight, bias, matrix.outputs)], jnp.ones(rows.shape[:2], bool))[0]

    return row_wise(kernels, Partial(multiply, matrix.weight, matrix.bias), x.astype(jnp.float32))


def row_wise(kernels: Kernels, function: Partial, x: Array) -> Array:
    """Applies a function of arrays [N, 1, inputs] to one with any leading axes, also under `vmap`.

    The function holds its weights as arguments, since within a loop a batching rule cannot close over them.
    """

    def flat(function: Partial, x: Array) -> Array:
        return function(x.reshape(-1, 1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    if type(kernels) is Kernels:
        return flat(function, x)
    # A drafter runs under vmap, for which custom calls have no rule. To them its axis is just more rows.
    mapped = jax.custom_batching.custom_vmap(flat)
    mapped.def_vmap(lambda _, batched, function, x: (mapped(function, x), batched[1]))
    return mapped(function, x)
