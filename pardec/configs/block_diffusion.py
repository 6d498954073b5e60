"""A small block diffusion model for the list tasks.

python -m pardec.train --config block_diffusion --workdir runs/block_diffusion

The results are in docs/benchmarks.md.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import masked_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return masked_config_of(
        variant,
        "block_diffusion",
        default={"steps": 2400, "options": {"block": 8, "weighting": "uniform", "all_masked": 0.2}},
    )
