"""A draft model before its weights are read. `core/draft.py` has what a strategy calls."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

from pardec.kernels.xla import Kernels
from pardec.models.config import ModelConfig
from pardec.models.network import Network
from pardec.models.parameters import Weights

DRAFT_MODEL = "model"  # its kind among the drafts


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A draft model whose weights are not read yet."""

    kind: ClassVar[str] = DRAFT_MODEL
    config: ModelConfig
    weights: Weights
    vocab_size: int  # the target's
    digest: Callable[[], str] = str

    def build(self, kernels: Kernels) -> Network:
        return Network.read(self.config, kernels, self.weights)
