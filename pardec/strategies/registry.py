"""Strategies by name, and the `NAME[+NAME][:key=value,...]` spelling of the command line."""

from typing import Any

from pardec.engine.options import option_types, parse_option
from pardec.engine.strategy import Strategy
from pardec.errors import UsageError, unknown
from pardec.strategies.autoregressive import Autoregressive
from pardec.strategies.jacobi import Jacobi
from pardec.strategies.lookahead import Lookahead
from pardec.strategies.lookup import Lookup
from pardec.strategies.merged import Merged
from pardec.strategies.recycling import Recycling

DEFAULT_STRATEGY = "lookup+recycling"
STRATEGIES: dict[str, type[Strategy]] = {
    cls.name: cls for cls in (Autoregressive, Jacobi, Lookahead, Lookup, Recycling)
}


def parse_strategy(spec: str | Strategy) -> Strategy:
    """In a merge, an option goes to everything that has it, and `NAME.key` to that drafter alone."""
    if isinstance(spec, Strategy):
        return spec
    if not isinstance(spec, str):
        raise UsageError(f"A strategy is a name or an instance, such as 'jacobi' or Jacobi(), not {spec!r}.")
    head, _, tail = spec.partition(":")
    names = [name.strip() for name in head.split("+")]
    for name in names:
        if name not in STRATEGIES:
            raise unknown("strategy", name, STRATEGIES)
        if names.count(name) > 1:
            raise UsageError(f"{head} names {name} twice. Name each drafter once.")

    types = {name: option_types(STRATEGIES[name]) for name in names}
    shared = {key: kind for key, kind in option_types(Merged).items() if key != "drafters"} if len(names) > 1 else {}
    plain = {key for options in (shared, *types.values()) for key in options}
    given = _split_options(tail)
    for key in given:
        name, _, option = key.partition(".")
        if key not in plain and option not in types.get(name, ()):
            raise unknown(f"{head} option", key, plain)

    def values(name: str, kinds: dict[str, Any]) -> dict[str, Any]:
        texts = {key: given.get(f"{name}.{key}", given.get(key)) for key in kinds}
        return {
            key: parse_option(f"{name}'s {key}", text, kinds[key]) for key, text in texts.items() if text is not None
        }

    parts: list[Any] = [STRATEGIES[name](**values(name, types[name])) for name in names]
    return Merged(tuple(parts), **values(head, shared)) if shared else parts[0]


def _split_options(text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or key in options or any(f"+{name}" in value for name in STRATEGIES):
            problem = "is given twice" if key in options else "is not key=value"
            raise UsageError(f"The option {item!r} {problem}. Write NAME[+NAME]:key=value,key=value.")
        options[key] = value
    return options
