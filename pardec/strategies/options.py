"""Options that several strategies share."""

from typing import Any

from pardec.api import MAX_NODES, option

POLICY_HELP = "NAME[:NUMBER]: which positions a pass unmasks."
VERIFIER_HELP = "NAME[:NUMBER]: the rule that accepts draft tokens, and sets the guarantee."


def nodes_option(accelerator: int, default: int = 8) -> Any:
    return option(default, "Positions in a pass at most.", accelerator=accelerator, low=1, high=MAX_NODES)


def min_score_option() -> Any:
    return option(0.06, "Nodes with a lower score are not verified.", accelerator=0.0, low=0, high=1)


def beam_option(default: int) -> Any:
    return option(default, "Nodes expanded at each depth, and children of each.", accelerator=10, low=1, high=32)


def depth_option() -> Any:
    return option(4, "Draft tokens in a row at most.", accelerator=8, low=1, high=16)
