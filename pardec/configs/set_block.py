"""A small set-block model for the list tasks.

python -m pardec.train --config set_block --workdir runs/set_block

One core of an AMD EPYC (Zen 5): 14 minutes, 6 for :sums and 34 for :gsm8k.
docs/unmasking_results.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 9.2 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import MUON, list_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return list_config_of(
        variant,
        "set_block",
        default=MUON | {"steps": 5000, "options": {"smallest_block": 8, "copies": 2, "all_masked": 0.3}},
        sums={"options": {"block": 8, "all_masked": 0.3}},
        gsm8k={"options": {"block": 4, "copies": 2, "all_masked": 0.3}},
    )
