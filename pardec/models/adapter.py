"""A PEFT LoRA adapter, which is merged into its base model's tensors as they are read."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pardec.errors import UsageError
from pardec.models.hub import ModelFiles
from pardec.models.tensors import read_tensor, tensor_names

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PART = re.compile(r"(.*?)\.(?:base_layer\.)?(lora_[a-zA-Z_]+|weight|bias)(?:\.weight)?")
PARTS = ("weight", "bias", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")
NOT_IMPLEMENTED = ("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters", "arrow_config")
CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # initialisations after which the base is another


class Adapter:
    """Changes a matrix to `W + (alpha / r) B A` (Hu et al. 2021, arXiv 2106.09685).

    It also follows rsLoRA's scale, DoRA's magnitudes and modules that were saved whole.
    """

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], prefixes: Sequence[str]):
        """`prefixes` are those that may stand before the base model's names."""
        self._files = files
        self._config = config
        self._prefixes = prefixes
        refused = [name for name in NOT_IMPLEMENTED if config.get(name)]
        if config.get("peft_type") != "LORA":
            refused.append(f"peft_type={config.get('peft_type')}")
        if str(config.get("init_lora_weights")).lower().startswith(CHANGES_BASE):
            refused.append(f"init_lora_weights={config['init_lora_weights']}")
        if refused:
            raise self._refusal(refused[0])

    def changes(self, module: str) -> bool:
        return module in self._modules

    def require_modules(self, known: Collection[str]) -> None:
        """Refuses an adapter of which a part would be left unused."""
        if stranger := next((module for module in self._modules if module not in known), None):
            raise UsageError(f"The adapter {self._files.name} changes {stranger}, which its base model does not have.")

    def merged(self, module: str, tensor: str, values: np.ndarray, is_transposed: bool) -> np.ndarray:
        """Returns a tensor as the base model stores it, with the adapter's change, in float32."""
        stored = self._modules.get(module, {})
        parts = {part: read_tensor(self._path, name).astype(np.float32) for part, name in stored.items()}
        values = parts.get(tensor, values).astype(np.float32)
        prefix = "lora_embedding" if "lora_embedding_A" in parts else "lora"
        if tensor != "weight" or not any(part.startswith("lora") for part in parts):
            return values
        is_transposed |= prefix == "lora_embedding"
        matrix = values.T if is_transposed else values
        down = parts.get(f"{prefix}_A", np.zeros((0, 0)))
        up = parts.get(f"{prefix}_B", np.zeros((0, 0)))
        if (up.shape, down.shape) != ((len(matrix), len(down)), (len(down), matrix.shape[1])):
            raise UsageError(
                f"The factors of {module} in the adapter {self._files.name} do not fit a matrix of {matrix.shape}. "
                "Use the base model that it was trained on."
            )
        matrix = matrix + self._scale(stored[f"{prefix}_A"], len(down)) * (up @ down)
        if "lora_magnitude_vector" in parts:
            matrix *= (parts["lora_magnitude_vector"].ravel() / np.linalg.norm(matrix, axis=1))[:, None]
        return matrix.T if is_transposed else matrix

    def _scale(self, name: str, rank: int) -> float:
        module = name.rpartition(".lora_")[0].removeprefix("base_model.model.")
        patterns = self._config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    @functools.cached_property
    def _path(self) -> Path:
        if (path := self._files.fetch(ADAPTER_WEIGHTS)) is None:
            raise self._files.without_safetensors(ADAPTER_WEIGHTS, "adapter_model.bin")
        return path

    @functools.cached_property
    def _modules(self) -> dict[str, dict[str, str]]:
        """The name of each part's tensor, by the module's name without a prefix."""
        modules: dict[str, dict[str, str]] = {}
        for name in tensor_names(self._path):
            found = PART.fullmatch(name.removeprefix("base_model.model."))
            if found is None or found[2] not in PARTS or ".lora_" in found[1]:
                raise self._refusal(f"the tensor {name}")
            module = min((found[1].removeprefix(prefix) for prefix in self._prefixes), key=len)
            modules.setdefault(module, {})[found[2]] = name
        return modules

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"The adapter {self._files.name} has {cause}, which is not implemented. "
            "Merge it with PEFT's merge_and_unload, and name the saved model."
        )
