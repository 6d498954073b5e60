"""A small masked diffusion model for the list tasks.

python -m pardec.train --config diffusion --workdir runs/diffusion

The results are in docs/benchmarks.md.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import masked_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return masked_config_of(variant, "diffusion", default={"steps": 4000, "options": {"all_masked": 0.2}})
