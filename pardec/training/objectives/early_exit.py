import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from pardec.core.options import option
from pardec.models.masking import Masking
from pardec.training.objectives.next_token import NextTokenObjective
from pardec.training.objectives.objective import Metrics, Networks
from pardec.training.objectives.tokens import Exercise


@dataclasses.dataclass(frozen=True)
class EarlyExitObjective(NextTokenObjective):
    """Earlier layers also learn to predict, through the model's own last norm and LM head (LayerSkip, 2404.16710)."""

    exits: int = option(
        4, "The number of layers that learn to exit, spread evenly. Each costs a product with the LM head.", low=1
    )
    exit_weight: float = option(1.0, "The weight of the early exits' mean loss, next to the last layer's.", low=0)

    def strategy(self, masking: Masking) -> str:
        return "self_speculative:method=exit"

    def losses(self, networks: Networks, batch: Exercise) -> tuple[Array, Metrics]:
        model = networks.model
        rows = jnp.arange(len(batch.tokens))[:, None]
        assert model is not None
        hidden, cache = model(
            jnp.asarray(batch.tokens), jnp.asarray(batch.positions), batch.rule, model.empty_cache(len(rows), 0)
        )

        def loss_of(normed: Array) -> Array:
            logits = model.logits(normed[rows, batch.sources], jnp.asarray(batch.weights > 0))
            return (optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels) * batch.weights).sum(1).mean()

        depth = len(cache.layer_inputs)
        layers = np.unique(np.linspace(0, depth, self.exits + 2)[1:-1].round().clip(1, depth - 1))
        early = jnp.stack([loss_of(model.final_norm(cache.layer_inputs[int(layer)])) for layer in layers]).mean()
        metrics = {"next_token_loss": loss_of(hidden), "exit_loss": early}
        return metrics["next_token_loss"] + self.exit_weight * early, metrics
