import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pardec.core.options import option
from pardec.errors import UsageError
from pardec.models.masking import Masking
from pardec.training.objectives.next_token import NextTokenObjective
from pardec.training.objectives.objective import Metrics, Networks, mean_of_rows
from pardec.training.objectives.tokens import Exercise, scored_logits


@dataclasses.dataclass(frozen=True)
class DistillationObjective(NextTokenObjective):
    """The model becomes a draft model: on a target's answers, its distribution q learns the target's p.

    See DistillSpec (Zhou et al. 2023, arXiv 2310.08461) and Direct Alignment (Goel et al. 2024, arXiv 2403.00858).
    """

    can_pack = False  # the loss is a mean over each example's tokens

    target: str = option("HuggingFaceTB/SmolLM2-360M-Instruct", "The model to draft for: a Hub id or a folder.")
    loss: Literal["kl", "tvd++"] = option(
        "kl", "The loss: kl is KL(target || draft), and tvd++ is Direct Alignment's policy gradient."
    )
    teacher_temperature: float = option(
        1.0, "The temperature of the target's distribution. A low one suits greedy decoding.", low=0.01
    )
    depth: int = option(4, "The number of draft tokens in a step, when acceptance is measured.", low=1, high=64)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.target, str) or not self.target:
            raise UsageError(f"The target must be a Hub id or a folder, not {self.target!r}.")

    def drafts_for(self) -> str:
        return self.target

    def strategy(self, masking: Masking) -> str:
        return f"draft_chain:depth={self.depth}"

    def losses(self, networks: Networks, batch: Exercise) -> tuple[Array, Metrics]:
        assert networks.model is not None and networks.target is not None
        counted: Any = batch.weights > 0
        shared = min(networks.model.vocab_size, networks.target.vocab_size)  # the rest is padding
        log_q = jax.nn.log_softmax(scored_logits(networks.model, batch, counted)[..., :shared])
        target_logits = scored_logits(networks.target, batch, counted)[..., :shared]
        log_p = jax.nn.log_softmax(target_logits / self.teacher_temperature)
        p = jnp.exp(log_p)
        q = jnp.exp(log_q)
        losses = (p * (log_p - log_q)).sum(-1) if self.loss == "kl" else tvd_plus_plus(p, q, counted)
        return mean_of_rows(losses, counted), {"acceptance_rate": mean_of_rows(jnp.minimum(p, q).sum(-1), counted)}


def tvd_plus_plus(p: Float[Array, "B A V"], q: Float[Array, "B A V"], counted: Bool[Array, "B A"]) -> Array:
    """Returns the total variation distance, scaled as if the reward 1[p(x) > q(x)] of x ~ q were standardised.

    The distance's gradient is the policy gradient of that reward. It is summed over all x here, and not sampled, so
    subtracting the reward's mean changes nothing, and only dividing by its deviation remains.
    """
    is_rewarded = p > q
    mean = ((q * is_rewarded).sum(-1) * counted).sum(1) / counted.sum(1).clip(1)
    deviation = jax.lax.stop_gradient(jnp.sqrt((mean * (1 - mean)).clip(1e-6)))
    return ((p - q) * is_rewarded).sum(-1) / deviation[:, None]
