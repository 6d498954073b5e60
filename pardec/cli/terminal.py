"""Prints text that came from a user or a model without letting it steer the terminal."""

import os
import re
import sys
from typing import TextIO

from pardec.errors import UsageError

# Control characters but for tab and newline, and the marks that reorder a line.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_errors_only = False


def inert(text: str) -> str:
    return CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def write(text: str, stream: TextIO) -> None:
    """A pipe or a file gets the text as it is."""
    write_as_it_is(inert(text) if stream.isatty() else text, stream)


def write_as_it_is(text: str, stream: TextIO) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        discard(stream)  # or the last flush fails again
        raise UsageError(f"Cannot write to standard output: {error.strerror}. Send it to a place with room.") from None


def discard(stream: TextIO) -> None:
    """Sends all further output on the stream's descriptor to /dev/null."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def tell(message: str) -> None:
    """Prints a line on standard error, which keeps standard output for results."""
    if not _errors_only or message.startswith("error: "):
        print(inert(message), file=sys.stderr, flush=True)


def keep_to_errors() -> None:
    """Silences all but errors, for a host that would only repeat what the first one says."""
    global _errors_only
    _errors_only = True
