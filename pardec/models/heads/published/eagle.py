"""Reads EAGLE-3 as its authors, SpecForge, AngelSlim and speculators save it, and EAGLE-1 and -2."""

from typing import Any

from pardec.models.config import ModelConfig
from pardec.models.heads.eagle import eagle_shapes, usual_taps
from pardec.models.heads.layer import attention_sizes, layer_shapes
from pardec.models.heads.published.source import Source, layer_names
from pardec.models.heads.stored import StoredHead

TAPS = "eagle_aux_hidden_state_layer_ids"
# What NVIDIA's heads may set in `eagle_config`, with the values of the usual layer.
USUAL_LAYER = {
    **dict.fromkeys(("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"), (True,)),
    **dict.fromkeys(("use_mtp_layernorm", "eh_proj_before_attn"), (False,)),
    "parallel_draft_step": (1,),
}


def eagle_names(layer: str, taps: int) -> dict[str, str]:
    """Returns the published name of each of EAGLE-3's modules, given that of its layer."""
    return layer_names("", f"{layer}.") | {
        "fuse": "fc",
        "fuse_norm": "input_norm",
        **{f"tap_norm_{number}": f"fc_norm.{number}" for number in range(taps)},
        "token_norm": f"{layer}.input_layernorm",
        "state_norm": f"{layer}.hidden_norm",
        "final_norm": "norm",
    }


def read_eagle3(source: Source) -> StoredHead:
    fields = source.fields
    is_speculators = "transformer_layer_config" in fields
    source.require(fields.get("eagle_config") or {}, USUAL_LAYER)
    if "norm_output" in fields and not is_speculators:
        raise source.refusal(
            "its config.json has norm_output, which trainers use in two senses",
            'If each draft step reads the state after the final norm, replace it with "normed_state": true. '
            "If not, as in SpecForge, remove it.",
        )
    config = _one_layer(source, fields["transformer_layer_config"] if is_speculators else fields)
    taps = _taps(source, is_speculators)
    source.read_tensors()

    base_size = source.base.config.hidden_size
    attention = config.attentions[0]
    has_head_norms = any(name.endswith("q_norm.weight") for name in source.tensors)
    attention = attention.clone(query_key_norm=config.norm if has_head_norms else None)
    shapes = eagle_shapes(attention, config.hidden_size, config.layers[0].feed_forward.intermediate_size)
    shapes["fuse"] = (config.hidden_size, len(taps) * base_size)
    if fields.get("norm_before_fc"):
        shapes["fuse_norm"] = (len(taps) * base_size,)
    if fields.get("fc_norm"):
        shapes |= {f"tap_norm_{number}": (base_size,) for number in range(len(taps))}
    source.take(eagle_names("layers.0" if source.has("layers.0.hidden_norm") else "midlayer", len(taps)), shapes)
    source.take_vocabulary(config.hidden_size, needs_output=True)
    switches = {
        "norm_taps": bool(fields.get("fc_norm")),
        "normed_residual": bool(fields.get("norm_before_residual")),
        "normed_state": bool(fields.get("norm_output") or fields.get("normed_state")),
    }
    # Only those that are on, since a benchmark knows a head by its sizes too.
    switches = {"norm_taps": False} | {name: True for name, is_on in switches.items() if is_on}
    return source.head("eagle", _sizes(config) | switches | {"taps": taps})


def read_eagle1(source: Source) -> StoredHead:
    """EAGLE-2 has the same weights. Its layer has no first norm, and the target's LM head reads its bare output."""
    config = _one_layer(source, source.fields)
    hidden_size = config.hidden_size
    source.read_tensors()
    source.tensors.pop("layers.0.self_attn.rotary_emb.inv_freq", None)
    shapes = layer_shapes(config.attentions[0], hidden_size, config.layers[0].feed_forward.intermediate_size)
    source.take(layer_names("", "layers.0.") | {"join": "fc"}, shapes | {"join": (hidden_size, 2 * hidden_size)})
    source.take_vocabulary(hidden_size)
    return source.head("eagle", _sizes(config) | {"taps": ()})


def _one_layer(source: Source, fields: Any) -> ModelConfig:
    source.require(fields, {"num_hidden_layers": (1,), "hidden_act": ("silu",)})
    slides = fields.get("layer_types") == ["sliding_attention"]
    return source.architecture(fields | {"model_type": "mistral" if slides else "llama", "num_hidden_layers": 1})


def _sizes(config: ModelConfig) -> dict[str, Any]:
    return {"width": config.hidden_size, "epsilon": config.norm.epsilon, **attention_sizes(config.attentions[0])}


def _taps(source: Source, is_speculators: bool) -> tuple[int, ...]:
    """Some trainers number the layers' inputs and others their outputs; a wrong choice would only spoil the drafts."""
    fields = source.fields
    known = [
        ("tapped_layer_inputs", fields, False),
        (TAPS, fields if is_speculators else {}, False),
        (TAPS, fields.get("eagle_config") or {}, True),  # SpecForge
        ("aux_hidden_states_layer_ids", fields, True),  # AngelSlim
    ]
    for field, place, counts_outputs in known:
        if place.get(field):
            return source.taps(field, place[field], counts_outputs)
    usual = usual_taps(len(source.base.config.layers))
    if fields.get(TAPS) not in (None, [], list(usual), [tap - 1 for tap in usual]):
        raise source.refusal(
            f"it names the layers {fields[TAPS]}, without saying whether it reads their inputs or their outputs",
            'Add "tapped_layer_inputs": [a, b, c] to its config.json, counting from 0.',
        )
    return usual
