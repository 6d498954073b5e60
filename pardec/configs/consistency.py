"""Consistency tuning by LoRA, for Jacobi decoding.

python -m pardec.train --config consistency --workdir runs/consistency

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 21 minutes, after 5 to collect the trajectories.
docs/trained_results.md has the results.
The variant :quick downloads no data.
The variant :accelerator has not been run; compiled for an L4, it needs 10.3 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import FULL_TUNING, config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "consistency",
        default={
            "tuning": "lora",
            "examples": 864,
            "steps": 776,
            "batch_size": 1,
            "model_learning_rate": 7e-4,
            "evaluate_every": 776,
            "options": {"next_token_target": "base", "augment": True, "filter_repetition": True},
        },
        quick={"examples": 48, "steps": 30, "batch_size": 1, "model_learning_rate": 1e-3},
        accelerator={
            **FULL_TUNING,
            "model_learning_rate": 2e-5,
            "options": {
                "loss": "forcing",
                "block": 16,
                "noise_window": 8,
            },
        },
    )
