"""Describes the registered strategies and their options, from their code."""

import dataclasses
import inspect
import typing
from typing import Any, NamedTuple

from pardec.core.contrib import contrib_class, contrib_names
from pardec.core.options import option_types, spelled
from pardec.core.specs import spell_numbers
from pardec.core.strategy import Strategy
from pardec.drafting.merged import Merged
from pardec.drafting.verifier import VERIFIERS
from pardec.runtime.registry import STRATEGIES
from pardec.unmasking.policies import POLICIES


class Option(NamedTuple):
    name: str
    default: str
    help: str


class Entry(NamedTuple):
    name: str
    guarantee: str
    summary: str
    options: list[Option]


def catalogue() -> list[Entry]:
    return [*(_entry(name, cls) for name, cls in STRATEGIES.items()), _entry("A+B", Merged)]


def papers() -> list[Entry]:
    """Returns the entries of `pardec.contrib`, with the guarantee that each one's usual verifier leaves it."""
    classes = {name: contrib_class(name) for name in contrib_names() if name not in STRATEGIES}
    return [_entry(name, cls)._replace(guarantee=cls().guarantee) for name, cls in classes.items()]


def _entry(name: str, cls: type[Strategy]) -> Entry:
    text = inspect.cleandoc(cls.__doc__ or "")
    summary = "" if text.startswith(f"{cls.__name__}(") else " ".join(text.partition("\n\n")[0].split())
    return Entry(name, cls.guarantee, summary, options_of(cls))


def options_of(cls: Any) -> list[Option]:
    kinds = option_types(cls)
    fields = [field for field in dataclasses.fields(cls) if field.init and (cls, field.name) != (Merged, "drafters")]
    # The verifiers are listed once, and not with every drafter. Quiet options come last.
    fields = [field for field in fields if not (field.name == "verifier" and field.metadata.get("quiet"))]
    fields.sort(key=lambda field: bool(field.metadata.get("quiet")))
    return [_option(field, kinds[field.name]) for field in fields]


def _option(field: dataclasses.Field[Any], kind: Any) -> Option:
    if "defaults" in field.metadata:
        on_cpu, elsewhere = field.metadata["defaults"]
        default = spelled(on_cpu) + ("" if elsewhere is None else f" (accelerator: {spelled(elsewhere)})")
    elif field.default_factory is not dataclasses.MISSING:
        default = spelled(field.default_factory())
    else:
        default = "required" if field.default is dataclasses.MISSING else spelled(field.default)
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    fallback = f"One of {', '.join(map(str, choices))}." if choices else getattr(kind, "__name__", str(kind))
    return Option(field.name, default, field.metadata.get("help", fallback))


def describe() -> str:
    """Returns the text of `--list`."""
    lines = []
    for entry in (*catalogue(), *papers()):
        lines += [f"{entry.name} ({entry.guarantee})", *([f"  {entry.summary}"] if entry.summary else [])]
        lines.append(describe_options(entry.options))
    lines += ["Verifiers, for every drafter and merge", describe_options(verifier_options())]
    return "\n".join([*lines, "Policies", describe_options(policy_options())])


def verifier_options() -> list[Option]:
    return [
        Option("verifier", spell_numbers(each.rule), f"{each.guarantee}: {_first_line(each.rule)}")
        for each in VERIFIERS.values()
    ]


def _first_line(function: Any) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def policy_options() -> list[Option]:
    return [Option("policy", spell_numbers(function), _first_line(function)) for function in POLICIES.values()]


def describe_options(options: list[Option]) -> str:
    return "".join(f"    {f'{option.name}={option.default}':34} {option.help}\n" for option in options)
