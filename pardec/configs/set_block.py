"""A small set-block model for the list tasks.

python -m pardec.train --config set_block --workdir runs/set_block

The results are in docs/benchmarks.md.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import masked_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return masked_config_of(
        variant,
        "set_block",
        default={"steps": 5000, "options": {"smallest_block": 8, "all_masked": 0.3}},
        sums={"options": {"block": 8, "all_masked": 0.3}},
    )
