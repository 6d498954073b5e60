"""Reads a checkpoint in transformers' layout: the config at once, the weights tensor by tensor when asked."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from pardec.errors import UsageError
from pardec.kernels.xla import Kernels
from pardec.models import masking
from pardec.models.config import ModelConfig
from pardec.models.families import read_config
from pardec.models.hub import ModelFiles
from pardec.models.masking import Masking
from pardec.models.network import Network

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
WEIGHT_TYPES = ("BF16", "F16", "F32")


class Checkpoint:
    """A model's config, end tokens and masking, from a Hub id or a folder."""

    def __init__(self, model: str | os.PathLike[str]):
        self.files = ModelFiles.find(model)
        fields = read_json(self.files.folder / "config.json")
        if fields is None:
            raise UsageError(f"{self.files.name} has no config.json. Name a model in transformers' layout.")
        try:
            self.family, self.config = read_config(fields)
            self.masking = self._masking(fields)
        except UsageError as error:
            raise UsageError(f"Cannot run {self.files.name}: in its config.json, {error}.") from None

        self.generation_config = read_json(self.files.folder / "generation_config.json") or {}
        sources = (self.generation_config, fields, fields.get("text_config") or {})
        ends: Any = next((source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), [])
        self.end_tokens: tuple[int, ...] = tuple(ends) if isinstance(ends, list) else (ends,)
        if not all(isinstance(token, int) for token in self.end_tokens):
            raise UsageError(f"The eos_token_id of {self.files.name} is {ends!r}. Make it an id or a list of ids.")
        if self.family.end_of_turn and (end := self.special_tokens.get(self.family.end_of_turn)) is not None:
            self.end_tokens = tuple(dict.fromkeys((*self.end_tokens, end)))

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        tokenizer, settings = (read_json(self.files.folder / f"tokenizer{name}.json") or {} for name in ("", "_config"))
        added = [{"id": int(key), **token} for key, token in settings.get("added_tokens_decoder", {}).items()]
        added += tokenizer.get("added_tokens", [])
        return {each["content"]: each["id"] for each in added if each.get("special")}

    def _masking(self, fields: dict[str, Any]) -> Masking:
        if masking.FIELD in fields:
            found = Masking.from_stored(fields[masking.FIELD])
        elif self.family.kind == "autoregressive":
            return Masking()
        elif (token := fields.get("mask_token_id", self.special_tokens.get("[MASK]"))) is None:
            raise UsageError("mask_token_id is missing, and the tokenizer has no [MASK]; add the mask's id")
        else:
            found = Masking(self.family.kind, token, self.family.shifted)
        if found.kind != "autoregressive" and found.token not in range(self.config.vocab_size):
            raise UsageError(f"the mask's id is {found.token!r}, outside the vocabulary of {self.config.vocab_size}")
        return found

    def load(self, kernels: Kernels) -> Network:
        return Network.read(self.stored_config(), kernels, self.weights)

    def stored_config(self) -> ModelConfig:
        config = self.config
        if config.tied_embeddings and self.stored_as(f"{self.family.modules['head'].name}.weight"):
            # Like transformers, believe a stored head that differs from the embedding over the config.
            shape = (config.vocab_size, config.hidden_size)
            same = np.array_equal(self.weights("head", "weight", shape), self.weights("embedding", "weight", shape))
            config = dataclasses.replace(config, tied_embeddings=same)
        return config

    def weights(self, module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> np.ndarray:
        _, transposed, (part, parts) = self.family.modules[module]
        name = self.name_of(module, tensor, layer)
        values = _read_tensor(self.locations[name], name)
        values = values.T if transposed else values
        if values.shape != (parts * shape[0], *shape[1:]):
            raise UsageError(
                f"In {self.files.name}, {name} has shape {values.shape}, but config.json implies "
                f"{(parts * shape[0], *shape[1:])}. Use the config that was saved with these weights."
            )
        return np.split(values, parts)[part]

    def fingerprint(self) -> str:
        """Tells models apart by their sizes and a row of some tensors, wherever and however they are stored."""
        config = self.config
        digest = hashlib.sha256()
        # Rounded, since a power's last bit may depend on the machine.
        layers = [(each.window, each.rope and f"{each.rope.frequencies[-1]:.3g}") for each in config.attentions]
        digest.update(repr((config.vocab_size, config.attentions[0].num_heads, layers)).encode())
        has_head = self.stored_as(f"{self.family.modules['head'].name}.weight")
        names = [self.name_of(module, "weight", None) for module in ("embedding", "head" if has_head else "embedding")]
        for layer, module in itertools.product(range(len(layers)), ("query", "value", "up", "down")):
            names.append(self.name_of(module, "weight", layer))
        for name in names:
            digest.update(_read_tensor(self.locations[name], name, rows=1).astype(np.float32).tobytes())
        return digest.hexdigest()[:16]

    def name_of(self, module: str, tensor: str, layer: int | None) -> str:
        wanted = f"{self.family.modules[module].name.format(layer)}.{tensor}"
        if (name := self.stored_as(wanted)) is None:
            raise UsageError(f"{self.files.name} lacks the tensor {wanted}. Do its weights and config.json match?")
        return name

    def stored_as(self, name: str) -> str | None:
        return next((prefix + name for prefix in self.family.prefixes if prefix + name in self.locations), None)

    @functools.cached_property
    def locations(self) -> dict[str, Path]:
        index = None if (self.files.folder / WEIGHTS).is_file() else read_json(self.files.folder / INDEX)
        locations: dict[str, Path] = {}
        for shard in sorted(set(index.get("weight_map", {}).values())) if index else [WEIGHTS]:
            path = self.files.fetch(shard)
            if path is None:
                raise UsageError(
                    f"{self.files.name} has no {shard}. pardec reads safetensors only: "
                    "copy the file there, or convert the model with transformers' `save_pretrained`."
                )
            try:
                with safe_open(path, "numpy") as file:
                    locations |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise UsageError(f"{path} is unreadable or incomplete ({error}). Download it again.") from None
        return locations


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Repair it or download it again.") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} does not hold a JSON object. Repair it or download it again.")
    return fields


def _read_tensor(path: Path, name: str, rows: int | None = None) -> np.ndarray:
    # Opened anew each time: the pages of a file that stayed mapped would double the peak memory.
    with safe_open(path, "numpy") as file:
        if (dtype := file.get_slice(name).get_dtype()) not in WEIGHT_TYPES:
            raise UsageError(f"{name} in {path} is {dtype}. Use a checkpoint in bfloat16, float16 or float32.")
        return file.get_tensor(name) if rows is None else file.get_slice(name)[:rows]
