"""Reads an EAGLE-3 checkpoint in its authors' layout."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pardec.errors import UsageError
from pardec.models.checkpoint import WEIGHTS, Checkpoint
from pardec.models.config import ModelConfig
from pardec.models.families import read_config
from pardec.models.heads.eagle import usual_taps
from pardec.models.heads.head import VOCABULARY
from pardec.models.heads.stored import StoredHead, opened
from pardec.models.hub import ModelFiles, read_json

PUBLISHED_NAMES = {
    "fuse": "fc",
    "token_norm": "midlayer.input_layernorm",
    "state_norm": "midlayer.hidden_norm",
    "query": "midlayer.self_attn.q_proj",
    "key": "midlayer.self_attn.k_proj",
    "value": "midlayer.self_attn.v_proj",
    "attention_output": "midlayer.self_attn.o_proj",
    "mlp_norm": "midlayer.post_attention_layernorm",
    "gate": "midlayer.mlp.gate_proj",
    "up": "midlayer.mlp.up_proj",
    "down": "midlayer.mlp.down_proj",
    "final_norm": "norm",
    "output": "lm_head",
}


def read_published(files: ModelFiles, base: Checkpoint) -> StoredHead:
    fields = read_json(files.folder / "config.json") or {}
    try:
        config = read_config(fields | {"model_type": "llama"})[1]
    except UsageError as error:
        raise UsageError(f"Cannot run {files.name}: in its config.json, {error}.") from None
    theirs = fields.get("target_hidden_size") or config.hidden_size, config.vocab_size
    if theirs != (base.config.hidden_size, base.config.vocab_size):
        raise UsageError(
            f"{files.name} is for a model of width {theirs[0]} with {theirs[1]} tokens, but {base.files.name} has "
            f"{base.config.hidden_size} and {base.config.vocab_size}. Give --model the one that its model card names."
        )
    if (path := files.fetch(WEIGHTS)) is None:
        raise files.without_safetensors(WEIGHTS, "pytorch_model*.bin")
    with opened(path) as file:
        stored = file.get_tensors()
    attention = config.attentions[0]
    assert attention.rope is not None
    sizes: dict[str, Any] = {
        "width": config.hidden_size,
        "kv_heads": attention.num_kv_heads,
        "head_size": attention.head_size,
        "norm_taps": False,
        "epsilon": config.norm.epsilon,
        "rope": dataclasses.astuple(attention.rope),
        "taps": _taps(files.name, fields, base.config),
    }
    return StoredHead("eagle", sizes, _renamed(files.name, stored, config, base.config, fields["draft_vocab_size"]))


def eagle_shapes(
    config: ModelConfig, base_size: int, vocabulary: int, intermediate_size: int | None = None
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of an EAGLE-3 head like the last layer of `config`, for a target of that hidden size."""
    size = config.hidden_size
    attention = config.attentions[-1]
    queries = attention.num_heads * attention.head_size
    keys = attention.num_kv_heads * attention.head_size
    intermediate_size = intermediate_size or config.layers[-1].feed_forward.intermediate_size
    return {
        **dict.fromkeys(("token_norm", "state_norm", "mlp_norm", "final_norm"), (size,)),
        "fuse": (size, 3 * base_size),
        "query": (queries, 2 * size),
        **dict.fromkeys(("key", "value"), (keys, 2 * size)),
        "attention_output": (size, queries),
        **dict.fromkeys(("gate", "up"), (intermediate_size, size)),
        "down": (size, intermediate_size),
        "output": (vocabulary, size),
    }


def _renamed(
    name: str, stored: dict[str, np.ndarray], config: ModelConfig, base: ModelConfig, size: int
) -> dict[str, np.ndarray]:
    names = dict(PUBLISHED_NAMES)
    shapes = eagle_shapes(config, base.hidden_size, size)
    if "embed_tokens.weight" in stored or config.hidden_size != base.hidden_size:
        names["embedding"] = "embed_tokens"
        shapes["embedding"] = (config.vocab_size, config.hidden_size)
    offsets = stored.pop("d2t", np.zeros(config.vocab_size, int))
    arrays = {VOCABULARY: np.arange(len(offsets)) + offsets}
    for ours, theirs in names.items():
        if (values := stored.pop(f"{theirs}.weight", None)) is None or values.shape != shapes[ours]:
            raise UsageError(
                f"{name} lacks {theirs}.weight of shape {shapes[ours]}. Use the layout of EAGLE-3's authors."
            )
        arrays[f"{ours}.weight"] = values
    if len(offsets) != size:
        raise UsageError(f"{name} lacks d2t for its {size} draft tokens. Use the layout of EAGLE-3's authors.")
    if unused := sorted(stored.keys() - {"t2d"}):
        raise UsageError(
            f"{name} has the tensor {unused[0]}, which is not implemented. Use a plain EAGLE-3 checkpoint."
        )
    return arrays


def _taps(name: str, fields: Mapping[str, Any], base: ModelConfig) -> tuple[int, ...]:
    """Some trainers number the layers' inputs and others their outputs; a wrong choice would only spoil the drafts."""
    usual = usual_taps(len(base.layers))
    key = "eagle_aux_hidden_state_layer_ids"
    if taps := fields.get("tapped_layer_inputs"):
        if len(taps) != 3 or not all(tap in range(len(base.layers)) for tap in taps):
            raise UsageError(
                f"The tapped_layer_inputs of {name} must be three layers from 0 to {len(base.layers) - 1}."
            )
        return tuple(taps)
    given = (fields.get("eagle_config") or {}).get(key) or fields.get(key)
    if given not in (None, list(usual), [tap - 1 for tap in usual]):
        raise UsageError(
            f"{name} names the layers {given}, without saying whether it reads their inputs or their outputs. "
            'Add "tapped_layer_inputs": [a, b, c] to its config.json, counting from 0.'
        )
    return usual
