"""Turns strategies and sweeps into the entries of a benchmark."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pardec.core.options import option_types, parse_option, spelled
from pardec.core.strategy import USUAL_STRATEGIES, Strategy
from pardec.drafting.merged import Merged
from pardec.drafting.step import DraftAndVerify
from pardec.errors import UsageError, check_range, unknown
from pardec.evaluation.bench.contenders import BASELINE, SWEPT_SETTINGS, Entry, parse_setting
from pardec.runtime.language_model import LanguageModel
from pardec.runtime.registry import STRATEGIES, option_names, parse_strategy
from pardec.strategies.aggressive import Aggressive
from pardec.strategies.hybrid import Hybrid

ONE_BY_ONE = "diffusion:policy=count:1"  # plain decoding, for a model that is not causal
# The source that each is made for. Other models run them only if asked.
MADE_FOR: dict[type[Strategy], str | None] = {Aggressive: "text", Hybrid: "audio"}
POLICY_SWEEP = {
    "count": (2, 4, 8),
    "maskgit": (8, 4),
    "threshold": (0.99, 0.9, 0.5),
    "factor": (0.2, 1.0),
    "entropy_bound": (0.1, 0.35, 1.5),
    "learned": (0.99, 0.96),
}


def at_hand(model: LanguageModel) -> list[str]:
    """Spells every strategy that suits the model and has its drafts. The policies are swept where there are masks."""
    usual = USUAL_STRATEGIES[model.masking.kind]
    source = model.masking.source
    specs = [*(name for name in STRATEGIES if MADE_FOR.get(STRATEGIES[name], source) == source), "lookup+recycling"]
    if model.masking.kind != "autoregressive":
        specs = [f"{usual}:policy={name}:{level}" for name, levels in POLICY_SWEEP.items() for level in levels]
        specs += [f"{usual}:cache={cache}" for cache in ("prefix", "dual") if usual == "diffusion"]
        specs += ["daedal", "lrd", "apd", "set_block:verified=true"]
    fitting = []
    for spec in (*specs, usual):
        with contextlib.suppress(UsageError):
            model.strategy(spec)
            fitting.append(spec)
    return fitting


def entries_for(
    model: LanguageModel, specs: Sequence[Strategy | str], sweep: Mapping[str, Iterable[Any]], batch_size: int
) -> list[Entry]:
    """Returns a model's entries, and refuses those that it cannot run. Without `specs`, they are all that can."""
    entries = line_up(specs or at_hand(model), sweep, batch_size, BASELINE if model.masking.is_causal else ONE_BY_ONE)
    for entry in entries:
        model.strategy(entry.strategy)
    return entries


def line_up(
    specs: Sequence[Strategy | str], sweep: Mapping[str, Iterable[Any]], batch_size: int, plain: str = BASELINE
) -> list[Entry]:
    """Returns each point of the sweep, `plain` first at each batch size and setting. An option hides a setting."""
    values = _spelled(sweep)
    check_range("batch_size", batch_size, 1, whole=True)
    if batch_size != 1 and "batch_size" in values:
        raise UsageError("Both batch_size and a sweep set the batch size. Use one of them.")
    sizes = values.pop("batch_size", [str(batch_size)])
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise UsageError(f"A batch size is a whole number from 1 on, unlike one of {','.join(sizes)}.")

    options = [option_names(s) if isinstance(s, str) else _option_names(parse_strategy(s)) for s in specs]
    of_settings = {key: values.pop(key) for key in list(values) if not any(key in names for names in options)}
    for key in of_settings.keys() - SWEPT_SETTINGS.keys():
        raise unknown("option to sweep", key, {"batch_size", *SWEPT_SETTINGS}.union(*options))
    settings = _settings(of_settings)
    labels = {parse_strategy(plain): plain}
    for spec, names in zip(specs, options, strict=True):
        swept = [[(key, value) for value in points] for key, points in values.items() if key in names]
        for strategy, label in (_at_point(spec, dict(point)) for point in itertools.product(*swept)):
            # In a notebook, two versions of a class have one name.
            labels.setdefault(strategy, f"{label} ({len(labels)})" if label in labels.values() else label)
    names_of_swept = tuple(key.rpartition(".")[2] for key in values)
    return [
        Entry(label, strategy, size, setting, names_of_swept)
        for size in dict.fromkeys(map(int, sizes))
        for setting in settings
        for strategy, label in labels.items()
    ]


def _settings(values: Mapping[str, Sequence[str]]) -> list[str]:
    """Spells every combination of the values, each once."""
    spellings = (
        ",".join(map("=".join, zip(values, point, strict=True))) for point in itertools.product(*values.values())
    )
    return list({tuple(parse_setting(setting).values()): setting for setting in spellings}.values())


def _spelled(sweep: Mapping[str, Iterable[Any]]) -> dict[str, list[str]]:
    if isinstance(sweep, Mapping) and all(isinstance(v, Iterable) and not isinstance(v, str) for v in sweep.values()):
        values = {key: list(map(spelled, points)) for key, points in sweep.items()}
        if all(values.values()):
            return values
    raise UsageError(f"Cannot sweep {sweep!r}. Give each option a list of values, as in {{'nodes': [4, 8]}}.")


def _at_point(spec: Strategy | str, point: Mapping[str, str]) -> tuple[Strategy, str]:
    """Returns the strategy with those options, and its label."""
    if isinstance(spec, str):
        label = _with_options(spec, point)
        return parse_strategy(label), label
    strategy = _changed(spec, point)
    usual = {}
    with contextlib.suppress(UsageError):  # unless it is registered, the label has every option
        usual = parse_strategy(strategy.name).options()
    options = strategy.options(brief=True) | {key: strategy.options()[key] for key in point.keys() & strategy.options()}
    changed = {key: value for key, value in options.items() if key in point or value != usual.get(key)}
    return strategy, _with_options(strategy.name, changed)


def _option_names(strategy: Strategy) -> set[str]:
    return {name for key in strategy.options() for name in (key, key.partition(".")[2]) if name}


def _changed(strategy: Strategy, point: Mapping[str, str]) -> Any:
    """Returns the strategy with those options. As in its spelling, an option of a merge also goes to the parts."""
    texts = {key.removeprefix(f"{strategy.name}."): text for key, text in point.items()}
    changes = {
        key: parse_option(key, texts[key], kind) for key, kind in option_types(type(strategy)).items() if key in texts
    }
    if isinstance(strategy, Merged):
        for_parts = {key: text for key, text in point.items() if key != "verifier"}
        changes["drafters"] = tuple(_changed(part, for_parts) for part in strategy.drafters)
    if isinstance(strategy, DraftAndVerify):
        changes["drafter"] = _changed(strategy.drafter, point)
    return dataclasses.replace(strategy, **changes) if changes else strategy


def _with_options(spec: str, options: Mapping[str, Any]) -> str:
    more = ",".join(f"{key}={spelled(value)}" for key, value in options.items())
    return f"{spec}{',' if ':' in spec else ':'}{more}" if more else spec
