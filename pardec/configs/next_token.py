"""A small autoregressive model for the list tasks: the reference, and a judge for apd.

python -m pardec.train --config next_token --workdir runs/next_token

One core of an AMD EPYC (Zen 5): 5 minutes.
docs/unmasking_results.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 9.4 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import list_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return list_config_of(variant, "next_token", default={"steps": 5000})
