"""A head is named arrays and the operations on them. One function over it serves both training and decoding."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from pardec.kernels.mesh import place
from pardec.kernels.operands import Matrix
from pardec.kernels.xla import Kernels

VOCABULARY = "vocabulary"  # the base model's id for each output of a head


def is_matrix(name: str, values: Any) -> bool:
    return name.endswith(".weight") and values.ndim == 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """The arrays of a draft head, and operations on them that take any leading axes."""

    arrays: dict[str, Any]  # a matrix is in the kernels' format
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    spelled_sizes: str = dataclasses.field(metadata={"static": True})
    base_embedding: Callable[[Array], Array] | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, arrays: Mapping[str, Any], sizes: Mapping[str, Any], kernels: Kernels) -> Self:
        def placed(name: str, values: Any) -> Any:
            if is_matrix(name, values):
                return kernels.pack(values)
            return place(kernels.mesh, values, np.int32 if np.issubdtype(values.dtype, np.integer) else np.float32)

        spelled = json.dumps(dict(sizes), sort_keys=True)
        return cls({name: placed(name, values) for name, values in arrays.items()}, kernels, spelled)

    def over(self, embed: Callable[[Array], Array]) -> Self:
        """Returns the head with the base model's embedding, which a head shares and does not store."""
        return dataclasses.replace(self, base_embedding=embed)

    @functools.cached_property
    def sizes(self) -> dict[str, Any]:
        """The base model's hidden size as `width`, and what the objective that trained this head says of it."""
        return json.loads(self.spelled_sizes)

    @property
    def vocabulary(self) -> Int[Array, " W"]:
        """A head has only W outputs, for the tokens most frequent in its data (VocabTrim, arXiv 2506.22694)."""
        return self.arrays[VOCABULARY]

    def embed(self, tokens: Int[Array, "*rows"]) -> Float[Array, "*rows E"]:
        """Returns the tokens' embeddings, from the head's own table or else the base model's."""

        def look_up(ids: Array) -> Array:
            if "embedding.weight" in self.arrays:
                return self.kernels.lookup(self.arrays["embedding.weight"], ids)
            assert self.base_embedding is not None
            return self.base_embedding(ids)

        return _row_wise(self.kernels, lambda ids: look_up(ids[..., 0]), jnp.asarray(tokens)[..., None])

    def linear(self, name: str, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        """Applies the arrays `NAME.weight`, of shape [outputs, inputs], and `NAME.bias` if there is one."""
        weight = self.arrays[f"{name}.weight"]
        if weight.shape[1] != x.shape[-1]:
            raise ValueError(f"The head's {name}.weight does not take {x.shape[-1]} inputs.")
        return multiply_rows(self.kernels, x, Matrix(weight, self.arrays.get(f"{name}.bias"), weight.shape[0]))

    def norm(self, name: str | None, x: Float[Array, "*rows E"]) -> Float[Array, "*rows E"]:
        """Applies RMSNorm, with the array `NAME.weight` as its scale if a name is given."""
        scale = jnp.ones(()) if name is None else self.arrays[f"{name}.weight"]
        return Kernels().normalize(x, scale, None, epsilon=self.sizes.get("epsilon", 1e-6), offset=0, center=False)


def multiply_rows(kernels: Kernels, x: Float[Array, "*rows inputs"], matrix: Matrix) -> Float[Array, "*rows outputs"]:
    """Acts like `Kernels.linear`, but takes any leading axes and works under `vmap`."""

    def multiply(rows: Array) -> Array:
        return kernels.linear(rows, [matrix], jnp.ones(rows.shape[:2], bool))[0]

    return _row_wise(kernels, multiply, x.astype(jnp.float32))


def _row_wise(kernels: Kernels, function: Callable[[Array], Array], x: Array) -> Array:
    def flat(x: Array) -> Array:
        return function(x.reshape(-1, 1, x.shape[-1])).reshape(*x.shape[:-1], -1)

    if type(kernels) is Kernels:
        return flat(x)
    # A drafter runs under vmap, for which custom calls have no rule. To them its axis is just more rows.
    mapped = jax.custom_batching.custom_vmap(flat)
    mapped.def_vmap(lambda _, batched, x: (mapped(x), batched[0]))
    return mapped(x)
