"""Compiles the loop's functions once per shape, with the weights as their arguments."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import jax
from jaxtyping import Array

from pardec.core import loop
from pardec.core.contracts import is_eager
from pardec.core.strategy import Model
from pardec.kernels.mesh import BY_ROW, constrain, sharding
from pardec.models.cache import Cache
from pardec.models.draft import DraftModel
from pardec.models.heads.head import Head
from pardec.models.masking import Masking
from pardec.runtime.costs import Machine
from pardec.system.folders import compilation_cache

Heads = Mapping[str, Head | DraftModel]


class Engine:
    """A model, its drafts, and the programs compiled for them. `derive` makes what a strategy needs beyond `heads`."""

    def __init__(
        self,
        model: Model,
        vocab_size: int,
        heads: Heads | None = None,
        masking: Masking | None = None,
        derive: Callable[["Engine", str], Any] | None = None,
    ):
        self.vocab_size, self.masking, self._derive = vocab_size, masking or Masking(), derive
        self._programs: dict[Hashable, Any] = {}
        self.machine = Machine  # or a stand-in with other costs
        self.measured: dict[str, list[float]] = {}  # see Machine
        self._take(model, heads or {})
        self.mesh = getattr(self.weights[0].sharding, "mesh", None)

    def with_weights_of(self, model: Model, heads: Heads | None = None) -> Self:
        """For a model and heads of the same architecture, sharing the compiled programs."""
        other = copy.copy(self)
        other._take(model, self.heads if heads is None else heads)
        return other

    def head(self, name: str) -> Any:
        if name not in self.heads and name not in self._derived:
            assert self._derive is not None
            with compilation_cache():  # quantizing runs programs
                self._derived[name] = self._derive(self, name)
        return self.heads[name] if name in self.heads else self._derived[name]

    def weights_for(self, strategy: Any) -> list[Array]:
        """What its programs take first."""
        return self._flattened(strategy)[0]

    def _take(self, model: Model, heads: Heads) -> None:
        self.model, self.heads = model, dict(heads)
        self._derived: dict[str, Any] = {}
        self._flat: dict[tuple[str, ...], tuple[list[Array], Any]] = {}
        self.weights = self.weights_for(None)

    def _flattened(self, strategy: Any) -> tuple[list[Array], Any]:
        """Kept, because flattening a module takes as long as a pass."""
        if (names := strategy.head_names() if strategy else ()) not in self._flat:
            self._flat[names] = jax.tree.flatten((self.model, {name: self.head(name) for name in names}))
        return self._flat[names]

    def program(
        self, function: Callable[..., Any], strategy: Any, *arguments: Any, donate: bool = False, **static: Hashable
    ) -> Any:
        """`function(model, strategy, *arguments, **static)`, compiled to take the weights and such arguments."""
        if is_eager():
            run = self._over_weights(function, strategy, static)
            return lambda weights, *arguments: run(weights, *jax.device_put(arguments))
        leaves, structure = jax.tree.flatten(arguments)
        key = (function, strategy, structure, *(leaf.shape for leaf in leaves), *static.items())
        if key not in self._programs:
            with compilation_cache():
                traced = self.trace(function, strategy, *arguments, donate=donate, **static)
                self._programs[key] = traced.lower().compile()
        return self._programs[key]

    def trace(
        self, function: Callable[..., Any], strategy: Any, *arguments: Any, donate: bool = False, **static: Hashable
    ) -> jax.stages.Traced:
        """The first step to a program. Weights and arguments may be mere shapes."""
        operands, options = (self.weights_for(strategy), *arguments), {}
        if self.mesh is not None:  # what the host passes is the same on every host
            whole = sharding(self.mesh)
            options["in_shardings"] = jax.tree.map(lambda x: getattr(x, "sharding", None) or whole, operands)
        run = self._over_weights(function, strategy, static)
        return jax.jit(run, donate_argnums=(1,) if donate else (), **options).trace(*operands)

    def _over_weights(self, function: Callable[..., Any], strategy: Any, static: dict[str, Any]) -> Callable[..., Any]:
        def program(weights: list[Array], *arguments: Any) -> Any:
            model, heads = jax.tree.unflatten(self._flattened(strategy)[1], weights)
            heads = {name: head.over(model.embed) if isinstance(head, Head) else head for name, head in heads.items()}
            result = function(model, strategy and strategy.with_heads(heads), *arguments, **static)
            return jax.tree.map(self._laid_out, result, is_leaf=lambda part: isinstance(part, loop.Loop | Cache))

        return program

    def _laid_out(self, result: Any) -> Any:
        """One layout between programs, so that they can follow each other. Every host gets all that it reads."""
        if isinstance(result, Cache):
            return result.laid_out()
        if not isinstance(result, loop.Loop):
            return constrain(self.mesh, result)
        read = constrain(self.mesh, result._replace(cache=None, state=None))  # type: ignore[arg-type]
        return read._replace(cache=result.cache.laid_out(), state=constrain(self.mesh, result.state, BY_ROW))
