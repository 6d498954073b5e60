"""What the loop asks of a decoding method, and what a method may ask of the model."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int

from pardec.engine.options import check_options
from pardec.engine.row import Row
from pardec.models.cache import Cache

State = Any  # a strategy's own pytree of arrays, whose shapes never change

GUARANTEES = {
    "exact": "the same tokens as autoregressive decoding",
    "distribution": "the same distribution as autoregressive decoding, with other tokens",
    "lossy": "trades quality for speed",
}


class Model(Protocol):
    """See `pardec.models.transformer.Transformer`."""

    def __call__(self, inputs: Array, positions: Array, mask: Array, cache: Cache) -> tuple[Array, Cache]: ...

    def logits(self, hidden: Array, wanted: Array | None = None) -> Array: ...

    def empty_cache(self, batch: int, capacity: int) -> Cache: ...


class Chunk(NamedTuple):
    """A stretch of the prompt that prefill has just read. What no strategy uses is never computed."""

    tokens: Int[Array, "*B T"]
    positions: Int[Array, "*B T"]
    valid: Bool[Array, "*B T"]
    hidden: Float[Array, "*B T E"]
    logits: Float[Array, "*B T V"]


class Step(NamedTuple):
    """The result of one pass: each row's first `counts` tokens are final."""

    tokens: Int[Array, "B N"]
    counts: Int[Array, " B"]
    cache: Cache
    state: State


@dataclasses.dataclass(frozen=True)
class Strategy(abc.ABC):
    """A frozen dataclass whose fields are its options, with pure functions over a batch of rows.

    The loop owns end tokens, limits and statistics. Most methods are easier to write as a `Drafter`.
    """

    name: ClassVar[str]
    guarantee: ClassVar[Literal["exact", "distribution", "lossy"]]

    def __post_init__(self) -> None:
        check_options(self)

    def __str__(self) -> str:
        """The strategy as `--strategy` spells it, with every option."""
        options = ",".join(f"{name}={str(value).lower()}" for name, value in self.options().items())
        return f"{self.name}:{options}" if options else self.name

    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.init}

    def start(self, rows: Row) -> State:
        return ()

    def read(self, state: State, rows: Row, chunk: Chunk) -> State:
        """Sees the prompt but for its last token, chunk by chunk."""
        return state

    @abc.abstractmethod
    def step(self, state: State, rows: Row, model: Model, cache: Cache) -> Step:
        """Makes one pass. Before and after it, the cache holds each row but for its newest token."""
