"""Where a command's prompts come from: `--prompt`, `--prompts` or standard input."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from pardec.cli import flags
from pardec.cli.flags import FLAGS
from pardec.errors import UsageError
from pardec.generation import LanguageModel
from pardec.settings import Settings
from pardec.text.batching import Request
from pardec.text.prompts.lines import MAX_RECORD, guess_encoding
from pardec.text.prompts.records import Conversation


@contextlib.contextmanager
def conversations() -> Iterator[Iterable[Conversation]]:
    """They can be read more than once, so that all are checked before the first is decoded."""
    if FLAGS.prompts is None:
        for name in flags.FILE_OPTIONS:
            if FLAGS[name].present and (name != "encoding" or FLAGS.prompt is not None):
                raise UsageError(f"--{name} describes a file. Add --prompts FILE, or leave it out.")
        given = FLAGS.prompt is not None
        yield [Conversation(FLAGS.prompt if given else _standard_input(), (), {}, "")]
    elif FLAGS.prompt is not None:
        raise UsageError("Both --prompt and --prompts are given. Use one of them.")
    else:
        path = Path("/dev/stdin" if FLAGS.prompts == "-" else os.path.expanduser(FLAGS.prompts))
        if not (os.path.exists(path) and stat.S_ISFIFO(path.stat().st_mode)):
            yield flags.prompt_file(path)
            return
        with tempfile.TemporaryDirectory() as folder:  # a pipe can be read only once
            with path.open("rb") as pipe, Path(folder, path.name).open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            yield flags.prompt_file(Path(folder, path.name))


def requests(model: LanguageModel, prompts: Iterable[Conversation], settings: Settings) -> Iterator[Request]:
    for index, conversation in enumerate(prompts):
        try:
            yield model.request(conversation.opening, settings, index)
        except UsageError as error:
            raise UsageError(f"{conversation.place}: {error}" if conversation.place else str(error)) from None


def _standard_input() -> str:
    data = b"" if sys.stdin is None or sys.stdin.isatty() else sys.stdin.buffer.read(4 * MAX_RECORD + 1)
    if not data:
        raise UsageError("There is no prompt. Give --prompt TEXT or --prompts FILE, or pipe text in.")
    if len(data) > 4 * MAX_RECORD:
        raise UsageError(f"Standard input is one prompt, and is longer than {MAX_RECORD:,} characters. Use --prompts.")
    encoding = guess_encoding(data[:1024], FLAGS.encoding)
    try:
        return data.decode(encoding)
    except UnicodeError:
        raise UsageError(f"Standard input is not {encoding} text. Name its encoding (--encoding cp1252).") from None
