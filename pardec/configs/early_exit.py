"""The network of the config next_token, trained briefly so that its first layers can draft for it.

python -m pardec.train --config early_exit --workdir runs/early_exit

One core of an AMD EPYC (Zen 5): 2 minutes.
docs/speculation.md has the results.
The variant :accelerator has not been run; compiled for an L4, it needs 10.6 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import list_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return list_config_of(variant, "early_exit", default={"steps": 1500})
