"""Opens a text file however it was saved: any Unicode encoding, any line ends, gzipped or not."""

import codecs
import contextlib
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from pardec.errors import UsageError

MAX_RECORD = 4_000_000  # characters in a line, a cell or a JSON record
# UTF-32 first, because one of its marks begins with one of UTF-16's.
BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and the bytes that did not decode


class LineError(UsageError):
    """A fault at a place in a file; the reader adds the file's name."""

    def __init__(self, line: int, message: str):
        super().__init__(f"line {line}: {message}")


def too_long(line: int) -> LineError:
    return LineError(line, f"this record is longer than {MAX_RECORD:,} characters. Split or shorten it.")


def guess_encoding(head: bytes, named: str | None = None) -> str:
    """A byte-order mark is believed first, then the user. UTF-16 without a mark shows by its zero bytes."""
    for marks, encoding in BYTE_ORDER_MARKS:
        if head.startswith(marks):
            return encoding
    if named is not None:
        try:
            "".encode(named).decode(named)
        except LookupError:
            raise UsageError(f"Unknown encoding {named!r}. Try utf-8, utf-16, cp1252 or latin-1.") from None
        return named
    even = head[0::2].count(0)
    odd = head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


class TextSource:
    """Reads a file by lines or in pieces, and knows the line that it has reached."""

    def __init__(self, file: IO[str], encoding: str):
        self._file = file
        self._encoding = encoding
        self.line = 1

    def __iter__(self) -> Iterator[str]:
        while text := self._checked(self._file.readline(MAX_RECORD + 1)):
            if len(text) > MAX_RECORD and not text.endswith("\n"):
                raise too_long(self.line)
            yield text

    def read(self, size: int) -> str:
        return self._checked(self._file.read(size))

    def _checked(self, text: str) -> str:
        if fault := NOT_TEXT.search(text):
            raise LineError(
                self.line + text.count("\n", 0, fault.start()),
                f"this is not {self._encoding} text. Save it as UTF-8, or name its encoding (--encoding cp1252).",
            )
        self.line += text.count("\n")
        return text


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextSource]:
    with path.open("rb") as plain:
        stream = gzip.GzipFile(fileobj=plain) if plain.peek(2).startswith(b"\x1f\x8b") else plain
        encoding = guess_encoding(stream.peek(1024)[:1024], encoding)
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as file:
            yield TextSource(file, encoding)
