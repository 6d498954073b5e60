"""Tiny transformers with random weights, for checks that need no download."""

import dataclasses
import zlib
from typing import Any

import numpy as np

from pardec.kernels.xla import Kernels
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Block
from pardec.models.blocks.mlp import MLP
from pardec.models.config import ModelConfig
from pardec.models.network import Network
from pardec.models.parameters import Weights
from pardec.models.rope import Rope

# Grouped heads and a sliding window, so that a wrong mask, position or cache slot changes the output.
_ATTENTION = Attention(num_heads=4, num_kv_heads=2, head_size=8, rope=Rope.of(8, theta=100.0), scale=0.5)
_MLP = MLP(intermediate_size=48)
TINY = ModelConfig(
    vocab_size=24,
    context=128,
    hidden_size=32,
    layers=(Block(_ATTENTION.clone(window=8), _MLP), Block(_ATTENTION, _MLP)),
)


def tiny_weights(counting: bool = False) -> Weights:
    """Returns random weights.

    The next token depends on the last one enough for drafts to hit, and on the rest enough for faults to show.
    With `counting`, the likeliest token is always the last one plus 1.
    """

    def weights(module: str, tensor: str, shape: tuple[int, ...], layer: int | None = None) -> np.ndarray:
        noise = np.random.default_rng([0, zlib.crc32(f"{module}.{tensor}.{layer}".encode())]).normal(size=shape)
        if len(shape) == 1:
            values = (tensor == "weight") + 0.1 * noise
        elif counting and module in ("embedding", "head"):
            one_hot = np.eye(shape[0], shape[1])
            values = 24 * one_hot if module == "embedding" else 1.5 * np.roll(one_hot, 1, axis=0)
        else:
            values = noise * {"embedding": shape[1] ** 0.5, "head": 3.0}.get(module, 1.0) / shape[1] ** 0.5
        return values.astype(np.float32)

    return weights


def tiny_transformer(kernels: Kernels, counting: bool = False, **differences: Any) -> Network:
    """Returns the model `TINY`, with `differences` in its config."""
    return Network.read(dataclasses.replace(TINY, **differences), kernels, tiny_weights(counting))
