"""Reads DFlash, DSpark and DFlash2, as their authors, SpecForge and speculators save them."""

from typing import Any

import numpy as np

from pardec.models.config import ModelConfig
from pardec.models.families.family import FULL, SLIDING, Fields
from pardec.models.heads.dflash import PREDECESSORS, SUCCESSORS
from pardec.models.heads.layer import Shapes, attention_sizes, layer_shapes
from pardec.models.heads.published.source import Source, layer_names
from pardec.models.heads.stored import StoredHead

# The fields that would change the drafts, with the values at which they do not.
NOT_IMPLEMENTED = {
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias", "shift_label"), (False,)),
    **dict.fromkeys(("input_embedding_scale", "output_multiplier", "attention_value_scale"), (1,)),
    "hidden_act": ("silu",),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla",),
}
SELECTOR = {
    f"{PREDECESSORS}.weight": "candidate_selector.predecessor_codebook",
    f"{SUCCESSORS}.weight": "candidate_selector.successor_codebook",
    "selector.weight": "candidate_selector.hidden_projection.weight",
}


def dflash_names(layers: int) -> dict[str, str]:
    """Returns the published name of each module, but for those of DFlash2's `SELECTOR`."""
    names = {"fuse": "fc", "context_norm": "hidden_norm", "final_norm": "norm", "confidence": "confidence_head.proj"}
    names |= {PREDECESSORS: "markov_head.markov_w1", SUCCESSORS: "markov_head.markov_w2"}
    for number in range(layers):
        names |= layer_names(f"{number}.", f"layers.{number}.")
    return names | {ours: f"{theirs}.kernel_projection" for ours, theirs in filter_names(layers).items()}


def filter_names(layers: int) -> dict[str, str]:
    parts = [(number, part) for number in range(layers) for part in ("attention", "mlp")]
    return {f"{number}.{part}_filter": f"layers.{number}.{part}_conv" for number, part in parts}


def backbone_shapes(config: ModelConfig, tapped_size: int) -> Shapes:
    hidden_size = config.hidden_size
    shapes = {"fuse": (hidden_size, tapped_size), "context_norm": (hidden_size,), "final_norm": (hidden_size,)}
    for number, (attention, block) in enumerate(zip(config.attentions, config.layers, strict=True)):
        own = {"attention_norm": (hidden_size,)} | layer_shapes(
            attention, hidden_size, block.feed_forward.intermediate_size
        )
        shapes |= {f"{number}.{name}": shape for name, shape in own.items()}
    return shapes


def read_dflash(source: Source) -> StoredHead:
    is_speculators = "transformer_layer_config" in source.fields
    nested = source.fields.get("transformer_layer_config") or source.fields.get("dflash_config") or {}
    f = {**source.fields, **nested}
    source.require(f, NOT_IMPLEMENTED | {"final_logit_softcapping": (source.base.config.logit_cap,)})
    config = source.architecture(_as_qwen3(f))
    field = "aux_hidden_state_layer_ids" if is_speculators else "target_layer_ids"
    counts_outputs = not (is_speculators and f.get(field))
    taps = source.taps(field, f.get(field) or _spread(config, source.base.config), counts_outputs)
    if f.get("mask_token_id") not in range(config.vocab_size) or not isinstance(f.get("block_size"), int):
        raise source.refusal("its config.json lacks mask_token_id or block_size", "Add those that it was trained with.")

    source.read_tensors()
    names = dflash_names(len(config.layers))
    source.take(names, backbone_shapes(config, len(taps) * source.base.config.hidden_size))
    outputs = source.take_vocabulary(config.hidden_size)
    source.take(names, _dspark_shapes(source, f, config, outputs))
    if f.get("selector_rank"):
        _take_dflash2(source, f, config, outputs)
    if not f.get("is_neox_style", True):
        _split_rotary_pairs(source.arrays, config.attentions[0].head_size)
    labels = [f.get(key) for key in ("architectures", "speculators_model_type", "projector_type")]
    is_dspark = "dspark" in str(labels).lower()
    sizes = {
        "width": config.hidden_size,
        "epsilon": config.norm.epsilon,
        "layers": [attention_sizes(each) | {"causal": _is_causal(f, each.window)} for each in config.attentions],
        "taps": taps,
        "tap_scales": [1] * len(taps),
        "block": f["block_size"],
        "mask_token": f["mask_token_id"],
        "shifted": f.get("sample_from_anchor", is_dspark),
        "candidates": f.get("selector_top_k"),
    }
    return source.head("dflash", sizes)


def _as_qwen3(f: Fields) -> Fields:
    kinds = f.get("layer_types") or [FULL] * f.get("num_hidden_layers", 0)
    if f.get("use_swa") and SLIDING not in kinds:
        kinds = [SLIDING] * len(kinds)
    window = {"sliding_window": f.get("swa_window_size") or f.get("sliding_window"), "use_sliding_window": True}
    read_elsewhere = dict.fromkeys(("is_causal", "final_logit_softcapping"))
    return {**f, **window, **read_elsewhere, "model_type": "qwen3", "layer_types": kinds}


def _spread(config: ModelConfig, base: ModelConfig) -> list[int]:
    """Returns the authors' default, which reads the outputs of as many layers as the head has."""
    if len(config.layers) == 1:
        return [len(base.layers) // 2]
    return np.linspace(1, len(base.layers) - 3, len(config.layers)).round().astype(int).tolist()


def _is_causal(f: Fields, window: int | None) -> bool:
    """Returns whether a layer is causal within a block. Unless the config says, only those typed as sliding are."""
    is_typed = window is not None and SLIDING in (f.get("layer_types") or ())
    stated = (f.get("is_causal"), f.get("causal"), is_typed and not f.get("sliding_window_non_causal"))
    return bool(next(each for each in stated if each is not None))


def _dspark_shapes(source: Source, f: Fields, config: ModelConfig, outputs: int) -> Shapes:
    rank = f.get("markov_rank") or 0
    shapes: Shapes = {PREDECESSORS: (config.vocab_size, rank), SUCCESSORS: (outputs, rank)} if rank else {}
    if source.has("confidence_head.proj"):
        shapes["confidence"] = (1, config.hidden_size + rank * bool(f.get("confidence_head_with_markov", True)))
    return shapes


def _take_dflash2(source: Source, f: Fields, config: ModelConfig, outputs: int) -> None:
    hidden_size = config.hidden_size
    rank = f["selector_rank"]
    shapes = ((config.vocab_size, rank), (outputs, rank), (rank, hidden_size))
    for (ours, theirs), shape in zip(SELECTOR.items(), shapes, strict=True):
        source.arrays[ours] = source.tensor(theirs, shape)
    taps = f["conv_kernel_size"]
    for ours, theirs in filter_names(len(config.layers)).items():
        source.take(
            {ours: f"{theirs}.kernel_projection"}, {ours: (2 * taps * hidden_size // f["conv_group_size"], hidden_size)}
        )
        source.arrays[f"{ours}.base"] = source.tensor(f"{theirs}.base_kernel", (2, taps, hidden_size))


def _split_rotary_pairs(arrays: dict[str, Any], head_size: int) -> None:
    """Interleaved RoPE turns neighbouring channels. With each head's even channels first, it is the usual one."""
    order = np.arange(head_size).reshape(-1, 2).T.ravel()
    for name, values in arrays.items():
        if {"query", "key", "query_norm", "key_norm"} & {*name.split(".")}:
            arrays[name] = values.reshape(-1, head_size, *values.shape[1:])[:, order].reshape(values.shape)
