"""What the papers of pardec.contrib train, each as a variant. All heads have the same small budget.

python -m pardec.train --config contrib:clover --workdir runs/clover

The base is SmolLM2-360M-Instruct, since the catalogue's other methods need a smaller model to draft for it.
The variants :hydra and :eagle are the built-in heads on that budget.
One core of an AMD EPYC (Zen 5): 3 minutes for :hydra to 38 for :long_spec, once the examples are prepared.
docs/catalogue.md has the results.
"""

from typing import Any

from ml_collections import ConfigDict

from pardec.errors import unknown
from pardec.training.config import default_config

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHARED: dict[str, Any] = {
    "model": TARGET,
    "examples": 1248,
    "held_out": 16,
    "steps": 380,
    "batch_size": 4,
    "evaluate_every": 380,
    "optimizer": "nadamw",
    "learning_rate": 1e-3,
}
WITH_DRAFT: dict[str, Any] = {"draft": "HuggingFaceTB/SmolLM2-135M-Instruct", "steps": 120}
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("hydra", "eagle", "clover", "amphista", "chimera", "fspad", "long_spec", "kangaroo")},
    "hidden_transfer": {"batch_size": 2},
    "specdec_plus_plus": WITH_DRAFT,
    "judge": WITH_DRAFT | {"answers": "given", "examples": 500, "learning_rate": 1e-2},
    "omni_draft": {
        "model": "distilbert/distilgpt2",
        "tuning": "lora",
        "batch_size": 1,
        "learning_rate": default_config().learning_rate,
        "options": {"target": TARGET},
    },
}


def get_config(variant: str = "") -> ConfigDict:
    if variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    return default_config(**SHARED | {"objective": variant} | VARIANTS[variant])
