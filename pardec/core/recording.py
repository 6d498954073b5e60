"""Stand-ins for the model that watch a step's passes, so that no strategy counts or traces its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pardec.core.contracts import StrategyError, checked_array
from pardec.core.model import Cache, Model
from pardec.core.narrowing import narrowest_pass
from pardec.kernels.operands import Mask, Rule, Tokens, dense
from pardec.system.tracing import trace_level


class NodeScores(NamedTuple):
    """What a trace shows beside the first N nodes of a step's last pass, as a `Step`'s `node_scores`.

    Attributes:
        draft: The drafter's score for the path to each node.
        target: The target's probability of each node's token, after its parent.
        gained: The target's probability of each token that the step gave.

    Example:
        >>> scores = pardec.NodeScores(draft=tree.scores, target=probabilities, gained=jnp.exp(logprobs))
    """

    draft: Float[Array, "*B N"]
    target: Float[Array, "*B N"]
    gained: Float[Array, "*B N"]


class Call(NamedTuple):
    """The inputs of one pass."""

    tokens: Int[Array, "*B T"]  # -1 for embeddings
    positions: Int[Array, "*B T"]
    mask: Bool[Array, "*B T T"]
    scores: NodeScores | None = None


class _StandIn:
    def __init__(self, model: Model):
        self._model = model
        self.hidden_size = model.hidden_size
        self.num_layers = model.num_layers

    def embed(self, tokens: Array) -> Array:
        return self._model.embed(tokens)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return self._model.empty_cache(batch, capacity)


class Recorder(_StandIn):
    """Checks the inputs of a step's passes, and records them for the counters and the trace."""

    def __init__(self, model: Model, method: str, batch_size: int):
        super().__init__(model)
        self._method = method
        self._batch_size = batch_size
        self._level = trace_level()
        self._live_counts: list[Int[Array, " B"]] = []
        self.calls: list[Call] = []
        self.answers: list[Any] = []  # all that the model returned, in order
        self.node_scores: NodeScores | None = None

    def __call__(
        self, inputs: Array, positions: Array, mask: Mask, cache: Cache, widths: Sequence[int] = ()
    ) -> tuple[Array, Cache]:
        """Runs one pass, at the narrowest of `widths` that holds it."""
        if trace_level() != self._level:
            raise StrategyError(
                f"{self._method} calls the model inside a JAX loop or transformation, where passes cannot be counted. "
                "Call it directly; the engine repeats the step."
            )
        where = f"{self._method}: the model's"
        positions = checked_array(f"{where} positions", positions, jnp.int32, (self._batch_size, "tokens"))
        if not isinstance(mask, Rule):
            mask = checked_array(f"{where} mask", mask, jnp.bool_, (*positions.shape, positions.shape[1]))
        is_embedded = jnp.ndim(inputs) == 3
        dtype = jnp.float32 if is_embedded else jnp.int32
        shape: tuple[int | str, ...] = (*positions.shape, "hidden size") if is_embedded else positions.shape
        inputs = checked_array(f"{where} inputs", inputs, dtype, shape)
        # Only a trace reads the dense mask, so no other program computes it.
        self.calls.append(Call(jnp.full_like(positions, -1) if is_embedded else inputs, positions, dense(mask)))
        self._live_counts.append(Tokens(positions, mask).live().sum(1, jnp.int32))
        widths = () if isinstance(self._model, Replayer) else widths
        hidden, cache = narrowest_pass(self._model, inputs, positions, mask, cache, widths)
        self.answers.append((hidden, cache.pending))
        return hidden, cache

    def logits(self, hidden: Array, wanted: Array | None = None) -> Array:
        self.answers.append(self._model.logits(hidden, wanted))
        return self.answers[-1]

    def positions_run(self) -> Int[Array, "calls B"]:
        """Returns how many positions of each row were not padding, for each pass."""
        return jnp.array(self._live_counts, jnp.int32).reshape(-1, self._batch_size)


class Replayer(_StandIn):
    """Gives a recorded step's answers again at no cost, which leaves only the strategy's own work to time."""

    def __init__(self, model: Model, answers: Sequence[Any]):
        super().__init__(model)
        self._answers = iter(answers)

    def __call__(self, inputs: Array, positions: Array, mask: Array, cache: Cache) -> tuple[Array, Cache]:
        hidden, pending = next(self._answers)
        return hidden, cache.with_pending(pending)

    def logits(self, hidden: Array, wanted: Array | None = None) -> Array:
        return next(self._answers)
