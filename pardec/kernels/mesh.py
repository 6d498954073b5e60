"""Lays arrays out over devices: rows along the axis `data`, heads and weights along `model`.

Without a mesh, every function here leaves things as they are.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from pardec.errors import UsageError

DATA = "data"
MODEL = "model"
AXES = (DATA, MODEL)
Axes = Sequence[str | None]  # along which each of an array's first axes is split

BY_ROW = (DATA,)
NEW_HEADS = (DATA, None, MODEL)  # of [B, T, H, D]
STACKED_HEADS = (None, DATA, None, MODEL)  # of [L, B, T, G, D]
CACHED_HEADS = (None, DATA, MODEL)  # of [L, B, G, S, D]


def make_mesh(text: str | None, kv_heads: int, devices: Sequence[jax.Device] | None = None) -> Mesh | None:
    """Makes the mesh that `data=N,model=M` describes, where either part may be left out."""
    devices = jax.devices() if devices is None else devices
    hosts = len({device.process_index for device in devices})
    # Every host must take part, which only a mesh of all devices ensures.
    counts = [n for n in range(1, len(devices) + 1) if len(devices) % n == 0 and (hosts == 1 or n == len(devices))]
    fitting = [(n // m, m) for n in reversed(counts) for m in range(1, n + 1) if n % m == 0 and kv_heads % m == 0]
    remedy = f"These fit: {'; '.join(f'data={data},model={model}' for data, model in fitting[:8])}."
    if text is None:
        if hosts > 1:
            raise UsageError(f"{hosts} hosts need a --mesh over their {len(devices)} devices. {remedy}")
        return None
    items = [re.fullmatch(r"\s*(data|model)\s*=\s*([1-9][0-9]*)\s*", item) for item in str(text).split(",")]
    sizes = {item[1]: int(item[2]) for item in items if item}
    if len(sizes) != len(items):
        raise UsageError(f"The mesh {text!r} is not of the form data=N,model=M. {remedy}")
    data, model = (sizes.get(axis, 1) for axis in AXES)
    if kv_heads % model:
        raise UsageError(f"model={model} does not divide the model's {kv_heads} key-value heads. {remedy}")
    if data * model not in counts:
        verb = "divide" if hosts == 1 else "cover"
        raise UsageError(f"A mesh of {data * model} devices does not {verb} the {len(devices)} at hand. {remedy}")
    return jax.make_mesh((data, model), AXES, (AxisType.Auto,) * 2, devices=devices[: data * model])


def describe(mesh: Mesh | None) -> str | None:
    return None if mesh is None else ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())


def padded_batch(mesh: Mesh | None, size: int) -> int:
    return size if mesh is None else size + -size % mesh.shape[DATA]


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
    """Returns the layout of an array. An axis that the mesh does not divide stays whole."""
    split = (axis if axis and size % mesh.shape[axis] == 0 else None for size, axis in zip(shape, axes, strict=False))
    return NamedSharding(mesh, PartitionSpec(*split))


def local_shape(mesh: Mesh | None, array: Array | jax.ShapeDtypeStruct, axes: Axes) -> tuple[int, ...]:
    return array.shape if mesh is None else sharding(mesh, array.shape, axes).shard_shape(array.shape)


def place(mesh: Mesh | None, values: Any, dtype: Any, axes: Axes = ()) -> Any:
    """Sends each device its own shard and no more. A mere description of an array gets the layout alone."""
    layout = None if mesh is None else sharding(mesh, values.shape, axes)
    if isinstance(values, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(values.shape, dtype, sharding=layout)
    if isinstance(values, jax.Array):
        return constrain(mesh, values.astype(dtype), axes)
    if layout is None:
        return jax.device_put(values.astype(dtype, copy=False))
    return jax.make_array_from_callback(values.shape, layout, lambda part: np.asarray(values[part], dtype))


def constrain(mesh: Mesh | None, tree: Any, axes: Axes = ()) -> Any:
    if mesh is None:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, axes)), tree)


def on_shards(mesh: Mesh | None, function: Callable[..., Any], *operands: tuple[Any, Axes], like: int) -> Any:
    """Runs `function` on each device's part of the operands. The result is laid out like operand `like`."""
    arguments = tuple(tree for tree, _ in operands)
    if mesh is None:
        return function(*arguments)

    def spec_of(tree: Any, axes: Axes) -> PartitionSpec:
        leaves = jax.tree.leaves(tree)
        return sharding(mesh, leaves[0].shape, axes).spec if leaves else PartitionSpec()

    specs = tuple(spec_of(*operand) for operand in operands)
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[like], check_vma=False)(*arguments)


def to_host(tree: Any) -> Any:
    """Copies arrays to NumPy, since a view of a buffer would keep the next program from reusing it.

    All hosts must call this together.
    """

    def fetch(array: Any) -> np.ndarray:
        if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
            from jax.experimental.multihost_utils import process_allgather

            return process_allgather(array, tiled=True)
        return np.array(array)

    return jax.tree.map(fetch, tree)


def gathered(leaf: Any) -> Any:
    """Brings an array of a caller's mesh to one device, by way of the host, so that its type forgets the mesh too."""
    if isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding):
        return jax.device_put(np.asarray(leaf), jax.local_devices()[0])
    return leaf
