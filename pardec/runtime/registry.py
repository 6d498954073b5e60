"""Strategies by name, and the `NAME[+NAME][:key=value,...]` spelling of the command line."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import Any, cast

from pardec.core.contracts import blaming
from pardec.core.contrib import contrib_class, contrib_names
from pardec.core.definitions import check_definition
from pardec.core.options import option_types, parse_option
from pardec.core.strategy import USUAL_STRATEGIES, Strategy, suitable_strategy
from pardec.drafting.head_drafter import HeadDrafter
from pardec.drafting.merged import Merged
from pardec.drafting.step import BatchDrafter, Drafting
from pardec.errors import UsageError, unknown
from pardec.models.draft import DRAFT_MODEL
from pardec.models.masking import Masking
from pardec.strategies.aggressive import Aggressive
from pardec.strategies.apd import Apd
from pardec.strategies.auto.planner import Auto
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.blockwise import Blockwise
from pardec.strategies.daedal import Daedal
from pardec.strategies.dflash import DFlash
from pardec.strategies.diffusion import Diffusion
from pardec.strategies.draft_chain import DraftChain
from pardec.strategies.eagle import Eagle
from pardec.strategies.hybrid import Hybrid
from pardec.strategies.hydra import Hydra
from pardec.strategies.jacobi import Jacobi
from pardec.strategies.lookahead import Lookahead
from pardec.strategies.lookup import Lookup
from pardec.strategies.lrd import Lrd
from pardec.strategies.medusa import Medusa
from pardec.strategies.mtp import Assistant, Mtp
from pardec.strategies.recycling import Recycling
from pardec.strategies.self_speculative import SelfSpeculative
from pardec.strategies.set_block import SetBlock
from pardec.strategies.speculative import Speculative
from pardec.unmasking.unmasker import FILTER

STRATEGIES: dict[str, type[Strategy]] = {
    cls.name: cls
    for cls in (
        *(Autoregressive, Jacobi, Lookahead, Lookup, Recycling, Aggressive),
        *(Blockwise, Medusa, Hydra, Eagle, DFlash, Mtp, Assistant),
        *(DraftChain, Speculative, SelfSpeculative, Hybrid, Auto),
        *(Diffusion, Daedal, Lrd, Apd, SetBlock),
    )
}
BUILT_IN = frozenset(STRATEGIES)
# A plugin that is older than a built-in strategy may have its name, and keeps it.
RESERVED = BUILT_IN - {cls.name for cls in (DraftChain, DFlash, Mtp, Assistant, Aggressive, Hybrid)}
MERGE_OPTIONS = {key: kind for key, kind in option_types(Merged).items() if key != "drafters"}


def register(cls: type[Strategy]) -> type[Strategy]:
    """Makes a strategy known by its name, in place of any user's class of that name. It also works as a decorator.

    A `--plugin` file needs no call of it, and neither does a strategy that is passed as an instance.

    Args:
        cls: A subclass of `Strategy`. Its `name` is by default the class's name in snake case.

    Returns:
        The class, unchanged.

    Example:
        >>> @pardec.register
        ... @dataclasses.dataclass(frozen=True)
        ... class Repeat(pardec.Drafter):
        ...     def propose(self, state, row):
        ...         return pardec.Tree.chain(jnp.full(3, row.root))
        >>> model = pardec.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> result = model.generate("Hi", "repeat+lookup")
    """
    check_definition(cls)
    if cls.name in RESERVED:
        raise UsageError(f"{cls.name} is a built-in strategy. Rename {cls.__name__}, or set another `name`.")
    if not re.fullmatch(r"[\w-]+", cls.name):
        raise UsageError(f"The name {cls.name!r} cannot be spelled in --strategy. Use letters, digits, _ and -.")
    STRATEGIES[cls.name] = cls
    return cls


def strategy_named(name: str) -> Any:
    """Returns the class of that name, or None. A user's own comes before a paper of `pardec.contrib`."""
    return STRATEGIES.get(name) or contrib_class(name)


def head_drafter_of(kind: str) -> type[Drafting] | None:
    """Returns the drafter for that kind of trained head, if one is registered under its name."""
    cls = strategy_named(kind)
    # A paper's `BatchDrafter` runs further models or has a rule of its own, which `auto` could not plan for.
    bases = (HeadDrafter, BatchDrafter) if kind in STRATEGIES else HeadDrafter
    is_drafter = cls and issubclass(cls, bases) and kind != DRAFT_MODEL
    return cast(type[Drafting], cls) if is_drafter else None


def usual_strategy(masking: Masking, heads: Iterable[str] = ()) -> str:
    """Returns the strategy for a user who names none: the one that suits the model and uses the drafts."""
    usual = suitable_strategy(masking)
    heads = list(heads)
    if FILTER in heads:
        return f"{usual}:policy=learned"
    if DRAFT_MODEL in heads and masking.kind == "diffusion":
        return "apd"
    for kind in heads:
        if kind in contrib_names() and not head_drafter_of(kind) and strategy_named(kind).guarantee == "exact":
            return kind
    return USUAL_STRATEGIES["autoregressive"] if heads and masking.is_causal else usual


def parse_strategy(spec: str | Strategy) -> Strategy:
    """Builds a strategy. In a merge, an option goes to all that have it, but `verifier` to the merge alone."""
    if isinstance(spec, Strategy):
        return spec
    if not isinstance(spec, str):
        raise UsageError(f"A strategy is a name or an instance, such as 'jacobi' or Jacobi(), not {spec!r}.")
    head, _, tail = spec.partition(":")
    types = _option_types(spec)
    given = split_options(tail)
    for key in given:
        if key not in option_names(spec):
            if any(isinstance(vars(strategy_named(name)).get(key), int | float) for name in types):
                raise UsageError(
                    f"{key} is not an option of {head}. Give it a type annotation, which makes it a field."
                )
            raise unknown(f"{head} option", key, (name for name in option_names(spec) if "." not in name))

    def values(name: str, kinds: dict[str, Any]) -> dict[str, Any]:
        texts = {key: given.get(f"{name}.{key}", given.get(key)) for key in kinds}
        return {
            key: parse_option(f"{name}'s {key}", text, kinds[key]) for key, text in texts.items() if text is not None
        }

    parts: list[Any] = [build(strategy_named(name), values(name, kinds)) for name, kinds in types.items()]
    return Merged(tuple(parts), **values(head, MERGE_OPTIONS)) if len(parts) > 1 else parts[0]


def option_names(spec: str) -> set[str]:
    types = _option_types(spec)
    names = {key for name, kinds in types.items() for option in kinds for key in (option, f"{name}.{option}")}
    return names.union(MERGE_OPTIONS) if len(types) > 1 else names


def _option_types(spec: str) -> dict[str, dict[str, Any]]:
    head = spec.partition(":")[0]
    names = [name.strip() for name in head.split("+")]
    for name in names:
        if strategy_named(name) is None:
            if "," in name:
                raise UsageError(f"{name!r} names several strategies. Give each on its own, or merge them as A+B.")
            own = "For one of your own, add --plugin FILE, or in Python pass an instance."
            raise UsageError(f"{unknown('strategy', name, (*STRATEGIES, *contrib_names()))} {own}")
        if names.count(name) > 1:
            raise UsageError(f"{head} names {name} twice. Name each drafter once.")
    types = {name: option_types(strategy_named(name)) for name in names}
    if len(names) > 1:
        return {name: {key: kind for key, kind in own.items() if key != "verifier"} for name, own in types.items()}
    return types


def build(cls: Any, values: dict[str, Any]) -> Any:
    for field in dataclasses.fields(cls):
        if field.init and field.default is field.default_factory is dataclasses.MISSING and field.name not in values:
            raise UsageError(f"{cls.name} has no default {field.name}. Write {cls.name}:{field.name}=VALUE.")
    with blaming(f"Creating {cls.name}"):
        return cls(**values)


def split_options(text: str) -> dict[str, str]:
    """A value may hold commas and plus signs if it names a file."""
    items = []
    pieces = text.split(",")
    while pieces:
        joined = (",".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        item = next(filter(_names_a_file, joined), pieces[0])
        items.append(item)
        pieces = pieces[item.count(",") + 1 :]
    options: dict[str, str] = {}
    for item in filter(str.strip, items):
        key, equals, value = (part.strip() for part in item.partition("="))
        runs_into_a_merge = any(re.search(rf"\+{name}($|[:+])", value) for name in (*STRATEGIES, *contrib_names()))
        if not equals or key in options or (runs_into_a_merge and not _names_a_file(item)):
            problem = "is given twice" if key in options else "is not key=value"
            raise UsageError(f"The option {item!r} {problem}. Write NAME[+NAME]:key=value,key=value.")
        options[key] = value
    return options


def _names_a_file(item: str) -> bool:
    return os.path.exists(os.path.expanduser(item.partition("=")[2].strip()))
