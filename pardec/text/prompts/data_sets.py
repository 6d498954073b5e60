"""Prompts from the `datasets` library: a Hub id or a local folder."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pardec.errors import UsageError, unknown
from pardec.text.prompts.fields import MEDIA, by_name
from pardec.text.prompts.files import COMPRESSED, DOCUMENTS, EXTENSIONS
from pardec.text.prompts.records import Conversation, RecordReader

DATA_SET_OPTIONS = ("field", "subset", "split", "data_files")


def is_data_set(name: str) -> bool:
    """Returns whether the name is a folder, or looks like a Hub id and not like a file."""
    path = Path(os.path.expanduser(name))
    is_file = path.suffix.lower() in (*EXTENSIONS, *DOCUMENTS, *COMPRESSED, ".txt") or os.path.exists(path)
    return bool(name and os.path.isdir(path)) or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file)


@functools.cache
def _media_folder() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, since a record may outlive its data set."""
    return tempfile.TemporaryDirectory()


def _spelled(value: Any) -> str:
    """The bytes of a sound or an image wait in a file, whose path takes their place."""
    if not isinstance(value, bytes):
        return str(value)[:100]
    path = Path(_media_folder().name, hashlib.sha256(value).hexdigest())
    path.write_bytes(value)
    return str(path)


class DataSet:
    """Streams one split as far as it is read. The rows are kept in a temporary file, so that each is fetched once."""

    def __init__(
        self,
        name: str,
        field: str | None = None,
        subset: str | None = None,
        split: str | None = None,
        data_files: str | None = None,
    ):
        import datasets

        self._name = name
        self._reader = RecordReader(field)
        with self._explained():
            builder = datasets.load_dataset_builder(name, subset, data_files=data_files)
            files = builder.config.data_files
            names = list(map(str, files or builder.info.splits))
            usual = [each for each in ("test", "validation") if each in names] or names
            if split is None and len(usual) > 1 and usual[0] != "test":
                raise UsageError(f"{name} has the splits {', '.join(names)}. Choose one with --split.")
            if split is not None and split not in names:
                raise unknown("split", split, names)
            self._split = split or usual[0]
            for other in (each for each in list(files or ()) if str(each) != self._split):
                del files[other]  # or the builder would look into them for the columns
            rows = builder.as_streaming_dataset(self._split)
            if MEDIA.keys() & by_name(rows.features or {}).keys():
                rows.info.features = None  # so that sounds and images stay files, which needs no torch
            self._unread = iter(rows)
        self._kept = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._kept.close)
        if next(self.records(), None) is None:
            raise UsageError(f"The {self._split} split of {name} is empty. Choose another with --split.")

    def __iter__(self) -> Iterator[Conversation]:
        return self._reader.read_all(self.records())

    def records(self) -> Iterator[tuple[str, Any]]:
        """Yields each record after its place."""
        offset = 0
        for number in itertools.count(1):
            self._kept.seek(offset)
            if not (line := self._kept.readline() or self._fetch()):
                return
            offset += len(line)
            yield f"{self._name}, {self._split} row {number}", json.loads(line)

    def _fetch(self) -> bytes:
        with self._explained():
            row = next(self._unread, None)
            line = b"" if row is None else f"{json.dumps(row, default=_spelled)}\n".encode()
            self._kept.write(line)
        return line

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # from the Hub client, Arrow, or a builder
            reason = " ".join(str(error.__cause__ or error).split())[:300]
            remedy = "Choose one with --subset." if "config" in reason.lower() else "Check its name, or give a file."
            raise UsageError(
                f"{self._name} is no file, and does not load as a data set ({reason}). {remedy}"
            ) from error
