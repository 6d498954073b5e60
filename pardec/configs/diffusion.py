"""A small masked diffusion model for the list tasks.

python -m pardec.train --config diffusion --workdir runs/diffusion

The results are in docs/benchmarks.md.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import masked_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return masked_config_of(
        variant,
        "diffusion",
        default={
            "model": "list_model",
            "data": "lists:copy,reverse,reverse,sort,sort,sort,sort,shuffle,shuffle,replace",
            "steps": 6500,
            "options": {"weighting": "uniform", "all_masked": 0.15},
        },
    )
