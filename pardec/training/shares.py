"""How several hosts divide the work on the examples. With one host, its share is everything."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool

from pardec.kernels.mesh import DATA, MODEL, place, sharding
from pardec.runtime.language_model import LanguageModel

BY_PART_AND_ROW = (None, DATA)


class Preparer(NamedTuple):
    """The model that completes examples on this host, and which of every `groups` batches it takes."""

    model: LanguageModel
    group: int = 0
    groups: int = 1
    writes: bool = True


def preparer_of(base: LanguageModel) -> Preparer:
    """Returns this host's share. It works alone, unless the weights span hosts: then all work on every batch."""
    mesh = base.kernels.mesh
    checkpoint = base.checkpoint
    if mesh is None or checkpoint is None or jax.process_count() == 1:
        return Preparer(base)
    if mesh.local_mesh.shape[MODEL] < mesh.shape[MODEL]:
        return Preparer(base, writes=jax.process_index() == 0)
    kernels = dataclasses.replace(base.kernels, mesh=mesh.local_mesh)
    local = LanguageModel(
        lambda: checkpoint.load(kernels),
        base.tokenizer,
        vocab_size=base.vocab_size,
        context=base.context,
        end_tokens=base.end_tokens,
        kernels=kernels,
        masking=base.masking,
        checkpoint=checkpoint,
    )
    return Preparer(local, jax.process_index(), jax.process_count())


def in_parts(mesh: Mesh | None, batch: Any, parts: int) -> Any:
    """Divides a batch for gradient accumulation, and gives each of this host's devices its rows of every part."""

    def divided(values: Any) -> Any:
        values = np.asarray(values)[None] if parts == 1 else np.stack(np.split(values, parts))
        return place(mesh, values, jax.dtypes.canonicalize_dtype(values.dtype), BY_PART_AND_ROW)

    return jax.tree.map(divided, batch)


def own_rows(mesh: Mesh | None, size: int, parts: int) -> Bool[np.ndarray, " size"]:
    """Returns which rows of a batch `in_parts` reads on this host."""
    is_own = np.full((parts, size // parts), mesh is None)
    if mesh is not None:
        layout = sharding(mesh, is_own.shape, BY_PART_AND_ROW)
        for index in layout.addressable_devices_indices_map(is_own.shape).values():
            is_own[index] = True
    return is_own.ravel()
