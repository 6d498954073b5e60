"""A checkpoint whose tensors lie in a GGUF file."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from pardec.errors import UsageError
from pardec.kernels import blocks
from pardec.kernels.blocks import StoredBlocks
from pardec.models.config import ModelConfig

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
NAMES = {
    "embedding": "token_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "attention_output": "blk.{}.attn_output",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "final_norm": "output_norm",
    "head": "output",
}


@dataclasses.dataclass(frozen=True)
class GgufTensors:
    """Reads the tensors that a GGUF file's index lists, by pardec's names."""

    path: Path
    index: dict[str, Any]
    config: ModelConfig
    has_adjacent_pairs: bool  # Llama's queries and keys, whose rotary pairs are not a head's two halves

    def __post_init__(self) -> None:
        if others := sorted({each["type"] for each in self.index.values()} - {*FLOATS, *blocks.KINDS}):
            raise UsageError(
                f"{self.path} has tensors in {', '.join(others)}; pardec reads {', '.join([*FLOATS, *blocks.KINDS])}. "
                "Take the model's Q8_0, Q6_K or Q4_K_M file."
            )

    @functools.cached_property
    def is_quantized(self) -> bool:
        return any(each["type"] in blocks.KINDS for each in self.index.values())

    def stored(self, module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> Any:
        """Acts as `Weights`, but leaves a quantized matrix as `StoredBlocks`."""
        name = self._name(module, tensor, layer)
        if (entry := self.index.get(name)) is None or tuple(entry["shape"]) != shape:
            raise UsageError(f"{self.path} lacks the tensor {name} of shape {shape}. Download or convert it again.")
        if kind := blocks.KINDS.get(entry["type"]):
            shape = (shape[0], shape[1] // kind.inputs, kind.bytes)
        dtype = FLOATS.get(entry["type"], np.uint8)
        values = np.fromfile(self.path, dtype, math.prod(shape), offset=entry["offset"]).reshape(shape)
        if self.has_adjacent_pairs and module in ("query", "key"):
            pairs = values.reshape(-1, self.config.attentions[0].head_size // 2, 2, *shape[1:])
            values = pairs.swapaxes(1, 2).reshape(shape)
        return StoredBlocks(values, entry["type"]) if kind else values

    def plain(self, module: str, tensor: str, layer: int | None, rows: int | None) -> np.ndarray:
        entry = self.index.get(self._name(module, tensor, layer), {})
        values = self.stored(module, tensor, tuple(entry.get("shape", ())), layer)
        if isinstance(values, StoredBlocks):
            return np.asarray(blocks.decode(jnp.asarray(values.data[:rows]), values.kind))
        return values[:rows]

    def _name(self, module: str, tensor: str, layer: int | None) -> str:
        is_tied = module == "head" and self.config.tied_embeddings
        return f"{NAMES['embedding' if is_tied else module].format(layer)}.{tensor}"
