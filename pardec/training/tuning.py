"""A model being tuned: which of its arrays are learnt, and how they go back into a checkpoint."""

import dataclasses
import functools
import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from flax import traverse_util
from jaxtyping import Array
from ml_collections import ConfigDict
from safetensors.numpy import load_file, save

from pardec.errors import UsageError
from pardec.kernels.mesh import place
from pardec.kernels.xla import Kernels
from pardec.models.checkpoint import Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.hub import SMALL_FILES
from pardec.models.mask_adapter import EMBEDDING, MASK_ADAPTER, AdaptedNetwork, adapter_bytes, tensor_name
from pardec.models.masking import FIELD, Masking
from pardec.models.network import Network
from pardec.models.parameters import Parameter, list_parameters
from pardec.models.transformer import Transformer
from pardec.system.storage import write_whole


def flat_name(parameter: Parameter, tensor: str | None = None) -> str:
    """Returns a parameter's name in the optimiser's tree and in Orbax checkpoints, such as `layers.query.weight`.

    With `tensor`, it names another tensor of the same module: LoRA's factors are `a` and `b`.
    """
    stack = () if parameter.layers is None else parameter.path[:1]
    return ".".join((*stack, parameter.module, tensor or parameter.tensor))


def is_stacked(name: str) -> bool:
    """Says whether the array with that flat name has a leading axis for the layer."""
    return re.match(r"layers(_\d+)?\.", name) is not None


def in_forward_order(checkpoint: Checkpoint, module: Transformer) -> list[Parameter]:
    """Lists the parameters in the order in which initial values are drawn, so that a seed keeps its meaning."""
    order = list(checkpoint.family.modules)
    return sorted(list_parameters(module), key=lambda parameter: order.index(parameter.module))


@dataclasses.dataclass(frozen=True)
class TunedModel:
    """Loads a checkpoint as flat arrays to tune, builds a model from them, and writes them back."""

    checkpoint: Checkpoint
    kernels: Kernels
    rank: int | None  # of LoRA; None tunes every weight
    remat: bool
    masks: int = 0  # with embeddings for that many, LoRA acts on masks alone

    @classmethod
    def of(cls, config: ConfigDict, checkpoint: Checkpoint, kernels: Kernels, masking: Masking) -> Self | None:
        """Returns the config's model, or None if it is frozen. `masking` is its kind after tuning."""
        if config.tuning == "frozen":
            return None
        masks = (masking.block or 1) if masking.shifted else 1
        rank = None if config.tuning == "full" else config.lora_rank
        return cls(checkpoint, kernels, rank, config.remat, masks if config.tuning == "masks" else 0)

    def __post_init__(self) -> None:
        if self.checkpoint.gguf or self.checkpoint.config.has_experts:
            raise UsageError(
                "A GGUF file or a mixture of experts cannot be tuned. Train a head for it, with --config.tuning=frozen."
            )

    @functools.cached_property
    def config(self) -> ModelConfig:
        return self.checkpoint.stored_config()

    @functools.cached_property
    def module(self) -> Transformer:
        return Transformer(self.config, self.kernels, remat=self.remat)

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return in_forward_order(self.checkpoint, self.module)

    def load(self, rng: np.random.Generator) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns the arrays that are learnt, in float32, and those that stay frozen, by their flat names."""
        mesh = self.kernels.mesh
        arrays: dict[str, Any] = {}
        factors = {}
        for parameter in self.parameters:
            read = functools.partial(self.checkpoint.weights, parameter.module, parameter.tensor, parameter.shape)
            name = flat_name(parameter)
            layers = parameter.layers
            if self.rank is None or not parameter.is_matrix:
                values = read() if layers is None else np.stack(list(map(read, layers)))
                arrays[name] = place(mesh, values, np.float32, (None, *parameter.split) if layers else parameter.split)
            elif layers is None:
                arrays[name] = self.kernels.pack(read(), parameter.split)
            else:
                arrays[name] = self.kernels.pack_stack(
                    list(map(read, layers)).__getitem__, len(layers), parameter.split
                )
            if self.rank and parameter.is_matrix and layers:
                depth = len(layers)
                outputs, inputs = parameter.shape
                down = rng.normal(0, inputs**-0.5, (depth, self.rank, inputs))
                factors[flat_name(parameter, "a")] = place(mesh, down, np.float32)
                factors[flat_name(parameter, "b")] = place(mesh, np.zeros((depth, outputs, self.rank)), np.float32)
        if self.masks:
            table = self.checkpoint.weights("embedding", "weight", (self.config.vocab_size, self.config.hidden_size))
            mean = table.mean(0, np.float32) * self.config.embedding_scale
            factors[EMBEDDING] = place(mesh, np.tile(mean, (self.masks, 1)), np.float32)
        return (arrays, {}) if self.rank is None else (factors, arrays)

    def build(self, arrays: Mapping[str, Array]) -> Network:
        """Returns the model with those arrays, and with LoRA's factors if they are among them."""
        params = {
            (*parameter.path[:-1], tensor): arrays[flat_name(parameter, tensor)]
            for parameter in self.parameters
            for tensor in (parameter.tensor, "a", "b")
            if flat_name(parameter, tensor) in arrays
        }
        if EMBEDDING not in arrays:
            return Network(self.module, traverse_util.unflatten_dict(params))
        factors = {path: params.pop(path) for path in list(params) if path[-1] in ("a", "b")}
        return AdaptedNetwork(
            self.module, traverse_util.unflatten_dict(params), arrays[EMBEDDING], factors, always=True
        )

    def export(self, learnt: Mapping[str, np.ndarray], folder: Path, masking: Masking) -> None:
        """Writes the base model's files with the tuned values in them, in the types that they had."""
        checkpoint = self.checkpoint
        staging = folder if folder.exists() else folder.with_suffix(".part")
        twin = self.config.tied_embeddings and checkpoint.stored_as(f"{checkpoint.family.modules['head'].name}.weight")
        for path in sorted(set(checkpoint.locations.values())):
            tensors = {name: np.array(values) for name, values in load_file(path).items()}
            for parameter, index, target in self._views(tensors):
                if self.rank is None:
                    target[...] = learnt[flat_name(parameter)][index]
                elif not self.masks and parameter.is_matrix and flat_name(parameter, "a") in learnt:
                    update = learnt[flat_name(parameter, "b")][index] @ learnt[flat_name(parameter, "a")][index]
                    target[...] = target.astype(np.float32) + update
            if twin and twin in tensors and self.rank is None:
                tensors[twin][...] = learnt["embedding.weight"]
            write_whole(staging / path.name, save(tensors, {"format": "pt"}))
        if self.masks:
            write_whole(staging / MASK_ADAPTER, adapter_bytes(self._by_layer(learnt)))
        for path in (path for pattern in SMALL_FILES for path in checkpoint.files.folder.glob(pattern)):
            content = path.read_bytes()
            if path.name == "config.json" and masking != checkpoint.masking:
                content = f"{json.dumps(json.loads(content) | {FIELD: masking.stored()}, indent=2)}\n".encode()
            write_whole(staging / path.name, content)
        if staging != folder:
            shutil.move(staging, folder)

    def _by_layer(self, learnt: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns an adapter for masks as it is stored, since another device may stack the layers otherwise."""
        arrays = {EMBEDDING: learnt[EMBEDDING]}
        for parameter, factor in itertools.product(self.parameters, "ab"):
            for layer, values in zip(
                parameter.layers or (), learnt.get(flat_name(parameter, factor), ()), strict=False
            ):
                arrays[tensor_name(parameter.module, factor, layer)] = values
        return arrays

    def _views(self, stored: dict[str, np.ndarray]) -> Iterator[tuple[Parameter, Any, np.ndarray]]:
        """Yields each tensor of one file as the transformer takes it, with its parameter and its index in that."""
        for parameter in self.parameters:
            _, transposed, (part, parts), *_ = self.checkpoint.family.modules[parameter.module]
            for index, layer in enumerate(parameter.layers) if parameter.layers else [(..., None)]:
                values = stored.get(self.checkpoint.name_of(parameter.module, parameter.tensor, layer))
                if values is not None:
                    yield parameter, index, np.split(values.T if transposed else values, parts)[part]
