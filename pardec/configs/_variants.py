"""What the variants of all shipped configs share."""

from typing import Any

from ml_collections import ConfigDict

from pardec.errors import unknown
from pardec.training.config import default_config

SHARED: dict[str, dict[str, Any]] = {
    "default": {},
    "quick": {"data": "sums", "examples": 96, "held_out": 8, "max_new_tokens": 48, "steps": 60, "batch_size": 8},
    "accelerator": {
        "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "examples": 7424,
        "held_out": 128,
        "max_new_tokens": 256,
        "preparation_batch": 32,
        "steps": 2000,
        "batch_size": 32,
        "evaluate_every": 500,
        "checkpoint_every": 250,
    },
}

# With AdamW's moments in float32, the 1.7B would need 27 GB before any activations.
FULL_TUNING: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "tuning": "full",
    "remat": True,
    "optimizer": "adamw",
    "accumulation": 8,
}


def config_of(variant: str, objective: str, **variants: dict[str, Any]) -> ConfigDict:
    """Returns the objective's `default` keys, changed by the variant for all objectives and then for this one."""
    if variant not in SHARED | variants:
        raise unknown("variant", variant, SHARED | variants)
    keys = {"optimizer": "nadamw"} | variants["default"] | SHARED.get(variant, {}) | variants.get(variant, {})
    return default_config(**{"objective": objective} | keys)


LISTS: dict[str, Any] = {
    "model": "causal_list_model",
    "from_scratch": True,
    "tuning": "full",
    "data": "lists:copy,reverse,reverse,sort,sort,shuffle,shuffle,shuffle,shuffle,replace",  # the hard ones more often
    "answers": "given",
    "examples": 100_000,
    "held_out": 100,
    "max_new_tokens": 32,
    "batch_size": 32,
    "model_learning_rate": 3e-3,
    "evaluate_every": 2500,
    "checkpoint_every": 500,
}
# With Adam, a causal model keeps repeating an item in about one shuffle of seven.
MUON: dict[str, Any] = {"optimizer": "muon", "model_learning_rate": 8e-3, "weight_decay": 0.05}
# These two adapt SmolLM2, in place of LISTS.
SUMS: dict[str, Any] = {
    "tuning": "lora",
    "data": "sums",
    "answers": "given",
    "held_out": 24,
    "max_new_tokens": 32,
    "batch_size": 2,
    "steps": 300,
    "evaluate_every": 150,
}
GSM8K: dict[str, Any] = {
    "tuning": "lora",
    "examples": 528,
    "held_out": 24,
    "batch_size": 1,
    "steps": 504,
    "evaluate_every": 504,
}


def list_config_of(variant: str, objective: str, **variants: dict[str, Any]) -> ConfigDict:
    """Returns a config from scratch on the list tasks. `sums`, `gsm8k` and `accelerator` tune a pretrained model."""
    lists = LISTS | variants["default"]
    keys = {
        "default": lists,
        "quick": lists | {"examples": 4000, "held_out": 40, "steps": 150},
        "sums": SUMS,
        "gsm8k": GSM8K,
        "accelerator": SHARED["accelerator"] | {"answers": "given", "model_learning_rate": 1e-4} | FULL_TUNING,
    }
    if variant not in keys:
        raise unknown("variant", variant, keys)
    return default_config(**{"objective": objective, "optimizer": "nadamw"} | keys[variant] | variants.get(variant, {}))
