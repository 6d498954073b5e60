"""What the objectives of masked models share: the mask, the canvas and the noise."""

import copy
import dataclasses
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Bool

from pardec.core.options import option
from pardec.errors import UsageError
from pardec.training.features import Example
from pardec.training.objectives.objective import Setup
from pardec.training.objectives.tokens import TokenObjective


@dataclasses.dataclass(frozen=True)
class MaskedObjective(TokenObjective):
    """Tunes a model to predict tokens at masks. `fitted` chooses the mask token."""

    mask_token: int | None = option(
        None, "The mask token's id. none is the model's own, or else the last special token that the data lacks.", low=0
    )
    all_masked: float = option(
        0.0,
        "The share of blocks or canvases that are wholly masked, as when their first pass sees them.",
        low=0,
        high=1,
    )

    def check(self, config: Any) -> None:
        super().check(config)
        if config.tuning == "masks" and self.mask_token is not None:
            raise UsageError("With tuning=masks, the mask is a token of its own. Leave out mask_token.")

    def fitted(self, setup: Setup) -> Self:
        bound = copy.copy(self)
        token = setup.base.vocab_size if setup.masks_only else self._spare_token(setup)
        vars(bound).update(mask_token=token, _setup=setup)
        return bound

    def _spare_token(self, setup: Setup) -> int:
        used = set(np.unique(np.concatenate([text.tokens for text in setup.texts])).tolist()) | {*setup.end_tokens}
        token = self.mask_token
        if token is None and setup.masking.token >= 0:
            token = setup.masking.token
        if token is None:
            spare = set(setup.special_tokens().values()) - used
            token = max((each for each in spare if each < setup.base.vocab_size), default=None)
        if token is None or token in used or token >= setup.base.vocab_size:
            raise UsageError(
                f"{self.name} needs a mask: an id below {setup.base.vocab_size} that the data does not use"
                f"{'' if token is None else f', unlike {token}'}. Set --config.options.mask_token."
            )
        return token

    @property
    def setup(self) -> Setup:
        return vars(self)["_setup"]

    @property
    def mask(self) -> int:
        assert self.mask_token is not None, "only the fitted objective knows it"
        return self.mask_token

    def continued(self, example: Example, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns all before the last answer, and that answer at the length `size` if it is longer or has ended.

        The padding is the first end token: that of the text, with which LLaDA's authors pad, and not that of the turn.
        """
        prompt, answer = example.split()
        size = min(size, self.setup.base.context - len(prompt))
        ends = self.setup.end_tokens
        filler = [ends[0]] * (size - len(answer)) if answer[-1] in ends else []
        return np.array(prompt), np.array((answer + filler)[:size])


@dataclasses.dataclass(frozen=True)
class DenoisingObjective(MaskedObjective):
    """Masks a random number of a block's tokens, as masked diffusion does."""

    weighting: Literal["bound", "uniform"] = option(
        "bound", "The masks' weights: bound is the likelihood bound's 1/t; uniform weighs all alike, with less noise."
    )

    def noise(self, size: int, rng: np.random.Generator) -> tuple[Bool[np.ndarray, " size"], float]:
        """Returns which of a block's tokens are masked, and a weight for each with which it weighs about `size`.

        Drawing their number gives the same bound as drawing a rate t, at less variance (LLaDA, eq. 14).
        """
        count = size if rng.random() < self.all_masked else int(rng.integers(1, size + 1))
        return rng.permutation(size) < count, size / count if self.weighting == "bound" else 2.0
