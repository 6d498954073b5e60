"""Users' logit processors by name, and the `NAME[:key=value,...]` spelling of the command line."""

from typing import Any

from pardec.core.options import check_options, option_types, parse_option
from pardec.core.processors import Processor, static_fields
from pardec.errors import UsageError, unknown
from pardec.runtime.registry import build, split_options

PROCESSORS: dict[str, type[Processor]] = {}


def checked_processor(given: Any) -> Processor:
    """Returns a processor, from itself or from its spelling."""
    processor = _parsed(given) if isinstance(given, str) else given
    if not isinstance(processor, Processor):
        raise UsageError(f"A processor is an instance of a subclass of pardec.Processor, not {given!r:.60}.")
    check_options(processor)
    for name, value in static_fields(processor):
        try:
            hash(value)
        except TypeError:
            raise UsageError(
                f"{processor.name}'s {name} is a {type(value).__name__}. Use a tuple or an array."
            ) from None
    return processor


def _parsed(spec: str) -> Processor:
    name, _, tail = spec.partition(":")
    if name not in PROCESSORS:
        raise UsageError(
            f"{unknown('processor', name, PROCESSORS)} Add the --plugin that defines it, or pass an instance."
        )
    kinds = option_types(PROCESSORS[name])
    given = split_options(tail)
    for key in given.keys() - kinds.keys():
        raise unknown(f"{name} option", key, kinds)
    return build(PROCESSORS[name], {key: parse_option(f"{name}'s {key}", given[key], kinds[key]) for key in given})
