"""The model of the config next_token, trained so that its first layers can draft for it.

python -m pardec.train --config early_exit --workdir runs/early_exit

It has not been run at this size.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import masked_config_of


def get_config(variant: str = "default") -> ConfigDict:
    return masked_config_of(variant, "early_exit", default={"steps": 5000})
