"""A verifier turns a proposal and the target's logits into accepted tokens, and so sets the guarantee."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

from jaxtyping import Array, Float, Int

from pardec.core.definitions import GUARANTEES
from pardec.core.row import Row
from pardec.core.specs import check_numbers, parse_numbers
from pardec.core.strategy import Guarantee
from pardec.drafting.proposal import Proposal
from pardec.errors import UsageError, unknown

Sampling = Literal["without_replacement", "independent", "chain"]


class Verdict(NamedTuple):
    """What a verifier returns. The row gains the draft tokens on the path to `node`, and then `token`.

    Attributes:
        node: The last accepted node, which is 0 if no draft token is accepted.
        token: The bonus token after it.
    """

    node: Int[Array, ""]
    token: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Verifier:
    """An acceptance rule with its numbers and its guarantee. The decorator `verifier` makes one.

    Attributes:
        name: Its name in messages, and in the spelling of a strategy.
        rule: The function, which takes one row's proposal, the target's logits, the row and the numbers.
        guarantee: `exact`, `distribution` or `lossy`.
        sampling: How a node's children must be drawn, if the rule reads their distributions; see `verifier`.
        numbers: The rule's further arguments.

    Example:
        >>> strategy = pardec.Lookup(verifier=pardec.Verifier("rollback", rollback, "lossy", numbers=(5.0,)))
    """

    name: str
    rule: Callable[..., Verdict]
    guarantee: Guarantee
    sampling: Sampling | None = None
    numbers: tuple[float, ...] = ()

    def __call__(self, proposal: Proposal, logits: Float[Array, "N V"], row: Row) -> Verdict:
        """Applies the rule to one row's proposal and the target's logits at its nodes."""
        return self.rule(proposal, logits, row, *self.numbers)

    def __str__(self) -> str:
        return ":".join(map(str, (self.name, *self.numbers)))


VERIFIERS: dict[str, Verifier] = {}
BUILT_IN = ("exact", "rejection", "block", "spectr", "typical", "top_k", "lenient")


def verifier(guarantee: Guarantee, *, sampling: Sampling | None = None) -> Callable[[Callable[..., Verdict]], Verifier]:
    """Makes a function known by its name, for the option `verifier=NAME[:NUMBER]` of every drafter and merge.

    The function takes one row's `Proposal`, the target's logits `[N, V]` at its nodes and the `Row`, and returns a
    `Verdict`. Further arguments need numbers as defaults.

    Args:
        guarantee: `exact`, `distribution` or `lossy`.
        sampling: For a rule that reads `proposal.distributions`, how a node's children must be drawn:
            `without_replacement`, `independent`, or `chain` for one child only. Drafter and verifier then each get rows
            with noise of their own.

    Returns:
        A decorator, whose result is a `Verifier`.

    Example:
        >>> @pardec.verifier("lossy")
        ... def likely(proposal, logits, row, floor=0.1):
        ...     def is_accepted(row, logits, token):
        ...         return jax.nn.softmax(logits)[token] > floor
        ...     return pardec.longest_accepted(proposal.tree, logits, row, is_accepted)
    """
    if not isinstance(guarantee, str) or guarantee not in GUARANTEES:
        raise UsageError(
            f"A verifier states its guarantee, as in @verifier('lossy'). Choices: {', '.join(GUARANTEES)}."
        )
    if sampling not in (None, *get_args(Sampling)):
        raise unknown("sampling", str(sampling), get_args(Sampling))

    def register(rule: Callable[..., Verdict]) -> Verifier:
        name = rule.__name__
        if not name.isidentifier() or (name in BUILT_IN and name in VERIFIERS):
            raise UsageError(f"A verifier of your own cannot be called {name}. Rename the function.")
        check_numbers("verifier", rule, "proposal, logits, row")
        VERIFIERS[name] = Verifier(name, rule, guarantee, sampling)
        return VERIFIERS[name]

    return register


def parse_verifier(spec: str | Verifier) -> Verifier:
    if isinstance(spec, Verifier):
        return spec
    name = str(spec).partition(":")[0]
    if name not in VERIFIERS:
        raise unknown("verifier", name, VERIFIERS)
    numbers = parse_numbers("verifier", spec, VERIFIERS[name].rule, positive=name in BUILT_IN)
    return dataclasses.replace(VERIFIERS[name], numbers=numbers)
