"""What the loop asks of a decoding method."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from pardec.core.definitions import check_definition, default_name
from pardec.core.machine import Machine
from pardec.core.model import Cache, Model
from pardec.core.options import SWEPT, check_options, is_quiet_default, spelled
from pardec.core.recording import NodeScores
from pardec.core.resources import Resource
from pardec.core.row import Row
from pardec.errors import UsageError
from pardec.models.masking import CAUSAL, Kind, Masking

State = Any  # a strategy's own pytree of arrays, whose shapes never change
Guarantee = Literal["exact", "distribution", "lossy"]

USUAL_STRATEGIES: dict[Kind, str] = {
    "autoregressive": "auto",
    "set_block": "set_block",
    "block_diffusion": "diffusion",
    "diffusion": "diffusion",
    "encoder": "diffusion",
}


def suitable_strategy(masking: Masking) -> str:
    """Returns the usual strategy for a kind of model. Causal masks can only draft."""
    return "set_block:verified=true" if masking.is_causal and masking.shifted else USUAL_STRATEGIES[masking.kind]


class Chunk(NamedTuple):
    """A span of the prompt that prefill has just run. A field that no strategy reads is never computed.

    Attributes:
        tokens: The span's tokens.
        positions: The position of each.
        valid: False for padding, where the other fields mean nothing.
        hidden: The target's hidden state at each token.
        logits: Its prediction of the token after each.
        layer_inputs: The residual stream as it enters each layer.
    """

    tokens: Int[Array, "*B T"]
    positions: Int[Array, "*B T"]
    valid: Bool[Array, "*B T"]
    hidden: Float[Array, "*B T E"]
    logits: Float[Array, "*B T V"]
    layer_inputs: Sequence[Float[Array, "*B T E"]] = ()


class Step(NamedTuple):
    """The result of one step: each row's first `counts` tokens are final.

    Attributes:
        tokens: The tokens that follow each row. The loop cuts them at an end token or the limit.
        counts: How many of them each row gains.
        cache: The KV cache, as `commit` left it.
        state: The strategy's next state.
        logprobs: The log-probability of each token. It is needed only for users who ask for it.
        faults: Three numbers for each row. If the first is not 0, the run stops with `Strategy.explain_fault`.
        unmasked_in: The pass that decided each token, where that can be an earlier one.
        draft_passes: The passes of a draft model or a head that each row took in this step.
        node_scores: What a trace shows beside the nodes. It is computed only for a trace.

    Example:
        >>> step = pardec.Step(tokens[:, None], jnp.ones_like(tokens), cache.commit(running), state)
    """

    tokens: Int[Array, "B N"]
    counts: Int[Array, " B"]
    cache: Cache
    state: State
    logprobs: Float[Array, "B N"] | None = None
    faults: Int[Array, "B 3"] | None = None
    unmasked_in: Int[Array, "B N"] | None = None
    draft_passes: Int[Array, " B"] | None = None
    node_scores: NodeScores | None = None


@dataclasses.dataclass(frozen=True)
class Strategy(abc.ABC):
    """A decoding method: a frozen dataclass whose fields are its options, with pure functions over a batch of rows.

    The loop owns end tokens, limits and statistics. Most methods are easier to write as a `Drafter`.

    Attributes:
        name: Its name in `--strategy`. By default it follows from the name of the class.
        guarantee: `exact`, `distribution` or `lossy`.
        suits: The kinds of model that it can decode.
        has_causal_logits: False for a lossy method that changes what the model sees, so that no check compares them.

    Example:
        >>> class Plain(pardec.Strategy):
        ...     guarantee = "exact"
        ...     def step(self, state, rows, model, cache):
        ...         running = ~rows.done[:, None]
        ...         hidden, cache = model(rows.root[:, None], rows.length[:, None] - 1, running[:, :, None], cache)
        ...         tokens = rows.sample(model.logits(hidden)[:, 0], rows.length)
        ...         return pardec.Step(tokens[:, None], jnp.ones_like(tokens), cache.commit(running), state)
    """

    name: ClassVar[str]
    guarantee: ClassVar[Guarantee]
    suits: ClassVar[tuple[Kind, ...]] = CAUSAL
    has_causal_logits: ClassVar[bool] = True

    def start(self, rows: Row) -> State:
        """Returns the state for new prompts: a pytree of arrays with the rows on their first axis."""
        return ()

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        """Takes in a chunk of prefill. The chunks cover each prompt but for its last token.

        Args:
            state: Its own.
            rows: The batch.
            chunk: The chunk, with a leading axis for the rows.

        Returns:
            The new state.
        """
        return state

    @abc.abstractmethod
    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        """Runs the model, usually once, and decides some tokens.

        Args:
            state: Its own.
            rows: The batch. Rows that are `done` should be padding.
            model: The target.
            cache: Its KV cache. With causal prefill, it holds each row but for its newest token between steps.

        Returns:
            The new tokens, with the committed KV cache and the new state.
        """

    def required_resources(self) -> tuple[Resource[Any], ...]:
        """Returns the keys of what it needs besides the target. Their values arrive in `rows.resources`."""
        return ()

    def planned(self, machine: Machine) -> "Strategy":
        """Returns the strategy that runs in its place. One that adapts to the machine makes its choices here."""
        return self

    def describe_plan(self) -> str | None:
        """Says what `planned` chose, on the strategy that it returned."""
        return None

    def uses(self, draft_kind: str) -> bool:
        """Returns whether it makes use of that kind of `--draft`."""
        return any(resource.draft_kind == draft_kind for resource in self.required_resources())

    def prefills(self, masking: Masking) -> bool:
        """Returns whether the prompt is prefilled causally into the KV cache before the first step."""
        return True

    def reads_prompt(self) -> bool:
        """Returns whether `read` must see the whole prompt. If not, prefill skips an opening that is already known."""
        return type(self).read is not Strategy.read

    def check_model(self, masking: Masking) -> None:
        """Raises a `UsageError` for a kind of model that it cannot decode."""
        if masking.kind not in self.suits:
            config = "next_token" if self.suits[0] == "autoregressive" else self.suits[0]
            raise UsageError(
                f"{self.name} needs a model of the kind {' or '.join(self.suits)}, and this one is {masking.kind}. "
                f"Use --strategy {suitable_strategy(masking)}, "
                f"or train a fitting model with `python -m pardec.train --config {config}`."
            )

    def check_template(self) -> None:
        """Raises a `UsageError` unless it keeps a template, which `start` finds after the prompt in `rows.tokens`."""
        raise UsageError(
            f"{self.name} cannot start from a template. Leave it out, or unmask with diffusion or set_block."
        )

    def explain_fault(self, *numbers: int) -> str:
        """Puts a row of `Step.faults` into words."""
        return f"{self.name}.step reported the fault {numbers}."

    def options(self, brief: bool = False) -> dict[str, Any]:
        """Returns the values of its options. With `brief`, quiet options are left out unless they were changed."""
        fields = [field for field in dataclasses.fields(self) if field.init]
        if brief:
            fields = [field for field in fields if not is_quiet_default(self, field)]
        return {field.name: getattr(self, field.name) for field in fields}

    def __str__(self) -> str:
        """Spells the strategy with its options, as `--strategy` takes it."""
        options = ",".join(f"{name}={spelled(value)}" for name, value in self.options(brief=True).items())
        return f"{self.name}:{options}" if options else self.name

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):  # instances that differ only outside their fields would share a compiled program
            raise UsageError(
                f"{cls.__name__} defines __init__. Make its options the fields of a @dataclass(frozen=True)."
            )
        if "name" not in vars(cls):
            cls.name = default_name(cls)

    def __post_init__(self) -> None:
        check_definition(type(self))
        check_options(self)
        for name, value in self.options().items():
            try:
                hash(None if SWEPT.get() else value)  # it was checked before it was traced
            except TypeError:
                raise UsageError(
                    f"{self.name}'s {name} is a {type(value).__name__}. Options are numbers, strings or tuples; "
                    "arrays belong in the state."
                ) from None
