"""A small masked diffusion model for the list tasks.

python -m pardec.train --config diffusion --workdir runs/diffusion

One core of an AMD EPYC (Zen 5): 12 minutes.
docs/unmasking_results.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 9.4 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import list_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return list_config_of(
        variant,
        "diffusion",
        default={
            "model": "list_model",
            "data": "lists:copy,reverse,reverse,sort,sort,sort,sort,shuffle,shuffle,replace",
            "steps": 6500,
            "options": {"weighting": "uniform", "all_masked": 0.15},
        },
    )
