"""Compiles the loop's functions once per shape, with the weights and resources as their arguments."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from pardec.core import loop
from pardec.core.contracts import blaming, is_eager
from pardec.core.model import Cache, Model
from pardec.core.resources import NO_RESOURCES, Resource, Resources, declared_resources
from pardec.kernels.mesh import BY_ROW, constrain, gathered, place, sharding
from pardec.models.heads.head import Head
from pardec.models.masking import Masking
from pardec.models.network import Network
from pardec.runtime import executables, swept
from pardec.runtime.costs import MeasuredMachine
from pardec.runtime.prefixes import PrefixStore
from pardec.runtime.program_store import ProgramStore
from pardec.runtime.resources import ResourceLoader
from pardec.system.folders import compilation_cache
from pardec.text.tokenizer import Tokenizer

Legacies = dict[Any, list[Any]]  # by strategy, the `Lasting` values of the last row that finished


class Engine:
    """A model, what `--draft` gave by kind, and the programs compiled for them."""

    def __init__(
        self,
        model: Model,
        vocab_size: int,
        heads: Mapping[str, Any] | None = None,
        masking: Masking | None = None,
        tokenizer: Tokenizer | None = None,
    ):
        self.vocab_size = vocab_size
        self.masking = masking or Masking()
        self.tokenizer = tokenizer or Tokenizer()
        self.machine = MeasuredMachine  # or a stand-in with other costs
        self.measured: dict[Hashable, list[float]] = {}  # see MeasuredMachine
        self._programs = ProgramStore()
        self._unshared: set[Hashable] = set()
        self._take(model, heads or {})
        self.mesh = getattr(getattr(model, "kernels", None), "mesh", None)

    @property
    def weights(self) -> list[Array]:
        """The target's arrays."""
        return self.weights_for(None)

    @property
    def decoder_weights(self) -> list[Array]:
        """The arrays that a pass reads, which leaves out an encoder's."""
        if not isinstance(self.model, Network):
            return self.weights
        return jax.tree.leaves({name: part for name, part in self.model.params.items() if name != "encoder"})

    @property
    def has_equal_bits(self) -> bool:
        """Whether the target is pardec's own transformer on the CPU kernels."""
        return isinstance(self.model, Network) and self.model.kernels.has_equal_bits

    @functools.cached_property
    def cache_bytes_per_token(self) -> int:
        def cache_bytes(capacity: int) -> int:
            shapes = jax.eval_shape(lambda: self.model.empty_cache(1, capacity))
            return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))

        return cache_bytes(2) - cache_bytes(1)

    def with_weights_of(self, model: Model, heads: Mapping[str, Any] | None = None) -> Self:
        """Returns an engine for a model and heads of the same architecture, which shares the compiled programs."""
        other = copy.copy(self)
        other._take(model, self.heads if heads is None else heads)
        return other

    def resource(self, key: Resource[Any]) -> Any:
        """Returns a resource's value, which is loaded at first use."""
        if key in self.spare:
            self._loaded.setdefault(key, self.spare[key])
        if key not in self._loaded:
            with blaming(f"{type(key).__name__}.load"), compilation_cache():  # quantizing runs programs
                value = key.load(ResourceLoader(self.model, self.vocab_size, self.heads, self.tokenizer))
            self._loaded[key] = jax.tree.map(self._on_device, value)
        return self._loaded[key]

    def weights_for(self, strategy: Any) -> list[Array]:
        """Returns what a strategy's programs take first."""
        return self._flattened(strategy)[0]

    def program(
        self, function: Callable[..., Any], strategy: Any, *arguments: Any, donate: bool = False, **static: Hashable
    ) -> Any:
        """Compiles `function(model, strategy, *arguments, **static)`, to take the weights and such arguments."""
        if is_eager():
            run = self._over_weights(function, strategy, static)
            return lambda weights, *arguments: run(weights, *jax.device_put(arguments))
        shared, fractions = swept.split(strategy)
        if fractions and (function, shared) not in self._unshared:

            def at_point(model: Model, strategy: Any, *arguments: Any, **static: Hashable) -> Any:
                return function(model, swept.joined(strategy, arguments[-1]), *arguments[:-1], **static)

            # A strategy that needs a fraction in Python is compiled for each point. Any other fault then comes again.
            with contextlib.suppress(Exception):
                name = (function, shared, *self._flattened(strategy)[1:])
                compiled = self._compiled(name, at_point, strategy, (*arguments, fractions), donate, static)
                return lambda *arguments: compiled(*arguments, fractions)
            self._unshared.add((function, shared))
        return self._compiled((function, strategy), function, strategy, arguments, donate, static)

    def _compiled(
        self,
        name: tuple[Hashable, ...],
        function: Callable[..., Any],
        strategy: Any,
        arguments: tuple[Any, ...],
        donate: bool,
        static: dict[str, Hashable],
    ) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = (*name, structure, *map(np.shape, leaves), *static.items())

        def lower() -> jax.stages.Lowered:
            return self.trace(function, strategy, *arguments, donate=donate, **static).lower()

        def compile() -> Any:
            if not self.has_equal_bits:
                with compilation_cache():
                    return lower().compile()
            weights, form, _ = self._flattened(strategy)
            return executables.kept((*name, form, donate, static), (weights, *arguments), lower)

        return self._programs.get(key, compile)

    def trace(
        self, function: Callable[..., Any], strategy: Any, *arguments: Any, donate: bool = False, **static: Hashable
    ) -> jax.stages.Traced:
        """Takes the first step to a program. Weights and arguments may be mere shapes."""
        operands = (self.weights_for(strategy), *arguments)
        options = {}
        if self.mesh is not None:  # what the host passes is the same on every host
            whole = sharding(self.mesh)
            options["in_shardings"] = jax.tree.map(lambda x: getattr(x, "sharding", None) or whole, operands)
        run = self._over_weights(function, strategy, static)
        return jax.jit(run, donate_argnums=(1,) if donate else (), **options).trace(*operands)

    def _take(self, model: Model, heads: Mapping[str, Any]) -> None:
        self.model: Any = model
        self.heads = dict(heads)
        self.prefixes = PrefixStore()
        self.legacies: Legacies = {}
        self.spare: dict[Resource[Any], Any] = {}  # loaded to be timed, and dropped unless the plan takes it
        self._loaded: dict[Resource[Any], Any] = {}
        self._flat: dict[Hashable, tuple[list[Array], Any, tuple[Resource[Any], ...]]] = {}

    def _on_device(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return place(self.mesh, leaf, leaf.dtype)
        return gathered(leaf) if self.mesh is None else leaf  # a wrapped model's parameters may lie on a mesh

    def _flattened(self, strategy: Any) -> tuple[list[Array], Any, tuple[Resource[Any], ...]]:
        """The result is kept, because the host needs it at every visit."""
        if strategy not in self._flat:
            keys = declared_resources(strategy) if strategy else ()
            model = jax.tree.map(self._on_device, self.model)
            self._flat[strategy] = *jax.tree.flatten((model, list(map(self.resource, keys)))), keys
        return self._flat[strategy]

    def _over_weights(self, function: Callable[..., Any], strategy: Any, static: dict[str, Any]) -> Callable[..., Any]:
        _, structure, keys = self._flattened(strategy)

        def program(weights: list[Array], *arguments: Any) -> Any:
            model, values = jax.tree.unflatten(structure, weights)
            resources = resources_for(model, dict(zip(keys, values, strict=True)))
            result = NO_RESOURCES.placed_in(function(model, strategy, *resources.placed_in(arguments), **static))
            if self.mesh is None:
                return result
            return jax.tree.map(self._laid_out, result, is_leaf=lambda part: isinstance(part, loop.Loop | Cache))

        return program

    def _laid_out(self, result: Any) -> Any:
        """Gives a result the one layout between programs, in which every host gets all that it reads."""
        if hasattr(result, "laid_out"):
            return result.laid_out()
        if not isinstance(result, loop.Loop):
            return constrain(self.mesh, result)
        read = constrain(self.mesh, result._replace(cache=None, state=None))
        state = jax.tree.map(self._state_laid_out, result.state, is_leaf=lambda part: isinstance(part, Cache))
        return read._replace(cache=result.cache.laid_out(), state=state)

    def _state_laid_out(self, part: Any) -> Any:
        return part.laid_out() if isinstance(part, Cache) else constrain(self.mesh, part, BY_ROW)  # type: ignore[attr-defined]


def resources_for(model: Model, values: Mapping[Resource[Any], Any]) -> Resources:
    """Returns the resources as a strategy sees them: a head shares the target's embedding and LM head."""
    resources = dict(values)
    for key, value in values.items():
        if isinstance(value, Head):  # only then must a user's model have `embed`
            resources[key] = value.over(Partial(type(model).embed, model), Partial(type(model).logits, model))
    return Resources(resources)
