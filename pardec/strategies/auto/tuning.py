"""Every constant of `auto`."""

import dataclasses
from typing import Any

from pardec.api import option


def _constant(default: float, help: str, low: float = 0, high: float = 1e6) -> Any:
    return option(default, help, low=low, high=high, quiet=True)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The constants of `auto`, which has each of them as an option. Costs are in plain passes of the target.

    Example:
        >>> strategy = pardec.Auto(max_cost_with_draft=1.2)
    """

    # What the planner expects before anything is decoded.
    min_megabytes: float = _constant(32.0, "A smaller model is decoded plainly: drafting costs more than its passes.")
    min_speed_up: float = _constant(1.08, "The expected speed-up must exceed this, to pay for the drafters' work.")
    seed_gain: float = _constant(0.25, "Tokens that lookup and recycling add for each doubling of a pass's width.")
    head_gain: float = _constant(3.0, "The factor by which a trained head raises seed_gain.")
    copy_acceptance: float = _constant(0.92, "The acceptance rate of the 4-bit copy that a row starts from.", high=1)
    model_acceptance: float = _constant(0.7, "The acceptance rate of the draft model that a row starts from.", high=1)

    # What it chooses.
    max_cost: float = _constant(2.2, "The cost of the widest pass that is verified.", low=1)
    max_cost_with_draft: float = _constant(1.42, "The cost of the widest pass when a model drafts.", low=1)
    draft_share: float = _constant(0.8, "A draft must promise this share of the cheap drafters' throughput.")
    cascade_cost: float = _constant(0.4, "Below this share of the copy's cost, the draft model drafts for the copy.")
    live_share: float = _constant(0.25, "The share of a batch's rows for which the tree is sized.", low=1e-6, high=1)
    prompt_vocabulary: int = _constant(8192, "Recycling learns the prompt's logits for this many first ids; 0 is all.")

    # The tree.
    beam: int = _constant(4, "Nodes that a draft pass expands at most.", low=2, high=32)
    rounds: int = _constant(6, "Draft passes in a step at most.", low=1, high=32)
    cascade_rounds: int = _constant(3, "Further passes that a second draft is allowed.", high=32)
    branches: int = _constant(2, "Children of each expanded node.", low=1, high=8)
    wide_tree: int = _constant(8, "In a tree of more nodes than this, each gets one more child.", low=1)
    subtree: int = _constant(6, "Nodes that the cheap drafters add in a round, their root included.", low=2, high=32)
    seed_score: float = _constant(0.02, "The cheap drafters' nodes with a lower score are no candidates.", high=1)

    # The scores.
    top_logits: int = _constant(8, "A draft's probability is shared among this many tokens.", low=1, high=64)
    copy_noise: float = _constant(0.15, "By how much the 4-bit copy's logits differ from the target's.", low=1e-6)
    model_noise: float = _constant(0.6, "By how much the draft model's logits differ from the target's.", low=1e-6)
    agreement: float = _constant(2.0, "How much a cheap drafter's odds on a token raise a draft's.")
    learning_rate: float = _constant(0.08, "The learning rate of the online calibration of all scores.", high=1)

    # The scheduler.
    decay: float = _constant(0.93, "The weight of the past in the running means, per step.", high=1)
    recovery: float = _constant(0.02, "The rate at which an unused draft regains its usual acceptance rate.", high=1)
    regrowth: float = _constant(2.5, "Rounds that the cheaper draft is expected to take after one of the better.")
    initial_tokens: float = _constant(2.6, "The acceptance length that a row starts from.", low=1)
    initial_cost: float = _constant(1.6, "The cost of a step that a row starts from.", low=1)
