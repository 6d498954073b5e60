"""Writes a trained EAGLE-3 or DFlash head in the layout of SGLang, or of vLLM's speculators."""

import contextlib
import json
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from pardec.errors import UsageError
from pardec.models.checkpoint import Checkpoint
from pardec.models.families.family import FULL, rope_parameters_of
from pardec.models.heads.dflash import PREDECESSORS, SUCCESSORS
from pardec.models.heads.head import VOCABULARY
from pardec.models.heads.published.dflash import SELECTOR, dflash_names, filter_names
from pardec.models.heads.published.eagle import TAPS, eagle_names
from pardec.models.heads.stored import StoredHead
from pardec.models.hub import read_json
from pardec.models.rope import read_rope, rope_type

Layout = Literal["sglang", "speculators"]


class Exported(NamedTuple):
    fields: dict[str, Any]  # of config.json
    tensors: dict[str, np.ndarray]

    def config_json(self) -> bytes:
        return json.dumps(self.fields, indent=2).encode() + b"\n"


def exported(head: StoredHead, base: Checkpoint, layout: Layout) -> Exported:
    writers = {"eagle": _eagle, "dflash": _dflash}
    if head.kind not in writers:
        raise UsageError(f"The layout of {layout} has no place for a {head.kind} head. Train eagle or dflash.")
    if base.masking.source:
        raise UsageError(
            f"{base.files.name} has an encoder, for which {layout} knows no head. Draft with it in pardec."
        )
    if base.config.embedding_scale != 1:
        raise UsageError(
            f"The head reads the scaled embeddings of {base.files.name}, and no field tells an engine so. "
            "Draft with it in pardec."
        )
    fields, tensors = writers[head.kind](head, base, layout)
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    return Exported(fields | {"dtype": "bfloat16"}, tensors)


def _eagle(head: StoredHead, base: Checkpoint, layout: Layout) -> Exported:
    taps = list(head.sizes["taps"])
    arrays = dict(head.arrays)
    if head.sizes["norm_taps"]:
        arrays |= {
            f"tap_norm_{number}.weight": np.ones(base.config.hidden_size, np.float32) for number in range(len(taps))
        }
    names = eagle_names("midlayer" if layout == "sglang" else "layers.0", len(taps))
    tensors = _renamed(arrays, names) | _vocabulary(head, base)
    layer = _layer_fields(head, base, head.sizes, "") | {"model_type": "llama", "num_hidden_layers": 1}
    fields = {"draft_vocab_size": len(arrays[VOCABULARY]), "fc_norm": head.sizes["norm_taps"]}
    if layout == "sglang":
        eagle_config = {TAPS: [tap - 1 for tap in taps], "use_aux_hidden_state": True}
        return Exported(
            {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": eagle_config} | layer | fields, tensors
        )
    # speculators 0.9 would leave a missing embedding uninitialised.
    tensors["embed_tokens.weight"] = _targets_table("embedding", base)
    fields |= {TAPS: taps, "norm_before_residual": False}  # vLLM would assume true
    return Exported(_speculators("eagle3", "Eagle3DraftModel", layer, base, drafts=3) | fields, tensors)


def _dflash(head: StoredHead, base: Checkpoint, layout: Layout) -> Exported:
    sizes = head.sizes
    depth = len(sizes["layers"])
    arrays = dict(head.arrays)
    scales = np.repeat(sizes["tap_scales"], base.config.hidden_size)  # powers of two, so nothing is rounded
    arrays["fuse.weight"] = (arrays["fuse.weight"] * scales).astype(arrays["fuse.weight"].dtype)
    layer = _layer_fields(head, base, sizes["layers"][0], "0.")
    layer |= {"model_type": "qwen3", "num_hidden_layers": depth, "layer_types": [FULL] * depth}
    name, own = _dflash_variant(head)
    own |= {"mask_token_id": sizes["mask_token"]}

    has_whole_vocabulary = layout == "sglang" or name == "DFlash2"
    if has_whole_vocabulary:
        _use_targets_lm_head(arrays, base)
    tensors = {} if has_whole_vocabulary else _vocabulary(head, base)
    if name == "DFlash2":
        bases = {f"{ours}.base": f"{theirs}.base_kernel" for ours, theirs in filter_names(depth).items()}
        tensors |= {theirs: arrays.pop(ours) for ours, theirs in (SELECTOR | bases).items()}
    tensors |= _renamed(arrays, dflash_names(depth))

    if layout == "speculators":
        drafts = sizes["block"] - (not sizes["shifted"])
        outputs = base.config.vocab_size if has_whole_vocabulary else len(arrays[VOCABULARY])
        own |= {"block_size": sizes["block"], "sample_from_anchor": sizes["shifted"]}
        own |= {"aux_hidden_state_layer_ids": list(sizes["taps"]), "draft_vocab_size": outputs}
        return Exported(_speculators(name.lower(), f"{name}DraftModel", layer, base, drafts) | own, tensors)

    own |= {"target_layer_ids": [tap - 1 for tap in sizes["taps"]]}
    own |= {"projector_type": "dspark"} if name == "DSpark" else {}
    fields = {"architectures": [f"{name}DraftModel"], "block_size": sizes["block"], "dflash_config": own}
    fields["num_target_layers"] = len(base.config.layers)
    return Exported(fields | layer, tensors)


def _dflash_variant(head: StoredHead) -> tuple[str, dict[str, Any]]:
    """Returns the name of the method, and the fields that only it has."""
    if (table := head.arrays.get(f"{PREDECESSORS}.weight")) is None:
        return "DFlash", {}
    if "selector.weight" not in head.arrays:
        confidence = dict.fromkeys(("enable_confidence_head", "confidence_head_with_markov"), True)
        return "DSpark", {"markov_rank": table.shape[1], "markov_head_type": "vanilla", **confidence}
    sides, taps, hidden_size = head.arrays["0.mlp_filter.base"].shape
    groups = len(head.arrays["0.mlp_filter.weight"]) // (sides * taps)
    selector = {"selector_rank": table.shape[1], "selector_top_k": head.sizes["candidates"]}
    return "DFlash2", {"conv_kernel_size": taps, "conv_group_size": hidden_size // groups, **selector}


def _use_targets_lm_head(arrays: dict[str, np.ndarray], base: Checkpoint) -> None:
    """Drops the head's LM head and widens its vocabulary, for a layout that stores neither."""
    config = base.stored_config()
    rows = _targets_table("embedding" if config.tied_embeddings else "head", base)
    vocabulary = arrays[VOCABULARY]
    if not np.array_equal(arrays.pop("output.weight"), rows[vocabulary].astype(ml_dtypes.bfloat16)):
        raise UsageError(
            "That layout drafts with the target's LM head, and this head has its own. Use one from pardec.train."
        )
    if (successors := arrays.get(f"{SUCCESSORS}.weight")) is not None:
        widened = np.zeros((config.vocab_size, successors.shape[1]), successors.dtype)
        widened[vocabulary] = successors
        arrays[f"{SUCCESSORS}.weight"] = widened


def _targets_table(module: str, base: Checkpoint) -> np.ndarray:
    return base.weights(module, "weight", (base.config.vocab_size, base.config.hidden_size))


def _renamed(arrays: dict[str, np.ndarray], names: dict[str, str]) -> dict[str, np.ndarray]:
    names = names | {"output": "lm_head"}
    parts = {name: name.rpartition(".") for name in arrays if name != VOCABULARY}
    return {f"{names[module]}.{tensor}": arrays[name] for name, (module, _, tensor) in parts.items()}


def _vocabulary(head: StoredHead, base: Checkpoint) -> dict[str, np.ndarray]:
    ids = head.arrays[VOCABULARY].astype(np.int64)
    if len(ids) == base.config.vocab_size:
        return {}
    return {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(base.config.vocab_size), ids)}


def _layer_fields(head: StoredHead, base: Checkpoint, attention: Any, prefix: str) -> dict[str, Any]:
    return {
        "vocab_size": base.config.vocab_size,
        "hidden_size": base.config.hidden_size,
        "intermediate_size": len(head.arrays[f"{prefix}up.weight"]),
        "num_attention_heads": len(head.arrays[f"{prefix}query.weight"]) // attention["head_size"],
        "num_key_value_heads": attention["kv_heads"],
        "head_dim": attention["head_size"],
        "hidden_act": "silu",
        "rms_norm_eps": head.sizes.get("epsilon", 1e-6),
        "max_position_embeddings": base.config.context,
        "tie_word_embeddings": False,
        **_rope_fields(base, attention),
    }


def _rope_fields(base: Checkpoint, attention: Any) -> dict[str, Any]:
    """A head stores frequencies, which are the target's or the plain ones. Every transformers reads these fields."""
    fields = _fields_of(base)
    with_defaults = {"rope_theta": 10_000.0, **base.family.defaults, **fields, **(fields.get("text_config") or {})}
    targets = rope_parameters_of(with_defaults, FULL)
    frequencies, magnitude = attention["rope"]
    for parameters in (targets, {"rope_theta": 10_000.0}):
        with contextlib.suppress(UsageError):
            rope = read_rope(parameters, attention["head_size"], base.config.context)
            is_same = np.allclose([*rope.frequencies, rope.magnitude], [*frequencies, magnitude], rtol=1e-5, atol=0)
            if is_same and "frequency_divisors" not in parameters:
                is_scaled = rope_type(parameters) != "default"
                return {"rope_theta": parameters["rope_theta"], "rope_scaling": parameters if is_scaled else None}
    raise UsageError(f"No config.json expresses the rotary embedding of {base.files.name}, which the head shares.")


def _speculators(kind: str, architecture: str, layer: dict[str, Any], base: Checkpoint, drafts: int) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        "speculators_model_type": kind,
        "transformer_layer_config": layer,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": {"name_or_path": base.files.name, "architectures": _fields_of(base).get("architectures", [])},
        },
    }


def _fields_of(base: Checkpoint) -> dict[str, Any]:
    return read_json(base.base.folder / "config.json") or {}
