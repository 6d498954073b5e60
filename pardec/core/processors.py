"""Logit processors: a state that advances by token, and a change to the logits that follows from it."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pardec.core.definitions import default_name
from pardec.core.options import spelled

if TYPE_CHECKING:
    from pardec.core.row import Row

Logits = Float[Array, " V"]


@dataclasses.dataclass(frozen=True)
class Processor(abc.ABC):
    """Changes the logits before temperature and filters. Write `apply`, and `init` and `advance` if it has a state.

    Each method sees one row. The state advances along every path that is verified, so an exact strategy gives the
    tokens of plain decoding under any processor. Fields that hold floats or arrays are traced: new values of those
    compile nothing.

    Attributes:
        name: Its name in `--processors`. By default it follows from the name of the class.
        left_to_right: Whether it needs the tokens to come in order, as by default. Unmasking then refuses it.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class NoStutter(pardec.Processor):
        ...     def apply(self, state, logits, row, position):
        ...         return logits.at[row.root].set(-jnp.inf)
        >>> result = model.generate("Hi", processors=[NoStutter()])
    """

    name: ClassVar[str]
    left_to_right: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = default_name(cls)
        jax.tree_util.register_pytree_node(cls, _flatten, lambda static, traced: _unflatten(cls, static, traced))

    def __str__(self) -> str:
        fields = ",".join(f"{field.name}={spelled(getattr(self, field.name))}" for field in dataclasses.fields(self))
        return f"{self.name}:{fields}" if fields else self.name

    def init(self, row: "Row") -> Any:
        """Returns the state after the prompt: a pytree of arrays whose shapes never change."""
        return ()

    def advance(self, state: Any, token: Int[Array, ""]) -> Any:
        """Returns the state after one more token of the output."""
        return state

    @abc.abstractmethod
    def apply(self, state: Any, logits: Logits, row: "Row", position: Int[Array, ""]) -> Logits:
        """Changes the logits for one token.

        Args:
            state: Its own, after the tokens that the row holds.
            logits: The logits as the processors before this one have left them.
            row: The row so far.
            position: The position of the token that they predict.

        Returns:
            The new logits, with -inf for a token that must not come.
        """

    def allows(self, state: Any, row: "Row", paths: Int[Array, "N N"]) -> Bool[Array, " N"]:
        """Prunes a draft tree before the exact verifier sees it. By default it keeps every node.

        Args:
            state: Its own, after the root.
            row: The row so far.
            paths: For each node, the draft tokens that lead to it, its own included, and then -1.

        Returns:
            Whether each node is worth verifying.
        """
        return jnp.ones(len(paths), bool)

    def forced(self, state: Any, row: "Row", count: int) -> Int[Array, " n"]:
        """Returns the next `count` tokens as far as they are certain, and then -1. They join the draft tree."""
        return jnp.full(count, -1)


def static_fields(processor: Processor) -> tuple[tuple[str, Any], ...]:
    """Returns the names and values of the fields that are compiled in."""
    _, (_, static) = _flatten(processor)
    return static


def _flatten(processor: Processor) -> tuple[list[Any], Any]:
    fields = dict(vars(processor))
    # The names are remembered, since JAX may put anything in place of a leaf.
    names = fields.pop("_traced", None) or tuple(
        name for name, value in fields.items() if isinstance(value, float | np.generic | np.ndarray | jax.Array)
    )
    traced = [fields.pop(name) for name in names]
    return traced, (names, tuple(fields.items()))


def _unflatten(cls: type[Processor], static: Any, traced: Any) -> Processor:
    names, others = static
    processor = object.__new__(cls)
    vars(processor).update(others, _traced=names, **dict(zip(names, traced, strict=True)))
    return processor
