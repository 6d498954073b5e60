"""An EAGLE-3 layer, with training-time test.

python -m pardec.train --config eagle --workdir runs/eagle

One core of an AMD EPYC (Zen 5), with --dtype bfloat16: 6 minutes, after 11 to prepare what all heads share.
docs/trained_results.md has the results.
The variant :long takes 36 minutes there, after 16 more to prepare.
The variant :quick downloads no data.
The variant :accelerator has not been run; compiled for an L4, it needs 15.7 GiB.
"""

from ml_collections import ConfigDict

from pardec.configs._variants import config_of


def get_config(variant: str = "default") -> ConfigDict:
    deeper = {"vocabulary": 3072, "rollout": 3}
    return config_of(
        variant,
        "eagle",
        default={"steps": 500, "learning_rate": 2e-3, "evaluate_every": 125},
        long={"examples": 7440, "steps": 2000, "evaluate_every": 500, "options": deeper},
        accelerator={"learning_rate": 1e-3, "accumulation": 8, "options": {"vocabulary": 8192, "rollout": 7}},
    )
