import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from pardec.core.options import option
from pardec.errors import UsageError
from pardec.models.masking import Masking
from pardec.training.features import Example
from pardec.training.objectives.masked import MaskedObjective
from pardec.training.objectives.next_token import write_clean
from pardec.training.objectives.objective import Metrics, Networks
from pardec.training.objectives.tokens import Exercise, Sheet


@dataclasses.dataclass(frozen=True)
class CausalMasksObjective(MaskedObjective):
    """Masks follow a token under causal attention, and each predicts the token after its own position.

    That is SPACE's form (Yi et al. 2024, arXiv 2402.11809). Here many groups of masks share one clean text.
    """

    adapts_masks = True
    can_pack = False  # the teacher's slots are found by position

    block: int = option(4, "The number of masks in a group, which is the most draft tokens of a pass.", low=1, high=8)
    groups: int = option(48, "The number of groups in an example, after random tokens of its answers.", low=1)
    decay: float = option(0.8, "Each mask's loss weighs this much of the one before.", low=0.01)
    teacher_temperature: float = option(
        0.5, "Distil the model's next-token distribution at this temperature; 0 learns the text.", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.all_masked:
            raise UsageError("A group of causal_masks is always wholly masked. Leave out all_masked.")

    def masking(self, before: Masking) -> Masking:
        return Masking("set_block", self.mask, shifted=True, block=self.block)

    def strategy(self, masking: Masking) -> str:
        return f"set_block:verified=true,block={self.block}"

    def sheet(self, example: Example, lengths: tuple[int, int], rng: np.random.Generator) -> Sheet:
        room = self.groups * self.block
        sheet = Sheet(lengths[0] - 1 + room, room + lengths[1] * (not self.setup.masks_only))
        write_clean(sheet, example, 0 if self.setup.masks_only else 1 / lengths[1])
        ahead = np.arange(self.block)
        weights = self.decay**ahead / (self.decay**ahead).sum() / min(self.groups, lengths[1])
        for first in np.sort(rng.permutation(np.flatnonzero(example.is_answer[2:]) + 1)[: self.groups]):
            positions = (first + ahead)[: example.is_answer[first + 1 :].cumprod().sum()]
            slots = sheet.add_inputs(np.full(len(positions), self.mask), positions, first, positions, fork=first)
            sheet.score(slots, example.tokens[positions + 1], weights[: len(slots)], at_mask=True)
        return sheet

    def losses(self, networks: Networks, batch: Exercise) -> tuple[Array, Metrics]:
        model = networks.model
        assert model is not None
        rows = jnp.arange(len(batch.tokens))[:, None]
        tokens, positions, at_mask = map(jnp.asarray, (batch.tokens, batch.positions, batch.at_mask))
        hidden, _ = model(tokens, positions, batch.rule, model.empty_cache(len(rows), 0))
        logits = model.logits(hidden[rows, batch.sources], jnp.asarray(batch.weights > 0))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        if self.teacher_temperature:  # in the clean text, a slot is a position
            teacher = jax.lax.stop_gradient(model.logits(hidden[rows, positions[rows, batch.sources]], at_mask))
            distilled = optax.softmax_cross_entropy(logits, jax.nn.softmax(teacher / self.teacher_temperature))
            losses = jnp.where(at_mask, distilled, losses)

        is_right = jnp.take_along_axis(logits, batch.labels[..., None], 2)[..., 0] == logits.max(2)
        ahead = (positions - batch.rule.fork)[rows, batch.sources]
        accepted = is_right & at_mask
        acceptance = []
        for place in range(self.block):  # the masks of a group are neighbours
            accepted = accepted & (ahead == place)
            acceptance.append(accepted.sum() / (at_mask & (ahead == place)).sum().clip(1))
            accepted = jnp.roll(accepted, 1, 1) & is_right & at_mask
        metrics = {"accuracy": acceptance[0], "acceptance": jnp.stack(acceptance)}
        return (losses * batch.weights).sum(1).mean(), metrics
