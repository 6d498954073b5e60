"""SmolLM2-135M-Instruct becomes a better draft model for the 360M.

python -m pardec.train --config distillation --workdir runs/distillation

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 14 minutes, after 5 to write the answers.
docs/distillation.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 19.4 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import FULL_TUNING, config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "distillation",
        default={
            "tuning": "lora",
            "examples": 624,
            "held_out": 48,
            "steps": 576,
            "batch_size": 1,
            "model_learning_rate": 4e-4,
            "evaluate_every": 288,
            "options": {"teacher_temperature": 0.5},
        },
        quick={"examples": 48, "steps": 30, "batch_size": 1},
        accelerator={
            **FULL_TUNING,
            "model_learning_rate": 1e-4,
            "options": {"target": "HuggingFaceTB/SmolLM2-1.7B-Instruct"},
        },
    )
