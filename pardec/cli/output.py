"""`--output`: one JSON object per prompt, in input order, written as prompts finish."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

from pardec.errors import UsageError
from pardec.system.storage import identity

FORMAT_VERSION = 1
TABLES = (".csv", ".tsv", ".parquet", ".xlsx")


def check_writable(targets: Mapping[str, str | None], *sources: str) -> None:
    """Refuses at once a flag's file that could not be written later, or that the command also uses otherwise."""
    taken = {identity(source): "an input" for source in sources}
    if os.path.isfile("/dev/stdout") and identity("/dev/stdout") in taken:
        raise UsageError("Standard output goes to a file that this command also uses. Send it to another.")
    for flag, name in targets.items():
        if name is None:
            continue
        if flag == "output" and Path(name).suffix.lower() in TABLES:
            raise UsageError(f"--output writes JSON Lines. Name it {Path(name).with_suffix('.jsonl')}.")
        if identity(name) in taken and not Path(name).is_char_device():
            raise UsageError(f"--{flag} would overwrite {name}, which is {taken[identity(name)]}. Name another file.")
        taken[identity(name)] = f"--{flag}"
        path = os.path.realpath(os.path.expanduser(name))
        exists = os.path.exists(os.path.expanduser(name))
        folder = os.path.dirname(path)
        if os.path.isdir(path) or not (
            os.access(os.path.expanduser(name), os.W_OK) if exists else os.access(folder, os.W_OK)
        ):
            raise UsageError(f"Cannot write {name}. Give --{flag} a file in a folder that exists and is writable.")


class OutputFile:
    """An existing file keeps its content until there is a result to replace it with."""

    def __init__(self, name: str):
        self._path = Path(os.path.expanduser(name))
        self._existed = os.path.exists(self._path)
        try:
            self._file: BinaryIO = self._path.open("ab", buffering=0)
        except OSError as error:
            raise self._failure(error) from None
        self._early: dict[int, bytes] = {}
        self._next = 0
        self._size: int | None = None  # of the whole records so far

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """After an interruption, also writes the rows that finished before a batch mate."""
        with self._file:
            for index in sorted(self._early):
                self._write(self._early.pop(index))
        if self._size is None and not self._existed:
            self._path.unlink(missing_ok=True)

    def add(self, index: int, record: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **record})
        strict = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN or infinity
        self._early[index] = f"{json.dumps(strict)}\n".encode()
        while self._next in self._early:
            self._write(self._early.pop(self._next))
            self._next += 1

    def _write(self, line: bytes) -> None:
        regular = self._path.is_file()
        try:
            if self._size is None:
                self._size = self._file.truncate(0) if regular else 0
            rest = line
            while rest:
                rest = rest[self._file.write(rest) :]
            self._size += len(line)
        except OSError as error:
            self._early.clear()
            if regular:
                self._file.truncate(self._size or 0)  # half a line would make the rest unreadable
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> UsageError:
        return UsageError(f"Cannot write {self._path}: {error.strerror}. Name a file in a writable folder with room.")
