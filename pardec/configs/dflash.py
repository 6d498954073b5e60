"""A DFlash head, which drafts a block in one pass. With --config.options.method it is DSpark or DFlash2.

python -m pardec.train --config dflash --workdir runs/dflash

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 9 minutes, after 11 to prepare what all heads share.
docs/trained_results.md has the results.
The variant :quick downloads no data.
The variant :accelerator has not been run.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    large = {"vocabulary": 8192, "block": 16, "anchors": 64, "layers": 3, "rank": 256, "decay": 0.87}
    return config_of(
        variant,
        "dflash",
        default={"steps": 500, "learning_rate": 2e-3, "evaluate_every": 125},
        accelerator={"learning_rate": 1e-3, "accumulation": 8, "options": large},
    )
