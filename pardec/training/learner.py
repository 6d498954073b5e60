"""The weights being learnt, their optimiser, and one update."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from pardec.core.contracts import blaming
from pardec.core.resources import Resources
from pardec.kernels.mesh import place, sharding, to_host
from pardec.kernels.xla import Kernels
from pardec.models.heads.head import VOCABULARY, Head, is_matrix
from pardec.models.heads.stored import StoredHead
from pardec.models.network import Network
from pardec.training.objectives.heads import TEACHER
from pardec.training.objectives.objective import Metrics, Networks, Objective, Setup
from pardec.training.optimizers import make_optimizer
from pardec.training.shares import in_parts
from pardec.training.tuning import TunedModel

Tree = dict[str, dict[str, Array]]  # the arrays of "head" and of "model"


class State(NamedTuple):
    """All that a checkpoint holds. The order of the data and its noise follow from the step."""

    learnt: Tree
    optimizer: Any
    vocabulary: dict[str, Array]  # and the head's other frozen arrays: new answers might give another vocabulary


class Learner:
    """Holds the `state` of a head and a tuned model, and the compiled programs that update and measure it."""

    def __init__(
        self,
        config: ConfigDict,
        objective: Objective,
        setup: Setup,
        kernels: Kernels,
        tuned: TunedModel | None,
        target: Network | None = None,
        optimizer: optax.GradientTransformation | None = None,
        resources: Sequence[Any] = (),
    ):
        self._objective = objective
        self._kernels = kernels
        self._tuned = tuned
        self._parts = config.accumulation
        self._optimizer = optimizer or make_optimizer(config)
        mesh = kernels.mesh
        with blaming(f"{objective.name}.init"):
            self._head = objective.new_head(setup)

        head = {name: place(mesh, x.copy(), x.dtype) for name, x in (self._head.arrays if self._head else {}).items()}
        vocabulary = {name: head.pop(name) for name in (VOCABULARY, TEACHER, *objective.frozen) if name in head}
        if tuned is not None:
            model, frozen = tuned.load(setup.rng)
        else:
            shape = (setup.base.vocab_size, setup.base.hidden_size)
            table = setup.weights("embedding", "weight", shape).astype(np.float32)
            model = {}
            frozen = {"embedding": place(mesh, table * setup.base.embedding_scale, np.float32)}
        self._fixed: dict[str, Any] = {"model": frozen, "target": target, "resources": list(resources)}
        learnt = {"head": head, "model": model}
        state = State(learnt, self._optimizer.init(learnt), vocabulary)
        # Counters start on no device in particular; a checkpoint needs a layout for each array.
        anywhere = jax.local_devices()[0] if mesh is None else sharding(mesh)
        self.state = jax.tree.map(lambda x: x if mesh and x.committed else jax.device_put(x, anywhere), state)
        layout = jax.tree.map(lambda x: x.sharding, self.state)
        self._update = jax.jit(self._updated, donate_argnums=0, out_shardings=(layout, None))
        self._measure = jax.jit(lambda *arguments: self._mean(lambda *each: self._losses(*each)[1], *arguments))

    def update(self, batch: Any) -> dict[str, np.ndarray]:
        """Takes one step of the optimiser, and returns the metrics from before it."""
        self.state, metrics = self._update(self.state, self._fixed, in_parts(self._kernels.mesh, batch, self._parts))
        return to_host(metrics)

    def measure(self, batch: Any) -> dict[str, np.ndarray]:
        """Returns the metrics of a batch, and learns nothing."""
        fixed = self._fixed | {"head": self.state.vocabulary}
        return to_host(self._measure(self.state.learnt, fixed, in_parts(self._kernels.mesh, batch, self._parts)))

    def trace_update(self, batch: Any, device: jax.sharding.Sharding) -> jax.stages.Traced:
        """Returns the update as a program for a device that need not be at hand."""
        operands = self.state, self._fixed, in_parts(None, batch, self._parts)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device), operands)
        return jax.jit(self._updated, donate_argnums=0).trace(*shapes)

    def head(self, metrics: dict[str, np.ndarray]) -> StoredHead | None:
        """Returns the head as it is stored. A draft cannot change the output, so its matrices may be bfloat16."""
        if self._head is None:
            return None
        arrays = to_host(self.state.learnt["head"] | self.state.vocabulary)
        arrays = {
            name: x.astype(jnp.bfloat16) if is_matrix(name, x) else x for name, x in arrays.items() if name != TEACHER
        }
        return dataclasses.replace(self._head, arrays=arrays | self._objective.measured(metrics))

    def _updated(self, state: State, fixed: dict[str, Any], parts: Any) -> tuple[State, Metrics]:
        fixed = fixed | {"head": state.vocabulary}
        gradients, metrics = self._mean(jax.grad(self._losses, has_aux=True), state.learnt, fixed, parts)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.learnt)
        learnt: Any = optax.apply_updates(state.learnt, updates)
        return State(learnt, optimizer, state.vocabulary), metrics | {"gradient_norm": optax.tree.norm(gradients)}

    def _mean(self, function: Any, learnt: Tree, fixed: Tree, parts: Any) -> Any:
        """Returns the mean of `function` over the parts of a batch, which are computed one after the other."""
        of_part = functools.partial(function, learnt, fixed)
        first = jax.tree.map(lambda x: x[0], parts)
        if self._parts == 1:
            return of_part(first)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_part, first))
        total, _ = jax.lax.scan(lambda total, part: (optax.tree.add(total, of_part(part)), None), zeros, parts)
        return optax.tree.scale(1 / self._parts, total)

    def _losses(self, learnt: Tree, fixed: dict[str, Any], batch: Any) -> tuple[Array, Metrics]:
        model = None
        head = None
        untuned = None
        if self._tuned is not None:
            model = self._tuned.build(fixed["model"] | learnt["model"])
            untuned = self._tuned.build(fixed["model"]) if self._tuned.rank is not None else None
        if self._head is not None:
            head = Head.of(fixed["head"] | learnt["head"], self._head.sizes, self._kernels)
            head = head.over(fixed["model"]["embedding"].__getitem__ if model is None else model.embed)
        resources = Resources(dict(zip(self._objective.required_resources(), fixed["resources"], strict=True)))
        with blaming(f"The loss of {self._objective.name}"):
            loss, metrics = self._objective.losses(Networks(model, head, untuned, fixed["target"], resources), batch)
        return loss, {"loss": loss, **metrics}
