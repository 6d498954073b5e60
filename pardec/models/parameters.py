"""Lists the parameters of a transformer, reads them tensor by tensor, and quantizes them."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from flax import traverse_util

from pardec.errors import UsageError
from pardec.kernels.blocks import StoredBlocks
from pardec.kernels.formats import Formatted, MixedPrecision, Weight, is_formatted
from pardec.kernels.mesh import MODEL, Axes, place
from pardec.kernels.xla import Kernels, stack_layers
from pardec.models.transformer import Transformer

Params = dict[str, Any]


class Weights(Protocol):
    """Yields a module's `weight` or `bias`. Matrices are [outputs, inputs]."""

    def __call__(self, module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> np.ndarray: ...


class Parameter(NamedTuple):
    """One leaf of the parameter tree."""

    path: tuple[str, ...]  # such as ("layers", "mixer", "query", "weight")
    shape: tuple[int, ...]  # in one layer
    layers: range | None  # along its leading axis, if it is stacked

    @property
    def in_encoder(self) -> bool:
        return self.path[0] == "encoder"

    @property
    def module(self) -> str:
        return f"encoder.{self.path[-2]}" if self.in_encoder else self.path[-2]

    @property
    def tensor(self) -> str:
        return self.path[-1]

    @property
    def is_matrix(self) -> bool:
        """Whether it is the weight of a `Linear`, which may take any format."""
        return self.tensor == "weight" and len(self.shape) == 2

    @property
    def split(self) -> Axes:
        """The axes of one layer's array over a mesh."""
        if not self.is_matrix:
            return ()
        # As in Megatron, a matrix that adds to the residual stream is split by its inputs, so that a block sums once.
        return (None, MODEL) if self.path[-2] in ("attention_output", "cross_output", "down") else (MODEL,)


def list_parameters(module: Transformer) -> tuple[Parameter, ...]:
    """Returns the parameters that `module.init` would make, without making them."""
    return _list_parameters(Transformer(module.config, scan_layers=module.scan_layers))


@functools.cache
def _list_parameters(module: Transformer) -> tuple[Parameter, ...]:
    key = jax.eval_shape(lambda: jax.random.key(0))
    shapes = jax.eval_shape(module.init, key, np.zeros((1, 1), np.int32))["params"]
    return tuple(_parameter(path, leaf.shape) for path, leaf in traverse_util.flatten_dict(shapes).items())


def _parameter(path: tuple[str, ...], shape: tuple[int, ...]) -> Parameter:
    """A stack's name says at which layer it starts; see `Transformer.stacks`."""
    stack = next(filter(None, (re.fullmatch(r"layers(?:_(\d+))?", name) for name in path)), None)
    if stack is None:
        return Parameter(path, shape, None)
    first = int(stack[1] or 0)
    return Parameter(path, shape[1:], range(first, first + shape[0]))


def check_params(module: Transformer, params: Params) -> None:
    """Refuses a tree that lacks one of the module's parameters, or has it in another shape."""
    flat = traverse_util.flatten_dict(dict(params)) if isinstance(params, Mapping) else {}
    for parameter in list_parameters(module):
        name = "/".join(parameter.path)
        if (value := flat.get(parameter.path)) is None:
            raise UsageError(f"The parameters lack {name}. Give this model's own, such as `model.init(...)['params']`.")
        stacked = () if parameter.layers is None or is_formatted(value) else (len(parameter.layers),)
        if value.shape != (shape := (*stacked, *parameter.shape)):
            raise UsageError(f"The parameter {name} has shape {list(value.shape)}. This model needs {list(shape)}.")


def read_params(module: Transformer, weights: Weights, bits: int | None = None) -> Params:
    """Reads every parameter onto the devices, with the matrices in the format of the module's kernels."""
    kernels = module.kernels

    def read(parameter: Parameter) -> Any:
        layers = parameter.layers

        def of_layer(index: int) -> np.ndarray:
            layer = None if layers is None else layers[index]
            return weights(parameter.module, parameter.tensor, parameter.shape, layer)

        if not parameter.is_matrix:
            array = of_layer(0) if layers is None else stack_layers(of_layer, len(layers))
            return place(kernels.mesh, array, np.float32)
        if layers is not None:
            stack = _packed_stack(kernels, of_layer, len(layers), parameter.split)
            return _quantize_layers(module, parameter, stack, bits) if bits else stack
        if isinstance(values := of_layer(0), StoredBlocks):
            is_table = parameter.module == "embedding"
            return (Kernels.pack_blocks if is_table else type(kernels).pack_blocks)(kernels, values, parameter.split)
        matrix = kernels.pack(values, parameter.split)
        return _quantize(kernels, matrix, 8) if bits and parameter.module == "head" else matrix

    # The embedding table comes before the layers, so that its unpacked copy does not add to the peak memory.
    return traverse_util.unflatten_dict({parameter.path: read(parameter) for parameter in list_parameters(module)})


def quantize_params(module: Transformer, params: Params, bits: int) -> Params:
    """Quantizes the layers and the LM head, which gets a weight of its own. The embedding table is shared.

    The last layer has 8 bits, since no later one evens out its errors.
    """
    flat = traverse_util.flatten_dict(params)
    for parameter in list_parameters(module):
        if parameter.is_matrix and parameter.layers is not None:
            flat[parameter.path] = _quantize_layers(module, parameter, flat[parameter.path], bits)
    head = flat["embedding" if module.config.tied_embeddings else "head", "weight"]
    flat["head", "weight"] = _quantize(module.kernels, head, bits)
    if ("head_dense", "weight") in flat:
        flat["head_dense", "weight"] = _quantize(module.kernels, flat["head_dense", "weight"], bits)
    if bits < 8:  # too coarse to rank the top-k logits, which `Network.rounding_errors` therefore computes again
        flat["exact_head", "weight"] = head
    return traverse_util.unflatten_dict(flat)


def _packed_stack(kernels: Kernels, read: Callable[[int], Any], layers: int, split: Axes) -> Weight:
    """A GGUF file may give a matrix other kinds of blocks in some layers. Those of each kind become one stack."""
    if not isinstance(first := read(0), StoredBlocks):
        return kernels.pack_stack(lambda layer: read(layer) if layer else first, layers, split)
    stored = [first, *map(read, range(1, layers))]
    order = sorted(range(layers), key=lambda layer: stored[layer].kind)

    def joined(rest: list[StoredBlocks], places: tuple[int, ...]) -> Formatted:
        own = [each.data for each in rest if each.kind == rest[0].kind]
        lower = kernels.pack_blocks(StoredBlocks(np.stack(own), rest[0].kind), (None, *split))
        if len(own) == len(rest):
            return lower
        upper = joined(rest[len(own) :], places)
        is_outermost = len(rest) == layers
        return MixedPrecision(
            lower=lower, upper=upper, boundary=len(own), places=places, reorders=is_outermost, shape=lower.shape
        )

    return joined([stored[layer] for layer in order], tuple(map(order.index, range(layers))))


def _quantize_layers(module: Transformer, parameter: Parameter, stack: Weight, bits: int) -> Weight:
    """A router stays as it is, since it is small and its near ties choose other experts.

    So does an encoder, whose one pass over many positions would be no faster.
    """
    assert parameter.layers is not None
    if parameter.module == "router" or parameter.in_encoder:
        return stack
    count = len(parameter.layers)
    is_last = len(module.config.layers) - 1 in parameter.layers
    return _quantize_stack(module.kernels, stack, bits, count - (is_last and bits < 8), count)


def _quantize_stack(kernels: Kernels, stack: Weight, bits: int, boundary: int, count: int) -> Weight:
    """The layers before `boundary` get `bits`, and the others 8."""
    if boundary in (0, count):
        return _quantize(kernels, stack, bits if boundary else 8, range(count))
    lower = _quantize(kernels, stack, bits, range(boundary))
    upper = _quantize(kernels, stack, 8, range(boundary, count))
    return MixedPrecision(lower=lower, upper=upper, boundary=boundary, shape=lower.shape)


def _quantize(kernels: Kernels, weight: Weight, bits: int, layers: range | None = None) -> Any:
    quantize = functools.partial(kernels.quantize, bits=bits, layers=layers)
    return jax.eval_shape(quantize, weight) if isinstance(weight, jax.ShapeDtypeStruct) else quantize(weight)
