"""Which arrays get Muon, and which weight decay."""

import jax
import numpy as np
import pytest

from pardec.training import default_config
from pardec.training.optimizers import make_optimizer

SHAPES = {
    "head": {"mix.weight": (8, 12), "output.weight": (8, 12), "norm.weight": (12,)},
    "model": {"layers.query.weight": (2, 8, 12), "layers.norm.weight": (2, 12), "embedding.weight": (8, 12)},
}
HIDDEN = {"mix.weight", "layers.query.weight"}


def first_updates(gradient_of, **keys):
    """By name, from weights of 1 at a learning rate of 1."""
    weights, gradients = (
        {part: {name: make(shape) for name, shape in shapes.items()} for part, shapes in SHAPES.items()}
        for make in (np.ones, gradient_of)
    )
    optimizer = make_optimizer(default_config(learning_rate=1.0, model_learning_rate=1.0, **keys), is_endless=True)
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(weights), weights)
    return updates["head"] | updates["model"]


def test_muon_orthogonalises_each_layers_hidden_matrices_and_leaves_the_rest_to_adam():
    def gradient_of(shape):
        return np.random.default_rng(0).normal(size=shape)

    for name, update in first_updates(gradient_of, optimizer="muon").items():
        gradient = gradient_of(update.shape)
        if name in HIDDEN:
            left, _, right = np.linalg.svd(gradient, full_matrices=False)
            singular = -left.swapaxes(-1, -2) @ update @ right.swapaxes(-1, -2) / (0.2 * 12**0.5)
            np.testing.assert_allclose(singular, np.broadcast_to(np.eye(8), singular.shape), atol=0.35, err_msg=name)
        else:
            np.testing.assert_allclose(update / np.abs(update).max(), -np.sign(gradient), atol=1e-3, err_msg=name)


def test_nadamw_is_what_a_checkpoint_of_version_1_calls_muon():
    weights = {"head": {"mix.weight": np.ones((8, 12))}, "model": {}}
    now = make_optimizer(default_config(optimizer="nadamw"))
    then = make_optimizer(default_config(optimizer="muon", weight_decay=0.1), knows_matrices=False)
    gradients = jax.tree.map(lambda x: np.random.default_rng(0).normal(size=x.shape), weights)
    updates = [jax.jit(each.update)(gradients, each.init(weights), weights)[0] for each in (now, then)]
    np.testing.assert_allclose(*(each["head"]["mix.weight"] for each in updates), rtol=1e-6)


@pytest.mark.parametrize(
    ("optimizer", "decayed"), [("muon", HIDDEN), ("adamw", HIDDEN | {"output.weight", "embedding.weight"})]
)
def test_weight_decay_shrinks_matrices(optimizer, decayed):
    for name, update in first_updates(np.zeros, optimizer=optimizer, weight_decay=0.25).items():
        np.testing.assert_allclose(update, -0.25 * (name in decayed), err_msg=name)
