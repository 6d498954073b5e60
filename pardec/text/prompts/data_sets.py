"""Prompts from the `datasets` library: a Hub id or a local folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pardec.errors import UsageError, unknown
from pardec.text.prompts.files import DOCUMENTS, EXTENSIONS
from pardec.text.prompts.records import Conversation, to_conversation
from pardec.text.prompts.tables import column_name

DATA_SET_OPTIONS = ("field", "subset", "split")


def is_data_set(name: str) -> bool:
    """A folder, or what looks like a Hub id and not like a file."""
    path = Path(os.path.expanduser(name))
    is_file = path.suffix.lower() in (*EXTENSIONS, *DOCUMENTS, ".txt", ".gz") or os.path.exists(path)
    return bool(name and os.path.isdir(path)) or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_file)


class DataSet:
    """Its rows stay on disk, mapped into memory."""

    def __init__(self, name: str, field: str | None = None, subset: str | None = None, split: str | None = None):
        import datasets

        try:
            splits = datasets.load_dataset(name, subset)
        except Exception as error:  # from the Hub client, Arrow, or a builder
            reason = " ".join(str(error.__cause__ or error).split())[:300]
            remedy = "Choose one with --subset." if "config" in reason.lower() else "Check its name, or give a file."
            raise UsageError(f"{name} is no file, and does not load as a data set ({reason}). {remedy}") from error
        names = list(map(str, splits))
        usual = [each for each in ("test", "validation") if each in names] or names
        if split is None and len(usual) > 1 and usual[0] != "test":
            raise UsageError(f"{name} has the splits {', '.join(names)}. Choose one with --split.")
        if split is not None and split not in names:
            raise unknown("split", split, names)
        self._name = name
        self._split = split or usual[0]
        self.field = field and column_name(field)
        self._rows = splits[self._split]
        if not len(self._rows):
            raise UsageError(f"The {self._split} split of {name} is empty. Choose another with --split.")

    def __iter__(self) -> Iterator[Conversation]:
        return (to_conversation(record, self.field, place) for place, record in self.records())

    def records(self) -> Iterator[tuple[str, Any]]:
        """Each after its place."""
        return ((f"{self._name}, {self._split} row {number}", row) for number, row in enumerate(self._rows, 1))
