"""What the loop asks of a decoding method, and what a method may ask of the model."""

import abc
import copy
import dataclasses
import difflib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from jaxtyping import Array, Bool, Float, Int

from pardec.core.options import check_options, spelled
from pardec.core.row import Row
from pardec.errors import UsageError
from pardec.models.cache import Cache
from pardec.models.masking import CAUSAL, Kind, Masking

State = Any  # a strategy's own pytree of arrays, whose shapes never change

HOOKS = ("init", "observe", "absorb", "propose", "verify", "update", "start", "read", "step")
GUARANTEES = {
    "exact": "the same tokens as autoregressive decoding",
    "distribution": "the same distribution as autoregressive decoding, with other tokens",
    "lossy": "trades quality for speed",
}
USUAL_STRATEGIES: dict[Kind, str] = {
    "autoregressive": "auto",
    "set_block": "set_block",
    "block_diffusion": "diffusion",
    "diffusion": "diffusion",
    "encoder": "diffusion",
}


class Model(Protocol):
    """See `pardec.models.Network`."""

    def __call__(self, inputs: Array, positions: Array, mask: Any, cache: Cache) -> tuple[Array, Cache]: ...

    def embed(self, tokens: Array) -> Array: ...

    def logits(self, hidden: Array, wanted: Array | None = None) -> Array: ...

    def empty_cache(self, batch: int, capacity: int) -> Cache: ...


class Chunk(NamedTuple):
    """A stretch of the prompt that prefill has just read. What no strategy uses is never computed."""

    tokens: Int[Array, "*B T"]
    positions: Int[Array, "*B T"]
    valid: Bool[Array, "*B T"]
    hidden: Float[Array, "*B T E"]
    logits: Float[Array, "*B T V"]
    layer_inputs: Sequence[Float[Array, "*B T E"]] = ()  # the residual stream as it enters each layer


class Step(NamedTuple):
    """The result of one step: each row's first `counts` tokens are final."""

    tokens: Int[Array, "B N"]
    counts: Int[Array, " B"]
    cache: Cache
    state: State
    logprobs: Float[Array, "B N"] | None = None  # of those tokens, for users who ask
    faults: Int[Array, "B 3"] | None = None  # a row whose first number is not 0 stops the run with `explain_fault`
    unmasked_in: Int[Array, "B N"] | None = None  # the pass that decided each token, where that can be an earlier one


@dataclasses.dataclass(frozen=True)
class Strategy(abc.ABC):
    """A frozen dataclass whose fields are its options, with pure functions over a batch of rows.

    The loop owns end tokens, limits and statistics. Most methods are easier to write as a `Drafter`.
    """

    name: ClassVar[str]
    guarantee: ClassVar[Literal["exact", "distribution", "lossy"]]
    suits: ClassVar[tuple[Kind, ...]] = CAUSAL  # the kinds of model

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):  # instances that differ only outside their fields would share a compiled program
            raise UsageError(
                f"{cls.__name__} defines __init__. Make its options the fields of a @dataclass(frozen=True)."
            )
        if "name" not in vars(cls):  # MyMethod becomes my_method
            cls.name = re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __post_init__(self) -> None:
        self.check_definition()
        check_options(self)
        for name, value in self.options().items():
            try:
                hash(value)
            except TypeError:
                raise UsageError(
                    f"{self.name}'s {name} is a {type(value).__name__}. Options are numbers, strings or tuples; "
                    "arrays belong in the state."
                ) from None

    @classmethod
    def check_definition(cls) -> None:
        """Catches the slips in a class that Python lets pass."""
        if missing := sorted(cls.__abstractmethods__):
            raise UsageError(f"{cls.__name__} lacks the method {missing[0]}. Define it.")
        fields = {field.name for field in dataclasses.fields(cls)}
        annotated = (name for name, kind in inspect.get_annotations(cls).items() if "ClassVar" not in str(kind))
        if "__dataclass_fields__" not in vars(cls) and any(annotated):
            raise UsageError(f"{cls.__name__}'s fields are not options yet. Decorate it with @dataclass(frozen=True).")
        if taken := fields & {"name", "guarantee"}:
            raise UsageError(f"{cls.__name__}'s {taken.pop()} is not an option. Set it without a type annotation.")
        inherited = (item for base in cls.__mro__[1:] for item in vars(base).items())
        if taken := fields & {name for name, value in inherited if inspect.isroutine(value) or type(value) is property}:
            raise UsageError(f"{cls.__name__}'s option {taken.pop()} would hide a method of that name. Rename it.")
        for method in (
            name
            for name, value in vars(cls).items()
            if inspect.isfunction(value) and name not in HOOKS and name[0] != "_"
        ):
            if meant := difflib.get_close_matches(method, set(HOOKS) - vars(cls).keys(), cutoff=0.85):
                raise UsageError(
                    f"{cls.__name__}.{method} would never be called. Did you mean {meant[0]}? If not, rename it."
                )
        if getattr(cls, "guarantee", None) not in GUARANTEES:
            raise UsageError(f"{cls.__name__} must set guarantee to one of {', '.join(map(repr, GUARANTEES))}.")

    def __str__(self) -> str:
        """The strategy as `--strategy` spells it, with every option."""
        options = ",".join(f"{name}={spelled(value)}" for name, value in self.options().items())
        return f"{self.name}:{options}" if options else self.name

    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def check_model(self, masking: Masking) -> None:
        """Refuses a model that it cannot decode."""
        if masking.kind not in self.suits:
            config = "next_token" if self.suits[0] == "autoregressive" else self.suits[0]
            raise UsageError(
                f"{self.name} needs a model of the kind {' or '.join(self.suits)}, and this one is {masking.kind}. "
                f"Use --strategy {USUAL_STRATEGIES[masking.kind]}, "
                f"or train a fitting model with `python -m pardec.train --config {config}`."
            )

    def prefills(self, masking: Masking) -> bool:
        """Whether the prompt is read causally into the cache before the first step."""
        return True

    def head_names(self) -> tuple[str, ...]:
        """What it needs besides the model: trained heads, "model" for a draft model, or what `drafts.derive` makes."""
        return ()

    def uses(self, head: str) -> bool:
        return head in (name.partition(":")[0] for name in self.head_names())

    def with_heads(self, heads: Mapping[str, Any]) -> Self:
        """A copy for use inside one program, of which the heads' weights are arguments."""
        bound = copy.copy(self)
        vars(bound)["_given"] = heads
        return bound

    def given(self, name: str) -> Any:
        """One of `head_names`, inside the program."""
        return vars(self)["_given"][name]

    def planned(self, machine: Any) -> "Strategy":
        """What runs in its place, for a strategy that adapts to an `engine.costs.Machine`."""
        return self

    @property
    def adapts(self) -> bool:
        return type(self).planned is not Strategy.planned

    def describe_plan(self) -> str:
        return self.name

    def start(self, rows: Row) -> State:
        return ()

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        """Sees the prompt but for its last token, chunk by chunk."""
        return state

    @abc.abstractmethod
    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        """Calls the model, usually once. Before and after, the cache holds each row but for its newest token."""

    def explain_fault(self, *numbers: int) -> str:
        return f"{self.name}.step reported the fault {numbers}."
