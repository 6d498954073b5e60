"""Reads a checkpoint in transformers' layout: the config at once, the weights tensor by tensor when asked."""

import dataclasses
import functools
import hashlib
import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pardec.errors import UsageError
from pardec.kernels.xla import Kernels
from pardec.models import masking
from pardec.models.adapter import ADAPTER_CONFIG, Adapter
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.cross_attention import DecoderAttention
from pardec.models.blocks.mlp import MLP
from pardec.models.config import ModelConfig
from pardec.models.expert_tensors import read_experts
from pardec.models.families import read_config
from pardec.models.families.family import Stored
from pardec.models.generation_config import generation_fields, unapplied
from pardec.models.gguf.layout import TENSORS
from pardec.models.gguf.tensors import GgufTensors
from pardec.models.hub import INDEX, WEIGHTS, ModelFiles, read_json
from pardec.models.mask_adapter import MASK_ADAPTER, with_adapter
from pardec.models.masking import Masking
from pardec.models.network import Network
from pardec.models.parameters import Weights, list_parameters
from pardec.models.tensors import read_tensor, tensor_names
from pardec.models.transformer import Transformer

MASK_TOKENS = ("[MASK]", "<|MASK|>", "<mask>")
OLDER_NAMES = {"weight": "gamma", "bias": "beta"}  # of a norm's tensors

log = logging.getLogger(__name__)


class Checkpoint:
    """A model's config, end tokens and masking, from a Hub id or a folder.

    Attributes:
        files: What the user named.
        base: Where the config and the weights are. Those differ for an adapter that only names its base model.
        gguf: The tensors, if they are in such a file.
        adapter: The adapter among `files`, if there is one.
        generation: The fields of `generation_config.json` that are set.
        unapplied: Those that pardec does not follow.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None):
        self.files = ModelFiles.find(model, revision)
        adapter_config = _adapter_config(self.files)
        self.base = self.files if adapter_config is None else _base_of(self.files, adapter_config)
        fields = read_json(self.base.folder / "config.json")
        if fields is None:
            raise UsageError(f"{self.base.name} has no config.json. Name a model in transformers' layout.")
        try:
            self.family, self.config = read_config(fields)
            self.masking = self._masking(fields)
            self._fields = {**self.family.defaults, **fields}
        except UsageError as error:
            raise UsageError(f"Cannot run {self.base.name}: in its config.json, {error}.") from None

        self.gguf = None
        if self.base.gguf:
            index = (read_json(self.base.folder / TENSORS) or {})["tensors"]
            self.gguf = GgufTensors(self.base.gguf, index, self.config, fields["model_type"] == "llama")
        self.adapter = None if adapter_config is None else Adapter(self.files, adapter_config, self.family.prefixes)

        generation_config = read_json(self.folder_with("generation_config.json") / "generation_config.json")
        self.generation = generation_fields(generation_config, fields)
        self.unapplied = unapplied(self.generation, self.masking.is_encoder_decoder)
        sources = (generation_config or {}, fields, fields.get("text_config") or {})
        ends: Any = next((source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None), [])
        self.end_tokens: tuple[int, ...] = tuple(ends) if isinstance(ends, list) else (ends,)
        if not all(isinstance(token, int) for token in self.end_tokens):
            raise UsageError(f"The eos_token_id of {self.files.name} is {ends!r}. Make it an id or a list of ids.")
        if self.family.end_of_turn and (end := self.special_tokens.get(self.family.end_of_turn)) is not None:
            self.end_tokens = tuple(dict.fromkeys((*self.end_tokens, end)))

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder_with("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")

    def revision(self) -> str:
        return "+".join(files.revision() for files in dict.fromkeys((self.files, self.base)))

    def folder_with(self, *names: str) -> Path:
        """Returns the folder to read those files from. An adapter's own come before its base model's."""
        return self.files.folder if any((self.files.folder / name).is_file() for name in names) else self.base.folder

    @functools.cached_property
    def special_tokens(self) -> dict[str, int]:
        tokenizer = read_json(self.tokenizer_folder / "tokenizer.json") or {}
        settings = read_json(self.tokenizer_folder / "tokenizer_config.json") or {}
        added = [{"id": int(key), **token} for key, token in settings.get("added_tokens_decoder", {}).items()]
        added += tokenizer.get("added_tokens", [])
        if not added and (words := self.tokenizer_folder / "vocab.txt").is_file():
            lines = words.read_bytes().splitlines()
            return {"[MASK]": lines.index(b"[MASK]")} if b"[MASK]" in lines else {}
        return {each["content"]: each["id"] for each in added if each.get("special")}

    def _masking(self, fields: dict[str, Any]) -> Masking:
        if (encoder := self.config.encoder) is not None:
            return Masking(source=encoder.kind, image_token=getattr(encoder, "image_token", -1))
        if masking.FIELD in fields:
            found = Masking.from_stored(fields[masking.FIELD])
        elif self.family.kind == "autoregressive":
            return Masking()
        elif (token := fields.get("mask_token_id", self._mask_token())) is None:
            raise UsageError("mask_token_id is missing, and the tokenizer has no [MASK]; add the mask's id")
        else:
            block = self.family.aligned_block and (fields.get("block_size") or self.family.aligned_block)
            found = Masking(self.family.kind, token, self.family.shifted, block, aligned=bool(block))
        ids = range(self.config.vocab_size + (found.kind == "set_block"))  # an adapter's mask follows the vocabulary
        if found.kind != "autoregressive" and found.token not in ids:
            raise UsageError(f"the mask's id is {found.token!r}, outside the vocabulary of {self.config.vocab_size}")
        return found

    def _mask_token(self) -> int | None:
        return next((self.special_tokens[each] for each in MASK_TOKENS if each in self.special_tokens), None)

    def load(self, kernels: Kernels, bits: int | None = None) -> Network:
        """Reads the weights, and with `bits` quantizes them on the way."""
        config, weights = self.as_stored()
        if not self.has_mask_adapter:
            return Network.read(config, kernels, weights, bits=bits)
        if (path := self.files.fetch(MASK_ADAPTER)) is None:
            raise UsageError(f"{self.files.name} lacks the {MASK_ADAPTER} that its mask needs. Copy the whole folder.")
        only_drafts = self.masking.shifted and kernels.skips_padding  # so rounding changes no output, and saves time
        return with_adapter(Network.read(config, kernels, weights, bits=bits), path, 4 if only_drafts else None)

    @property
    def has_mask_adapter(self) -> bool:
        return self.masking.token == self.config.vocab_size

    @property
    def is_quantized(self) -> bool:
        return self.gguf is not None and self.gguf.is_quantized

    def as_stored(self) -> tuple[ModelConfig, Weights]:
        """Returns the config and the weights, with any quantized blocks left as they are.

        The LM head then has a copy of its own, in the products' format.
        """
        if self.gguf and self.is_quantized:
            return dataclasses.replace(self.config, tied_embeddings=False), self.gguf.stored
        return self.stored_config(), self.weights

    def stored_config(self) -> ModelConfig:
        config = self.config
        if self.adapter:
            derived = {name.removesuffix(".weight") for name in self.family.derived}
            adaptable = [
                name for name, each in self.family.modules.items() if not each.of_experts and name not in derived
            ]
            self.adapter.require_modules({name for module in adaptable for name in self._names_in_all_layers(module)})
        is_adapted = self._is_adapted("head") or self._is_adapted("embedding")
        if config.tied_embeddings and (is_adapted or self.stored_as(f"{self.family.modules['head'].name}.weight")):
            # Like transformers, believe a stored head that differs from the embedding over the config.
            shape = (config.vocab_size, config.hidden_size)
            same = np.array_equal(self.weights("head", "weight", shape), self.weights("embedding", "weight", shape))
            config = dataclasses.replace(config, tied_embeddings=same)
        return config

    def weights(self, module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> np.ndarray:
        is_derived = f"{module}.{tensor}" in self.family.derived
        stored = Stored(module) if is_derived else self.family.modules[module]
        values = self._read(module, tensor, layer)
        part, parts = (0, 1) if stored.of_experts else stored.part
        values = values.T if stored.transposed and not stored.of_experts else values
        if values.shape != (parts * shape[0], *shape[1:]):
            name = stored.name.format(layer) if stored.of_experts or is_derived else self.name_of(module, tensor, layer)
            raise UsageError(
                f"In {self.files.name}, {name} has shape {values.shape}, but config.json implies "
                f"{(parts * shape[0], *shape[1:])}. Use the config that was saved with these weights."
            )
        return np.split(values, parts)[part]

    def fingerprint(self) -> str:
        """Hashes the sizes and a row of some tensors. It is quick, and all that the first release's workdirs have."""
        config = self.config
        digest = hashlib.sha256()
        # Rounded, since a power's last bit may depend on the machine.
        layers = [(each.window, each.rope and f"{each.rope.frequencies[-1]:.3g}") for each in config.attentions]
        digest.update(repr((config.vocab_size, config.attentions[0].num_heads, layers)).encode())
        has_head = self.stored_as(f"{self.family.modules['head'].name}.weight")
        modules: list[tuple[str, int | None]] = [("embedding", None), ("head" if has_head else "embedding", None)]
        modules += [(module, n) for n in self._plain_layers() for module in ("query", "value", "up", "down")]
        for module, layer in modules:
            digest.update(self._read(module, "weight", layer, rows=1).astype(np.float32).tobytes())
        return digest.hexdigest()[:16]

    def _plain_layers(self) -> list[int]:
        kinds = ((type(block.mixer), type(block.feed_forward)) for block in self.config.layers)
        return [layer for layer, kind in enumerate(kinds) if kind in ((Attention, MLP), (DecoderAttention, MLP))]

    @functools.cached_property
    def checksum(self) -> str:
        """A hash of every value of every tensor, which does not depend on where and in which type they are stored."""
        sums = [
            (each.module, each.tensor, layer or 0, _crc(self._read(each.module, each.tensor, layer)))
            for each in list_parameters(Transformer(self.stored_config()))
            for layer in each.layers or [None]
        ]
        return hashlib.sha256(repr((self.fingerprint(), sorted(sums))).encode()).hexdigest()[:16]

    def name_of(self, module: str, tensor: str, layer: int | None) -> str:
        """Returns a tensor's name in the files. Tied weights may be stored under either name."""
        twins = ("embedding", "head") if self.config.tied_embeddings and module in ("embedding", "head") else ()
        names = [name for each in (module, *twins) for name in self._names(each, layer)]
        return self._first_stored(*(f"{name}.{each}" for each in (tensor, OLDER_NAMES.get(tensor)) for name in names))

    def _names(self, module: str, layer: int | None) -> list[str]:
        stored = self.family.modules[module]
        return [name.format(layer) for name in (stored.name, stored.otherwise) if name]

    def _names_in_all_layers(self, module: str) -> list[str]:
        halves = (self.config, getattr(self.config.encoder, "body", self.config))
        depth = max(len(half.layers) for half in halves)
        return [name for layer in range(depth) for name in self._names(module, layer)]

    def _first_stored(self, *wanted: str) -> str:
        if (name := next(filter(None, map(self.stored_as, wanted)), None)) is None:
            raise UsageError(f"{self.base.name} lacks the tensor {wanted[0]}. Do its weights and config.json match?")
        return name

    def _read(self, module: str, tensor: str, layer: int | None, rows: int | None = None) -> np.ndarray:
        if derive := self.family.derived.get(f"{module}.{tensor}"):
            return derive(self._read_named, self._fields)[:rows]
        stored = self.family.modules[module]
        if self.gguf:
            return self.gguf.plain(module, tensor, layer, rows)
        if stored.of_experts:
            return read_experts(stored, layer, tensor, self.stored_as, self._read_named)
        name = self.name_of(module, tensor, layer)
        if not (self.adapter and self._is_adapted(module)):
            return read_tensor(self.locations[name], name, rows)
        values = read_tensor(self.locations[name], name)
        adapted = max(self._names(module, layer), key=self.adapter.changes)
        return self.adapter.merged(adapted, tensor, values, stored.transposed)[:rows]

    def _read_named(self, name: str, default: np.ndarray | None = None) -> np.ndarray:
        if default is not None and not self.stored_as(name):
            return default
        name = self._first_stored(name)
        return read_tensor(self.locations[name], name, is_code=name.endswith(("_blocks", "_scales")))

    def _is_adapted(self, module: str) -> bool:
        """Returns whether any layer's module is adapted, since the layers are stacked and need one type."""
        return self.adapter is not None and any(map(self.adapter.changes, self._names_in_all_layers(module)))

    def stored_as(self, name: str) -> str | None:
        return next((prefix + name for prefix in self.family.prefixes if prefix + name in self.locations), None)

    def awaits_download(self) -> bool:
        return self.base.on_hub and not all((self.base.folder / shard).is_file() for shard in self.base.shards())

    def lists(self, name: str) -> bool:
        """Returns whether it has that tensor. Where there is an index, this downloads nothing."""
        index = read_json(self.base.folder / INDEX)
        return name in (index.get("weight_map", {}) if index else self.locations)

    @functools.cached_property
    def locations(self) -> dict[str, Path]:
        locations: dict[str, Path] = {}
        for shard in () if self.gguf else self.base.shards():
            if (path := self.base.fetch(shard)) is None:
                raise self.base.without_safetensors(shard, "pytorch_model*.bin")
            locations |= dict.fromkeys(tensor_names(path), path)
        return locations


def _adapter_config(files: ModelFiles) -> dict[str, Any] | None:
    """A model that was merged or tuned may have kept its adapter's config, and nothing else of it."""
    config = read_json(files.folder / ADAPTER_CONFIG)
    if config is None or files.on_hub or any(files.folder.glob("adapter_model.*")):
        return config
    if not (files.folder / "config.json").is_file():
        return config
    log.warning("%s has an %s but no adapter's weights, so it runs without one.", files.name, ADAPTER_CONFIG)
    return None


def _base_of(files: ModelFiles, adapter_config: Mapping[str, Any]) -> ModelFiles:
    """Returns the model that lies beside an adapter, or else the one that it names."""
    has_config = (files.folder / "config.json").is_file()
    if (files.folder / INDEX).is_file() or (has_config and files.fetch(WEIGHTS)):
        return files
    try:
        return ModelFiles.find(str(adapter_config.get("base_model_name_or_path")), adapter_config.get("revision"))
    except UsageError as error:
        raise UsageError(
            f"{files.name} is an adapter, and its base_model_name_or_path leads nowhere. {error}"
        ) from None


def _crc(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values, np.float32).data)
