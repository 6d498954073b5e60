"""Runs a command so that a user's mistake ends in one short message."""

import atexit
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator

from absl import app, flags

from pardec.cli.interrupts import plain_interrupts
from pardec.cli.terminal import discard, tell
from pardec.core.contracts import PLUGIN_PREFIX, StrategyError
from pardec.errors import UsageError, plain_out_of_memory
from pardec.system.folders import compilation_cache

# What a shell reports for the signals.
INTERRUPTED = 130
BROKEN_PIPE = 141

OBJECTS_PER_COLLECTION = 100_000  # importing and tracing make many, and little garbage


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def run_command(main: Callable[[], int | None]) -> None:
    def guarded(arguments: list[str]) -> int | None:
        logging.getLogger().setLevel(logging.WARNING)  # absl would let every library log each request
        try:
            if sys.stdout is None:
                raise UsageError("Standard output is closed. Send it to a file, or to /dev/null.")
            if arguments[1:]:
                flag = "--plugin" if arguments[1].endswith(".py") else "its flag"
                raise UsageError(f"Unexpected argument {arguments[1]!r}. Put it after {flag}, and quotes around text.")
            with compilation_cache(), plain_out_of_memory(), plain_interrupts():
                return main()
        except UsageError as error:
            if _is_our_own(error):
                raise
            tell(f"error: {error}")
            return 1
        except KeyboardInterrupt:
            tell("\nInterrupted.")
            return INTERRUPTED
        except BrokenPipeError:
            discard(sys.stdout)  # or the last flush fails again
            return BROKEN_PIPE

    notices = logging.getLogger("pardec")
    notices.addHandler(_Notices())
    notices.setLevel(logging.INFO)
    notices.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # or the last collection visits every object of every library
    app.run(guarded, flags_parser=_parse_flags)


def _is_our_own(error: UsageError) -> bool:
    """Without any code of the user's, only pardec can have broken a contract, and a bug report needs the traceback."""
    has_plugin = any(name.startswith(PLUGIN_PREFIX) for name in sys.modules)
    return isinstance(error, StrategyError) and error.__cause__ is None and not has_plugin


def respelled(words: Iterable[str], known: flags.FlagValues) -> Iterator[str]:
    """Spells --max-new-tokens as --max_new_tokens. A flag's value stays as it is, even if it looks like a flag."""
    remaining = iter(words)
    for word in remaining:
        spelling, equals, value = word.partition("=")
        name = spelling.lstrip("-").replace("-", "_")
        if not word.startswith("-") or (name not in known and name.removeprefix("no") not in known):
            yield word
        elif not equals and name in known and not known[name].boolean:
            # Joined, because absl would look for --flagfile in a value that stands apart.
            following = next(remaining, None)
            yield f"--{name}" if following is None else f"--{name}={following}"
        else:
            yield f"--{name}{equals}{value}"


def comma_separated(values: Iterable[str]) -> list[str]:
    """Returns the items of a flag that may be repeated, and may have commas between them."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _parse_flags(arguments: list[str]) -> list[str]:
    try:
        return flags.FLAGS(list(respelled(arguments, flags.FLAGS)))
    except flags.Error as error:
        tell(f"error: {str(error).rstrip('. ?')}{'?' if str(error).endswith('?') else '.'} --help lists the flags.")
        sys.exit(1)


def spare_torch() -> None:
    """transformers imports torch wherever it is installed, which costs seconds and tokenizers do not need.

    Only a command may do this: transformers then goes without torch for the rest of the process. Other libraries,
    such as datasets, must find `sys.modules` as it was.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("transformers.utils").is_torch_available()  # which it remembers
    finally:
        del sys.modules["torch"]
