"""Medusa's heads on the frozen base.

python -m pardec.train --config medusa --workdir runs/medusa

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 1 minute, after 11 to prepare what all heads share.
docs/trained_results.md has the results.
The variant :quick downloads no data.
The variant :accelerator has not been run; compiled for an L4, it needs 13.3 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "medusa",
        default={"steps": 250},
        accelerator={"learning_rate": 1e-3, "options": {"vocabulary": 8192, "heads": 5}},
    )
