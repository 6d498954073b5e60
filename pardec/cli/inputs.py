"""Where a command's prompts come from: `--prompt`, `--prompts` or standard input."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pardec.cli.decoding_flags import FLAGS
from pardec.errors import UsageError
from pardec.text.prompts.data_sets import DATA_SET_OPTIONS, DataSet, is_data_set
from pardec.text.prompts.files import FILE_OPTIONS, PromptFile
from pardec.text.prompts.lines import MAX_RECORD, guess_encoding
from pardec.text.prompts.made_up import MadeUp, is_made_up
from pardec.text.prompts.public import PUBLIC_SETS, fetch_public_set
from pardec.text.prompts.records import Conversation


@contextlib.contextmanager
def conversations(default: Path | None = None) -> Iterator[Iterable[Conversation]]:
    """They can be read more than once, so that all are checked before the first is decoded."""
    if FLAGS["prompt"].present + FLAGS["prompts"].present > 1:
        raise UsageError("Give one --prompt or one --prompts. For several prompts, put them in a file.")
    if FLAGS.prompt is not None:
        _options("--prompt", ())
        yield [Conversation(FLAGS.prompt, (), {}, "")]
    elif FLAGS.prompts is not None:
        with _named(FLAGS.prompts) as prompts:
            yield prompts
    elif default is not None:
        yield PromptFile(default, **_options("the built-in prompts", ()))
    else:
        yield [Conversation(_standard_input(**_options("standard input", ("encoding",))), (), {}, "")]


@contextlib.contextmanager
def _named(name: str) -> Iterator[Iterable[Conversation]]:
    """A file comes first, then a built-in or public set, a folder and a Hub id."""
    path = Path("/dev/stdin" if name == "-" else os.path.expanduser(name))
    if is_made_up(name):
        yield MadeUp(name, **_options(name, ()))
    elif name in PUBLIC_SETS and not os.path.isfile(path):
        yield PromptFile(fetch_public_set(name), **_options(name, ("field",)))
    elif is_data_set(name):
        yield DataSet(str(path), **_options("a data set", DATA_SET_OPTIONS))
    elif os.path.exists(path) and stat.S_ISFIFO(path.stat().st_mode):
        with tempfile.TemporaryDirectory() as folder:  # a pipe can be read only once
            with path.open("rb") as pipe, Path(folder, path.name).open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            label = "standard input" if name == "-" else name
            yield PromptFile(Path(folder, path.name), label, **_options("a file", FILE_OPTIONS))
    else:
        yield PromptFile(path, **_options("a file", FILE_OPTIONS))


def _options(source: str, names: tuple[str, ...]) -> dict[str, Any]:
    for name in (*FILE_OPTIONS, *DATA_SET_OPTIONS):
        if FLAGS[name].present and name not in names:
            raise UsageError(f"--{name} does not apply to {source}. Leave it out.")
    return {name: FLAGS[name].value for name in names}


def _standard_input(encoding: str | None) -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(MAX_RECORD + 1)
    if not data:
        raise UsageError("There is no prompt. Give --prompt TEXT or --prompts FILE, or pipe text in.")
    if len(data) > MAX_RECORD:
        raise UsageError(f"Standard input is one prompt, and is longer than {MAX_RECORD:,} bytes. Use --prompts.")
    encoding = guess_encoding(data[:1024], encoding)
    try:
        return data.decode(encoding)
    except UnicodeError:
        raise UsageError(f"Standard input is not {encoding} text. Name its encoding (--encoding cp1252).") from None
