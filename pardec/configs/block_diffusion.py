"""A small block diffusion model for the list tasks.

python -m pardec.train --config block_diffusion --workdir runs/block_diffusion

One core of an AMD EPYC (Zen 5): 12 minutes, and 29 for :gsm8k.
docs/unmasking_results.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 9.7 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import MUON, list_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return list_config_of(
        variant,
        "block_diffusion",
        default=MUON | {"steps": 5500, "options": {"block": 4, "copies": 2, "weighting": "uniform"}},
        gsm8k={"options": {"block": 8, "weighting": "uniform", "all_masked": 0.2, "corruption": 0.1}},
    )
