"""An adapter on masks alone, with which set_block:verified=true is exact against the untuned model.

python -m pardec.train --config causal_masks --workdir runs/causal_masks

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 46 minutes, after at most 11 to write the answers.
docs/trained_results.md has the results.
The variants :ppd and :space have not been run on a real model.
The variant :accelerator has not been run; compiled for an L4, it needs 17.0 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "causal_masks",
        default={
            "tuning": "masks",
            "examples": 2304,
            "held_out": 24,
            "steps": 2280,
            "batch_size": 1,
            "model_learning_rate": 1.6e-3,
            "evaluate_every": 1140,
        },
        quick={"examples": 48, "steps": 30, "batch_size": 1, "options": {"groups": 16}},
        accelerator={"accumulation": 8, "remat": True},
        ppd={"lora_rank": 0, "model_learning_rate": 1e-2},
        space={"tuning": "lora", "options": {"block": 5, "groups": 32, "decay": 1.0, "teacher_temperature": 0.0}},
    )
