"""The formats of a weight matrix. The format is the weight's type, so that no kernel infers it from a shape.

A plain array of shape [outputs, inputs] is a weight too, and the only one that has a gradient.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pardec.kernels import blocks, quantization


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formatted:
    """A matrix in a format of its own, or a stack of them with one for each layer.

    A stack is never sliced, which would copy a matrix: `at_layer` only notes the index for the kernel.
    """

    shape: tuple[int, int] = _static()  # the outputs and inputs of one matrix
    layer: Int[Array, ""] | None = None

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        """Selects one matrix of a stack."""
        return dataclasses.replace(self, layer=layer)

    def plain(self) -> Float[Array, "*layers outputs inputs"]:
        """Returns the values as a plain array: those of the selected layer, or else all."""
        raise TypeError(f"A {type(self).__name__} weight can only be multiplied, by the kernels that made it.")


Weight = Float[Array, "outputs inputs"] | Formatted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Packed(Formatted):
    """The checkpoint's own values, in the panels of outputs that `cpu/linear.h` reads."""

    panels: Float[Array, "*layers panels padded_inputs panel"]

    def plain(self) -> Float[Array, "*layers outputs inputs"]:
        panels = self.panels if self.layer is None else self.panels[self.layer]
        rows = panels.swapaxes(-1, -2).reshape(*panels.shape[:-3], -1, panels.shape[-2])
        return rows[..., : self.shape[0], : self.shape[1]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantized(Formatted):
    """Codes of 4 or 8 bits with their scales, as `quantization.py` lays them out."""

    codes: Int[Array, "*layers outputs groups bytes"]
    bits: int = _static()

    def plain(self) -> Float[Array, "*layers outputs inputs"]:
        codes = self.codes if self.layer is None else self.codes[self.layer]
        return quantization.dequantize(codes, self.bits)[..., : self.shape[1]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedQuantized(Formatted):
    """Codes of 4 or 8 bits with their scales, in the panels that `cpu/quantized.h` reads."""

    codes: Int[Array, "*layers panels groups bytes"]
    bits: int = _static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Blocks(Formatted):
    """GGUF's blocks of one kind, as the file has them."""

    codes: Int[Array, "*layers outputs blocks bytes"]
    kind: str = _static()

    def plain(self) -> Float[Array, "*layers outputs inputs"]:
        return blocks.decode(self.codes if self.layer is None else self.codes[self.layer], self.kind)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedBlocks(Formatted):
    """GGUF's blocks of one kind, in the panels that `cpu/quantized.h` or `cpu/blocks.h` reads."""

    codes: Int[Array, "*layers panels blocks bytes"]
    kind: str = _static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedPrecision(Formatted):
    """A stack whose layers from `boundary` on have another format than those before."""

    lower: Formatted
    upper: Formatted
    boundary: int = _static()
    places: tuple[int, ...] = _static(default=())  # where each of the model's layers lies in the stack
    reorders: bool = _static(default=False)  # whether `at_layer` looks a layer up in `places`, or is given its place

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return super().at_layer(jnp.array(self.places)[layer] if self.reorders else layer)


def is_formatted(value: Any) -> bool:
    return isinstance(value, Formatted)


def is_quantized(value: Any) -> bool:
    return isinstance(value, Formatted) and not isinstance(value, Packed)


def plain(weight: Weight) -> Float[Array, "*layers outputs inputs"]:
    """Returns a weight of any format as a plain array."""
    return weight.plain() if isinstance(weight, Formatted) else jnp.asarray(weight)


def rows(weight: Weight, start: Int[Array, ""], count: int) -> Float[Array, "count inputs"]:
    """Returns some outputs' weights as a plain array, and decodes no others."""
    if not isinstance(weight, Quantized):
        return jax.lax.dynamic_slice_in_dim(plain(weight), start, count)
    codes = weight.codes if weight.layer is None else weight.codes[weight.layer]
    return dataclasses.replace(weight, codes=jax.lax.dynamic_slice_in_dim(codes, start, count), layer=None).plain()
