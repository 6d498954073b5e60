"""One Flax transformer for every model family, its blocks and KV cache, and the loading of checkpoints."""

from pardec.kernels.xla import Kernels
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Block, Mixer, Pass
from pardec.models.blocks.mlp import MLP
from pardec.models.blocks.primitives import Linear, Norm, NormConfig
from pardec.models.cache import Cache, KeyValueCache, LayerCache, StackCache
from pardec.models.config import ModelConfig
from pardec.models.network import Network
from pardec.models.rope import Rope
from pardec.models.transformer import Transformer

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Cache",
    "Kernels",
    "KeyValueCache",
    "LayerCache",
    "Linear",
    "Mixer",
    "ModelConfig",
    "Network",
    "Norm",
    "NormConfig",
    "Pass",
    "Rope",
    "StackCache",
    "Transformer",
]
