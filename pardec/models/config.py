"""What the one transformer can be. A family translates its `config.json` into this."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary positions: the angle per position of each pair, and a factor on cosine and sine."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    rope: Rope | None
    window: int | None = None  # keys this far away or further are hidden
    attention_norm: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    context: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerConfig, ...]
    attention_scale: float
    norm_epsilon: float = 1e-6
    norm_offset: float = 0.0  # added to each norm's stored scale
    layer_norm: bool = False  # centred, in place of RMS norm
    norm_bias: bool = False
    embedding_norm: bool = False
    query_key_norm: bool = False
    output_norms: bool = False  # on what attention and MLP add to the residual
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    learned_positions: bool = False
    tied_embeddings: bool = False
    head_activation: str | None = None  # with it, a dense layer and a norm come before the output layer
    head_dense_bias: bool = False
    head_bias: bool = False
