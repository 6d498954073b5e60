"""A prompt file as a sequence of conversations, read afresh at each iteration and never held in memory."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pardec.errors import UsageError, unknown
from pardec.text.prompts.json_records import read_json
from pardec.text.prompts.lines import LineError, open_text
from pardec.text.prompts.records import FIELDS, Conversation, to_conversation
from pardec.text.prompts.tables import DELIMITERS, column_name, read_csv, read_parquet

FORMATS = ("text", "json", "jsonl", "csv", "tsv", "parquet")
EXTENSIONS = {f".{name}": name for name in FORMATS[1:]} | {".ndjson": "jsonl", ".pq": "parquet"}
DOCUMENTS = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".doc", ".rtf", ".pdf", ".zip")
FILE_OPTIONS = ("field", "format", "encoding", "delimiter", "header", "quotes")


@dataclasses.dataclass(frozen=True)
class PromptFile:
    """The options settle what the file leaves ambiguous."""

    path: Path
    label: str | None = None  # for messages, in place of the path
    field: str | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: int | None = None  # its line
    quotes: bool | None = None  # whether they enclose cells, or are just text

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise unknown("format", str(self.format), FORMATS)
        if self.field is not None:
            object.__setattr__(self, "field", column_name(self.field))
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"The delimiter must be one character, or the word tab, not {self.delimiter!r}.")

    def __iter__(self) -> Iterator[Conversation]:
        return (to_conversation(record, self.field, place) for place, record in self.records())

    def records(self) -> Iterator[tuple[str, Any]]:
        """Each after its place."""
        empty = True
        for place, record in self._records():
            empty = False
            yield f"{self._name}, {place}", record
        if empty:
            raise UsageError(f"{self._name} holds no prompts. Add some, or name another file.")

    def _format(self) -> str:
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        if self.format is None and suffix in DOCUMENTS:
            raise UsageError(f"pardec does not read {suffix} files. Save it as CSV or as plain text.")
        table_or_text = "csv" if self._table_options or self.field else "text"
        return self.format or EXTENSIONS.get(suffix, table_or_text)

    def _records(self) -> Iterator[tuple[str, Any]]:
        try:
            kind = self._format()
            idle = self._table_options * (kind not in ("csv", "tsv")) + ["field"] * bool(self.field and kind == "text")
            if idle := idle + ["encoding"] * bool(self.encoding and kind == "parquet"):
                raise UsageError(f"--{idle[0]} does not apply to a {kind} file. Leave it out.")
            if kind == "parquet":
                yield from ((f"row {row}", record) for row, record in read_parquet(self.path))
                return
            with open_text(self.path, self.encoding) as source:
                records: Iterable[tuple[int, Any]]
                if kind in ("csv", "tsv"):
                    delimiters = self.delimiter or "\t" * (kind == "tsv") + DELIMITERS
                    records = read_csv(source, self._wanted, delimiters, self.header, self.quotes)
                elif kind == "text":
                    records = self._lines(source)
                else:
                    records = self._unwrapped(read_json(source, by_line=kind == "jsonl"))
                yield from ((f"line {line}", record) for line, record in records)
        except UsageError as error:
            raise UsageError(f"{self._name}{',' if isinstance(error, LineError) else ':'} {error}") from None
        except UnicodeError as error:
            raise UsageError(f"{self._name} is cut off or in another encoding ({error}). Save it as UTF-8.") from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"Cannot read the prompts in {self._name}: {reason}. Check the path and the file."
            ) from None

    @property
    def _name(self) -> str:
        return self.label or str(self.path)

    @property
    def _table_options(self) -> list[str]:
        return [name for name in ("delimiter", "header", "quotes") if getattr(self, name) is not None]

    @property
    def _wanted(self) -> tuple[str, ...]:
        return (self.field,) if self.field else FIELDS

    def _lines(self, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
        unchecked = self.format is None
        for number, line in enumerate(lines, 1):
            if line.strip():
                if unchecked and (other := _looks_like(line)):
                    raise LineError(
                        number, f"this looks like {other}. Say which it is: --format {other} or --format text."
                    )
                unchecked = False
                yield number, line.removesuffix("\n")

    def _unwrapped(self, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        """Opens an object that only wraps the list, such as {"data": [...]}."""
        for line, record in records:
            wraps = isinstance(record, dict) and not any(column_name(name) in self._wanted for name in record)
            lists = {name: value for name, value in record.items() if isinstance(value, list)} if wraps else {}
            name, items = next(iter(lists.items()), ("", []))
            holds_records = column_name(name) in ("prompts", "questions") or all(
                isinstance(item, dict) for item in items
            )
            yield from ((line, item) for item in (items if len(lists) == 1 and items and holds_records else [record]))


def _looks_like(first_line: str) -> str | None:
    """The format that a file named as plain text seems to have."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(first_line), dict) and any(column_name(name) in FIELDS for name in record):
            return "jsonl"
    cells = first_line.split("\t")
    return "tsv" if len(cells) > 1 and any(column_name(cell) in FIELDS for cell in cells) else None
