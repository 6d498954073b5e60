"""A layer for multi-token prediction, for a model that comes without one.

python -m pardec.train --config mtp --workdir runs/mtp

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 8 minutes, after 11 to prepare what all heads share.
docs/trained_results.md has the results.
The variant :quick downloads no data.
The variant :accelerator has not been run.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "mtp",
        default={"steps": 500, "learning_rate": 2e-3, "evaluate_every": 125},
        accelerator={"learning_rate": 1e-3, "accumulation": 8, "options": {"vocabulary": 8192}},
    )
