"""Learn2PD's filter, for the model that the config `diffusion` has trained.

python -m pardec.train --config learn2pd --config.model=runs/diffusion --workdir runs/learn2pd

One core of an AMD EPYC (Zen 5): 3 minutes.
docs/unmasking_results.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 17.6 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "learn2pd",
        default={
            "model": "runs/diffusion",
            "data": "lists",
            "examples": 3000,
            "held_out": 200,
            "max_new_tokens": 32,
            "preparation_batch": 100,
            "optimizer": "adamw",
            "learning_rate": 0.02,
            "steps": 4000,
            "batch_size": 32,
            "evaluate_every": 2000,
            "checkpoint_every": 2000,
        },
        quick={"data": "lists", "max_new_tokens": 32},
        accelerator={
            "model": "GSAI-ML/LLaDA-8B-Instruct",
            "data": "openai/gsm8k",
            "examples": 2640,
            "preparation_batch": 8,
        },
    )
