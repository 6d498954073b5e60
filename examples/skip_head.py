import dataclasses

import numpy as np

import pardec
from pardec.training import HeadObjective


def draft_logits(head, hidden, root):
    """Returns logits for the token after the root, in training and in decoding."""
    return head.linear("output", hidden + head.linear("mix", head.norm(None, head.embed(root))))


@dataclasses.dataclass(frozen=True)
class SkipObjective(HeadObjective):
    def init(self, setup, output):
        return {"mix.weight": np.zeros((setup.base.width, setup.base.width)), "output.weight": output}

    def guesses(self, head, lesson):
        return [draft_logits(head, lesson.hidden, lesson.path(0)[..., 0])]


@dataclasses.dataclass(frozen=True)
class Skip(pardec.HeadDrafter):
    """Drafts the three likeliest next tokens."""

    def propose(self, state, row):
        tokens, probabilities = self.likeliest(draft_logits(self.head, state, row.root), 3)
        return pardec.Tree.branches(tokens[:, None], chances=probabilities[:, None])
