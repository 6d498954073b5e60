"""Opens what names a set of prompts: a file, a pipe, a built-in or public set, a data set, or a list."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pardec.errors import UsageError
from pardec.text.prompts.data_sets import DATA_SET_OPTIONS, DataSet, is_data_set
from pardec.text.prompts.files import FILE_OPTIONS, PromptFile
from pardec.text.prompts.made_up import MadeUp, is_made_up
from pardec.text.prompts.public import PUBLIC_SETS, fetch_public_set
from pardec.text.prompts.records import Conversation, RecordReader
from pardec.text.tokenizer import is_token_ids

READING_OPTIONS = tuple(dict.fromkeys((*FILE_OPTIONS, *DATA_SET_OPTIONS)))


@contextlib.contextmanager
def open_prompts(source: str | os.PathLike[str] | Iterable[Any], **options: Any) -> Iterator[Iterable[Conversation]]:
    """Yields conversations that can be read more than once, so that all are checked before the first is decoded.

    A file comes first, then a built-in or public set, a folder and a Hub id.
    """
    if not isinstance(source, str | os.PathLike):
        applicable(options, "a list of prompts", ())
        yield _listed(source)
        return
    name = os.fspath(source)
    path = Path("/dev/stdin" if name == "-" else os.path.expanduser(name))
    if is_made_up(name):
        yield MadeUp(name, **applicable(options, name, ()))
    elif name in PUBLIC_SETS and not os.path.isfile(path):
        yield PromptFile(fetch_public_set(name), **applicable(options, name, ("field",)))
    elif is_data_set(name):
        yield DataSet(str(path), **applicable(options, "a data set", DATA_SET_OPTIONS))
    elif os.path.exists(path) and stat.S_ISFIFO(path.stat().st_mode):
        with tempfile.TemporaryDirectory() as folder:  # a pipe can be read only once
            with path.open("rb") as pipe, Path(folder, path.name).open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            label = "standard input" if name == "-" else name
            yield PromptFile(Path(folder, path.name), label, **applicable(options, "a file", FILE_OPTIONS))
    else:
        yield PromptFile(path, **applicable(options, "a file", FILE_OPTIONS))


def applicable(options: Mapping[str, Any], source: str, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the options that this source takes, and refuses any other that is not None."""
    for name, value in options.items():
        if value is not None and name not in names:
            raise UsageError(f"--{name} does not apply to {source}. Leave it out.")
    return {name: options.get(name) for name in names}


def _listed(prompts: Iterable[Any]) -> list[Conversation]:
    """Each is a prompt as `generate` takes it, or a record as in a file."""
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise UsageError(f"The prompts are a list, or the name of a file or a set, not {prompts!r:.40}.")
    conversations = []
    reader = RecordReader()
    for number, given in enumerate(prompts, 1):
        prompt = given.tolist() if hasattr(given, "tolist") else given
        place = f"prompt {number}"
        if isinstance(prompt, list | tuple) and prompt and is_token_ids(prompt):
            conversations.append(Conversation(list(map(int, prompt)), (), {}, place))  # type: ignore[arg-type]
        else:
            is_chat = isinstance(prompt, list | tuple)
            record = {"messages": list(prompt), "continue_final_message": True} if is_chat else prompt
            conversations.append(reader.read(place, record))
    if not conversations:
        raise UsageError("The list of prompts is empty. Give at least one.")
    return conversations
