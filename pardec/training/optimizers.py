"""The optimisers of a head and a tuned model, each with its own learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from pardec.training.tuning import is_stacked

WARM_UP = 0.05
BY_TOKEN = {"output", "head", "embedding", "position_embedding"}


def make_optimizer(
    config: ConfigDict, is_endless: bool = False, knows_matrices: bool = True
) -> optax.GradientTransformation:
    """Returns the update of a tree with the arrays of "head" and of "model".

    Args:
        config: The run's config.
        is_endless: Whether the learning rate stays at its peak.
        knows_matrices: Without this, nothing has weight decay or Muon, as in the checkpoints of format version 1.
    """

    def is_matrix(path: Any, array: Array) -> bool:
        return knows_matrices and array.ndim == 2 + is_stacked(path[-1].key)

    def muon_axes(path: Any, array: Array) -> optax.contrib.MuonDimensionNumbers | None:
        """Muon suits neither vectors nor matrices with a row for each token."""
        if not is_matrix(path, array) or BY_TOKEN & {*path[-1].key.split(".")}:
            return None
        return optax.contrib.MuonDimensionNumbers(array.ndim - 1, array.ndim - 2)

    def optimizer(peak: float) -> optax.GradientTransformation:
        rising = max(1.0, WARM_UP * config.steps)

        def schedule(step: Any) -> Array:
            falling = (config.steps - step) / max(config.steps - rising, 1)
            return peak * jnp.minimum((step + 1) / rising, falling).clip(max=1)

        rate: Any = peak if is_endless else schedule
        if config.optimizer != "muon":
            return optax.adamw(
                rate,
                b2=0.95,
                nesterov=config.optimizer == "nadamw",
                weight_decay=config.weight_decay,
                mask=lambda tree: jax.tree.map_with_path(is_matrix, tree),
            )
        return optax.contrib.muon(
            rate,
            beta=0.9,
            adam_b2=0.95,
            weight_decay=config.weight_decay,
            consistent_rms=0.2,  # which makes Muon's steps as large as Adam's, so that they share a learning rate
            muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(muon_axes, tree),
        )

    parts = {"head": optimizer(config.learning_rate), "model": optimizer(config.model_learning_rate)}
    return optax.chain(optax.clip_by_global_norm(config.clip), optax.partition(parts, {name: name for name in parts}))
