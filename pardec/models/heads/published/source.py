"""A published head's config and tensors, and what the layouts share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pardec.errors import UsageError
from pardec.models.checkpoint import Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.families import read_config
from pardec.models.families.causal import LLAMA_MODULES
from pardec.models.families.family import Fields, Stored
from pardec.models.heads.head import VOCABULARY
from pardec.models.heads.layer import Shapes
from pardec.models.heads.stored import StoredHead
from pardec.models.hub import ModelFiles
from pardec.models.tensors import opened


def layer_names(ours: str, theirs: str, modules: Mapping[str, Stored] = LLAMA_MODULES) -> dict[str, str]:
    """Returns the published name of each module of a layer, given both prefixes."""
    inside = {name: stored.name.partition("{}.")[2] for name, stored in modules.items()}
    return {ours + name: theirs + published for name, published in inside.items() if published}


class Source:
    """Gathers a head's arrays under pardec's names, and refuses whatever it would have to ignore."""

    def __init__(self, files: ModelFiles, fields: Fields, base: Checkpoint):
        self.files = files
        self.fields = fields
        self.base = base
        self.tensors: dict[str, np.ndarray] = {}  # those not taken yet
        self.arrays: dict[str, np.ndarray] = {}

    def refusal(self, cause: str, remedy: str = "Use a head without it.") -> UsageError:
        return UsageError(f"Cannot draft with {self.files.name}: {cause}. {remedy}")

    def require(self, fields: Fields, harmless: Mapping[str, Sequence[Any]]) -> None:
        """Refuses a field that is set to other than one of its harmless values."""
        for name, values in harmless.items():
            if fields.get(name) not in (None, *values):
                raise self.refusal(f"its config.json has {name}={fields[name]!r}, which is not implemented")

    def architecture(self, fields: Fields, target_size: int | None = None) -> ModelConfig:
        """Reads the fields as a model's, and checks that the head fits the target."""
        try:
            config = read_config(fields)[1]
        except UsageError as error:
            raise UsageError(f"Cannot run {self.files.name}: in its config.json, {error}.") from None
        self.require_fit(target_size or self.fields.get("target_hidden_size") or config.hidden_size, config.vocab_size)
        return config

    def require_fit(self, hidden_size: int, vocab_size: int) -> None:
        base = self.base.config
        if (hidden_size, vocab_size) != (base.hidden_size, base.vocab_size):
            raise UsageError(
                f"{self.files.name} is for a model of hidden size {hidden_size} with {vocab_size} tokens, but "
                f"{self.base.files.name} has {base.hidden_size} and {base.vocab_size}. "
                "Give --model the one that its model card names."
            )

    def taps(self, field: str, layers: Any, counts_outputs: bool) -> tuple[int, ...]:
        """Returns the layers whose inputs are meant. A layer's output is the next one's input."""
        known = range(-counts_outputs, len(self.base.config.layers) - counts_outputs)
        if not (isinstance(layers, list) and layers and all(type(each) is int and each in known for each in layers)):
            cause = f"its {field} is {layers!r}, and must list layers from 0 to {known[-1]}"
            raise self.refusal(cause, "Give --model the one that its model card names.")
        return tuple(each + counts_outputs for each in layers)

    def read_tensors(self, shards: Sequence[str] = (), pickles: str = "pytorch_model*.bin", prefix: str = "") -> None:
        for shard in shards or self.files.shards():
            if (path := self.files.fetch(shard)) is None:
                raise self.files.without_safetensors(shard, pickles)
            with opened(path) as file:
                names = (name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118
                self.tensors |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (values := self.tensors.pop(name, None)) is None or values.shape != shape:
            raise self.refusal(f"it lacks {name} of shape {shape}", "Do its weights and config.json match?")
        return values

    def take(self, names: Mapping[str, str], shapes: Shapes) -> None:
        """Takes the weight of each module in `shapes`, and a matrix's bias if it has one."""
        for module, shape in shapes.items():
            self.arrays[f"{module}.weight"] = self.tensor(f"{names[module]}.weight", shape)
            if len(shape) == 2 and f"{names[module]}.bias" in self.tensors:
                self.arrays[f"{module}.bias"] = self.tensor(f"{names[module]}.bias", shape[:1])

    def take_vocabulary(self, hidden_size: int, needs_output: bool = False) -> int:
        """Takes any embedding and LM head of its own, and returns the number of its outputs."""
        base = self.base.config
        size = self.fields.get("draft_vocab_size") or base.vocab_size
        shapes: Shapes = {}
        if self.has("embed_tokens") or hidden_size != base.hidden_size:
            shapes["embedding"] = (base.vocab_size, hidden_size)
        if self.has("lm_head") or needs_output or size != base.vocab_size:
            shapes["output"] = (size, hidden_size)
        self.take({"embedding": "embed_tokens", "output": "lm_head"}, shapes)
        offsets = self.tensor("d2t", (size,)) if size != base.vocab_size or "d2t" in self.tensors else 0
        self.arrays[VOCABULARY] = np.arange(size) + offsets
        self.tensors.pop("t2d", None)
        return size

    def head(self, kind: str, sizes: Mapping[str, Any]) -> StoredHead:
        if unused := sorted(name for name in self.tensors if not name.startswith("verifier_")):
            raise self.refusal(f"it has the tensor {unused[0]}, which is not implemented")
        return StoredHead(kind, sizes, {VOCABULARY: np.arange(self.base.config.vocab_size)} | self.arrays)
