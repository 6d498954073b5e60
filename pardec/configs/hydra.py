"""Hydra's heads, distilled from the frozen base.

python -m pardec.train --config hydra --workdir runs/hydra

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 2 minutes, after 11 to prepare what all heads share.
docs/trained_results.md has the results.
The variant :quick downloads no data.
The variant :accelerator has not been run; compiled for an L4, it needs 16.2 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    return config_of(
        variant,
        "hydra",
        default={"steps": 380, "evaluate_every": 190},
        accelerator={
            "learning_rate": 1e-3,
            "options": {"vocabulary": 8192, "heads": 4, "blocks": 2, "hidden_width": 4096},
        },
    )
