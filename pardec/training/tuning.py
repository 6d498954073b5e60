"""A model being tuned: which of its arrays are learnt, and how they go back into a checkpoint."""

import dataclasses
import functools
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from safetensors.numpy import load_file, save

from pardec.kernels.mesh import place, to_host
from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.hub import SMALL_FILES
from pardec.models.masking import FIELD, Masking
from pardec.models.transformer import Transformer, split_of
from pardec.system.storage import write_whole
from pardec.training.stacked import LAYERS, StackedTransformer


@dataclasses.dataclass(frozen=True)
class TunedModel:
    checkpoint: Checkpoint
    kernels: Kernels
    rank: int | None  # of LoRA; None tunes every weight
    remat: bool

    @functools.cached_property
    def config(self) -> ModelConfig:
        return self.checkpoint.stored_config()

    def load(self, rng: np.random.Generator) -> tuple[dict[str, Array], dict[str, Array]]:
        """What is learnt, in float32, and what stays."""
        updates: dict[str, Array] = {}
        arrays, mesh, depth = {}, self.kernels.mesh, len(self.config.layers)
        for module, tensor, shape, is_stacked in self._tensors():
            read = functools.partial(self.checkpoint.weights, module, tensor, shape)
            values = np.stack(list(map(read, range(depth)))) if is_stacked else read()
            dtype = jnp.dtype(self.kernels.dtype if self.rank and len(shape) == 2 else "float32")
            split = (None,) * is_stacked + tuple(split_of(module)) if len(shape) == 2 else ()
            arrays[f"{LAYERS * is_stacked}{module}.{tensor}"] = place(mesh, values, dtype, split)
            if self.rank and is_stacked and len(shape) == 2:
                a, b = (
                    rng.normal(0, shape[1] ** -0.5, (depth, self.rank, shape[1])),
                    np.zeros((depth, shape[0], self.rank)),
                )
                updates |= {f"{LAYERS}{module}.{name}": place(mesh, x, np.float32) for name, x in (("a", a), ("b", b))}
        return (updates, arrays) if self.rank else (arrays, {})

    def build(self, arrays: Mapping[str, Array]) -> Transformer:
        return StackedTransformer.of(self.config, self.kernels, arrays, self.remat)

    def export(self, learnt: Mapping[str, Array], folder: Path, masking: Masking) -> None:
        """The base model's files with the tuned values in them, in the types that they had."""
        checkpoint, staging = self.checkpoint, folder if folder.exists() else folder.with_suffix(".part")
        learnt = to_host(dict(learnt))
        twin = self.config.tied_embeddings and checkpoint.stored_as(f"{checkpoint.family.modules['head'].name}.weight")
        for path in sorted(set(checkpoint.locations.values())):
            tensors = {name: np.array(values) for name, values in load_file(path).items()}
            for module, tensor, layer, target in self._views(tensors):
                name = f"{LAYERS * (layer is not None)}{module}"
                if not self.rank:
                    target[...] = learnt[f"{name}.{tensor}"][... if layer is None else layer]
                elif tensor == "weight" and f"{name}.a" in learnt:
                    target[...] = target.astype(np.float32) + learnt[f"{name}.b"][layer] @ learnt[f"{name}.a"][layer]
            if twin and twin in tensors and not self.rank:
                tensors[twin][...] = learnt["embedding.weight"]
            write_whole(staging / path.name, save(tensors, {"format": "pt"}))
        for path in (path for pattern in SMALL_FILES for path in checkpoint.files.folder.glob(pattern)):
            content = path.read_bytes()
            if path.name == "config.json" and masking != checkpoint.masking:
                content = f"{json.dumps(json.loads(content) | {FIELD: masking.stored()}, indent=2)}\n".encode()
            write_whole(staging / path.name, content)
        if staging != folder:
            shutil.move(staging, folder)

    def _tensors(self) -> list[tuple[str, str, tuple[int, ...], bool]]:
        """Module, tensor, shape, and whether every layer has one: whatever the transformer asks for."""
        asked = []

        def note(module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> Any:
            asked.append((module, tensor, shape, layer is not None))
            return jax.ShapeDtypeStruct(shape, np.float32)

        Transformer.read(dataclasses.replace(self.config, layers=self.config.layers[:1]), self.kernels, note)
        return asked

    def _views(self, stored: dict[str, np.ndarray]) -> Iterator[tuple[str, str, int | None, np.ndarray]]:
        """Of the tensors in one file, as the transformer takes them."""
        for module, tensor, _, is_stacked in self._tensors():
            _, transposed, (part, parts) = self.checkpoint.family.modules[module]
            for layer in range(len(self.config.layers)) if is_stacked else [None]:
                if (values := stored.get(self.checkpoint.name_of(module, tensor, layer))) is not None:
                    yield module, tensor, layer, np.split(values.T if transposed else values, parts)[part]
