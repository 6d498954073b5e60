"""The families in which most layers are recurrent: Qwen3.5 and LFM2."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pardec.errors import UsageError
from pardec.kernels.experts import GatedUnit
from pardec.models.blocks.attention import Attention
from pardec.models.blocks.block import Block, Mixer, Pass
from pardec.models.blocks.experts import Experts
from pardec.models.blocks.mlp import MLP
from pardec.models.blocks.primitives import NormConfig
from pardec.models.blocks.recurrent import GatedDeltaNet, ShortConvolution
from pardec.models.cache import Entries, LayerCache
from pardec.models.config import ModelConfig
from pardec.models.families.causal import LLAMA_DEFAULTS, LLAMA_MODULES, MULTIMODAL_PREFIXES
from pardec.models.families.family import FULL, Family, Fields, Stored, activation, layer_kinds, rope_parameters_of
from pardec.models.families.sparse import QWEN_EXPERT_MODULES
from pardec.models.rope import read_rope, stretched_context


class GatedAttention(Attention):
    """Each head's query projection also gives a sigmoid gate for its result (arXiv 2505.06708)."""

    def project(self, x: Float[Array, "B T E"], now: Pass) -> tuple[Float[Array, "B T H 2*D"], Entries]:
        both, keys, values = self.heads_of(
            x, now, query=2 * self.num_heads, key=self.num_kv_heads, value=self.num_kv_heads
        )
        queries = self.positioned(both[:, :, ::2], now, "query_norm")
        return jnp.concatenate([queries, both[:, :, 1::2]], -1), Entries(self.positioned(keys, now, "key_norm"), values)

    def attend(
        self, queries: Float[Array, "B T H 2*D"], entries: Entries, now: Pass, cache: LayerCache
    ) -> Float[Array, "B T H D"]:
        queries, gates = jnp.split(queries, 2, -1)
        return super().attend(queries, entries, now, cache) * jax.nn.sigmoid(gates)


def _qwen3_5(f: Fields) -> ModelConfig:
    norm = NormConfig(epsilon=f["rms_norm_eps"], offset=1.0)
    rope = {"partial_rotary_factor": f["partial_rotary_factor"], **rope_parameters_of(f, FULL)}
    rotary_size = int(f["head_dim"] * rope.pop("partial_rotary_factor"))
    attention = GatedAttention(
        num_heads=f["num_attention_heads"],
        num_kv_heads=f["num_key_value_heads"],
        head_size=f["head_dim"],
        rope=read_rope(rope, rotary_size, f["max_position_embeddings"]),
        rotary_size=rotary_size,
        norm=norm,
        query_key_norm=norm,
        qkv_bias=f["attention_bias"],
        output_bias=f["attention_bias"],
    )
    if activation(f, "hidden_act") != "silu":
        raise UsageError(f"hidden_act={f['hidden_act']!r} is not implemented for Gated DeltaNet; pardec has silu")
    heads = f["linear_num_key_heads"], f["linear_num_value_heads"]
    sizes = f["linear_key_head_dim"], f["linear_value_head_dim"]
    mixers = {FULL: attention, "linear_attention": GatedDeltaNet(*heads, *sizes, f["linear_conv_kernel_dim"], norm)}
    feed_forward: nn.Module
    if "num_experts" in f:
        counts = f["num_experts"], f["num_experts_per_tok"], f["moe_intermediate_size"]
        feed_forward = Experts(*counts, GatedUnit(), shared_size=f["shared_expert_intermediate_size"], norm=norm)
    else:
        feed_forward = MLP(f["intermediate_size"], norm=norm)
    usual = [
        "linear_attention" if (n + 1) % f["full_attention_interval"] else FULL for n in range(f["num_hidden_layers"])
    ]
    return _hybrid(f, usual, mixers, feed_forward, norm)


def _lfm2(f: Fields) -> ModelConfig:
    norm = NormConfig(epsilon=f["norm_eps"])
    head_size = f.get("head_dim") or f["hidden_size"] // f["num_attention_heads"]
    attention = Attention(
        num_heads=f["num_attention_heads"],
        num_kv_heads=f["num_key_value_heads"],
        head_size=head_size,
        rope=read_rope(rope_parameters_of(f, FULL), head_size, f["max_position_embeddings"]),
        norm=norm,
        query_key_norm=norm,
    )
    mixers = {FULL: attention, "conv": ShortConvolution(f["hidden_size"], f["conv_L_cache"], f["conv_bias"], norm)}
    layers = range(f["num_hidden_layers"])
    attending = layers if f.get("full_attn_idxs") is None else f["full_attn_idxs"]
    usual = [FULL if n in attending else "conv" for n in layers]
    config = _hybrid(f, usual, mixers, MLP(_lfm2_size(f), norm=norm), norm)
    return dataclasses.replace(config, tied_embeddings=f.get("tie_embedding", config.tied_embeddings))


def _lfm2_size(f: Fields) -> int:
    size = f.get("block_ff_dim") or f["intermediate_size"]
    if not f["block_auto_adjust_ff_dim"]:
        return size
    size = 2 * size // 3
    if f["block_ffn_dim_multiplier"] is None:
        return size
    return f["block_multiple_of"] * math.ceil(int(f["block_ffn_dim_multiplier"] * size) / f["block_multiple_of"])


def _hybrid(
    f: Fields, usual_kinds: Sequence[str], mixers: Mapping[str, Mixer], feed_forward: nn.Module, norm: NormConfig
) -> ModelConfig:
    blocks = {kind: Block(mixer, feed_forward) for kind, mixer in mixers.items()}
    return ModelConfig(
        vocab_size=f["vocab_size"],
        context=stretched_context(rope_parameters_of(f, FULL), f["max_position_embeddings"]),
        hidden_size=f["hidden_size"],
        layers=tuple(blocks[kind] for kind in layer_kinds(f, usual_kinds, blocks)),
        norm=norm,
        tied_embeddings=f["tie_word_embeddings"],
    )


QWEN3_5_MODULES = LLAMA_MODULES | {
    "mixer": Stored("layers.{}.linear_attn"),
    "recurrent_input": Stored("layers.{}.linear_attn.in_proj_qkv"),
    "recurrent_gate": Stored("layers.{}.linear_attn.in_proj_z"),
    "rate": Stored("layers.{}.linear_attn.in_proj_b"),
    "time_step": Stored("layers.{}.linear_attn.in_proj_a"),
    "convolution": Stored("layers.{}.linear_attn.conv1d"),
    "recurrent_norm": Stored("layers.{}.linear_attn.norm"),
    "recurrent_output": Stored("layers.{}.linear_attn.out_proj"),
}
SHARED_EXPERT_MODULES = {
    "shared_gate": Stored("layers.{}.mlp.shared_expert_gate"),
    **{name: Stored(f"layers.{{}}.mlp.shared_expert.{name}_proj") for name in ("gate", "up", "down")},
}
LFM2_MODULES = LLAMA_MODULES | {
    "attention_norm": Stored("layers.{}.operator_norm"),
    "query_norm": Stored("layers.{}.self_attn.q_layernorm"),
    "key_norm": Stored("layers.{}.self_attn.k_layernorm"),
    "attention_output": Stored("layers.{}.self_attn.out_proj"),
    "recurrent_input": Stored("layers.{}.conv.in_proj"),
    "convolution": Stored("layers.{}.conv.conv"),
    "recurrent_output": Stored("layers.{}.conv.out_proj"),
    "mlp_norm": Stored("layers.{}.ffn_norm"),
    "gate": Stored("layers.{}.feed_forward.w1"),
    "up": Stored("layers.{}.feed_forward.w3"),
    "down": Stored("layers.{}.feed_forward.w2"),
    "final_norm": Stored("embedding_norm"),
}

QWEN3_5_DEFAULTS = LLAMA_DEFAULTS | {
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
}
LFM2_DEFAULTS = {
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": True,
    "conv_bias": False,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}

_DENSE = Family(_qwen3_5, QWEN3_5_MODULES, QWEN3_5_DEFAULTS, MULTIMODAL_PREFIXES, end_of_turn="<|im_end|>")
_SPARSE = dataclasses.replace(_DENSE, modules=QWEN3_5_MODULES | QWEN_EXPERT_MODULES | SHARED_EXPERT_MODULES)
FAMILIES = {
    "qwen3_5": _DENSE,
    "qwen3_5_text": _DENSE,
    "qwen3_5_moe": _SPARSE,
    "qwen3_5_moe_text": _SPARSE,
    "lfm2": Family(_lfm2, LFM2_MODULES, LFM2_DEFAULTS),
}
