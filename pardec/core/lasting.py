"""The parts of a strategy's state that outlive a prompt."""

import dataclasses
from typing import Any, Generic, Self, TypeVar

import jax

Value = TypeVar("Value")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lasting(Generic[Value]):
    """Marks a part of a state. A new row starts with the value that the last row to finish has left.

    Attributes:
        value: A pytree whose shapes do not depend on the row's buffer. The first prompt starts with this one.
        lasts: Whether later rows inherit it. Make that an option, since passes then depend on the prompts' order.

    Example:
        >>> def init(self, row):
        ...     return pardec.Lasting(jnp.zeros(row.vocab_size), self.keep)
        >>> def update(self, state, row, outcome):
        ...     return state.holding(state.value.at[row.root].add(1))
    """

    value: Value
    lasts: bool = dataclasses.field(metadata={"static": True})

    def holding(self, value: Value) -> Self:
        """Returns a copy that holds another value."""
        return dataclasses.replace(self, value=value)


def lasting_values(state: Any) -> list[Any]:
    return [part.value for part in jax.tree.leaves(state, _lasts) if _lasts(part)]


def with_lasting_values(state: Any, values: list[Any]) -> Any:
    remaining = iter(values)
    return jax.tree.map(lambda part: part.holding(next(remaining)) if _lasts(part) else part, state, is_leaf=_lasts)


def _lasts(part: Any) -> bool:
    return isinstance(part, Lasting) and part.lasts
