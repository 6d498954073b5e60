"""A prompt file as a sequence of conversations, read afresh at each iteration and never held in memory."""

import dataclasses
import json
import mimetypes
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pardec.errors import UsageError, unknown
from pardec.system.notices import Notices
from pardec.text.prompts import fields
from pardec.text.prompts.fields import by_name, column_name
from pardec.text.prompts.headers import NAME
from pardec.text.prompts.json_records import goes_on, read_json
from pardec.text.prompts.lines import LineError, TextSource, open_text
from pardec.text.prompts.records import Conversation, RecordReader
from pardec.text.prompts.tables import DELIMITERS, read_csv, read_parquet, read_workbook

OPTIONS_OF = {
    "text": ("encoding",),
    "json": ("field", "encoding"),
    "jsonl": ("field", "encoding"),
    "csv": ("field", "encoding", "delimiter", "header", "quotes"),
    "tsv": ("field", "encoding", "delimiter", "header", "quotes"),
    "parquet": ("field",),
    "xlsx": ("field", "header", "sheet"),
}
FORMATS = tuple(OPTIONS_OF)
EXTENSIONS = {f".{name}": name for name in FORMATS[1:]} | {".ndjson": "jsonl", ".pq": "parquet", ".xlsm": "xlsx"}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
DOCUMENTS = (".xls", ".ods", ".numbers", ".docx", ".doc", ".rtf", ".pdf", ".zip")
FILE_OPTIONS = ("field", "format", "encoding", "delimiter", "header", "quotes", "sheet")
COLUMNS = tuple(name for name in fields.PROMPTS if "." not in name)


@dataclasses.dataclass
class PromptFile:
    """The conversations in a file. The options settle what the file leaves ambiguous."""

    path: Path
    label: str | None = None  # for messages, in place of the path
    field: str | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: int | None = None  # its line
    quotes: bool | None = None  # whether they enclose cells, or are just text
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise unknown("format", str(self.format), FORMATS)
        self.field = self.field and column_name(self.field)
        self.delimiter = "\t" if self.delimiter in ("tab", r"\t") else self.delimiter
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"The delimiter must be one character, or the word tab, not {self.delimiter!r}.")
        self._name = self.label or str(self.path)
        self._reader = RecordReader(self.field, Path() if self.label else self.path.parent)
        self._notices = Notices(__name__)

    def __iter__(self) -> Iterator[Conversation]:
        return self._reader.read_all(self.records())

    def records(self) -> Iterator[tuple[str, Any]]:
        """Yields each record after its place."""
        is_empty = True
        try:
            for place, record in self._records():
                is_empty = False
                yield f"{self._name}, {place}", record
        except UsageError as error:
            raise UsageError(f"{self._name}{',' if isinstance(error, LineError) else ':'} {error}") from None
        except UnicodeError as error:
            raise UsageError(f"{self._name} is cut off or in another encoding ({error}). Save it as UTF-8.") from None
        except Exception as error:
            if not _is_from_storage(error):
                raise
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"Cannot read the prompts in {self._name}: {reason}. Check the path and the file."
            ) from None
        if is_empty:
            raise UsageError(f"{self._name} holds no prompts. Add some, or name another file.")

    def _format(self) -> str:
        name = Path(self.path.name.lower())
        suffix = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
        if self.format is None and suffix in DOCUMENTS:
            raise UsageError(f"pardec does not read {suffix} files. Save it as .xlsx, as CSV or as plain text.")
        medium = mimetypes.types_map.get(suffix, "").partition("/")[0]
        if self.format is None and medium in ("audio", "image"):
            raise UsageError(f"this is an {medium} file, and holds no prompts. Give it to --{medium}.")
        given = [name for name in FILE_OPTIONS if name != "format" and getattr(self, name) is not None]
        kind = self.format or EXTENSIONS.get(suffix, "text" if set(given) <= {"encoding"} else "csv")
        if idle := [name for name in given if name not in OPTIONS_OF[kind]]:
            raise UsageError(f"--{idle[0]} does not apply to a {kind} file. Leave it out.")
        return kind

    def _records(self) -> Iterator[tuple[str, Any]]:
        kind = self._format()
        wanted = list(dict.fromkeys([self.field, *map(str.strip, self.field.split(","))])) if self.field else COLUMNS
        if kind == "parquet":
            yield from ((f"row {row}", record) for row, record in read_parquet(self.path))
            return
        if kind == "xlsx":
            rows = read_workbook(self.path, wanted, self.sheet, self.header)
            yield from ((f"row {row}", record) for row, record in rows)
            return
        with open_text(self.path, self.encoding) as source:
            records: Iterable[tuple[int, Any]]
            if kind in ("csv", "tsv"):
                delimiters = self.delimiter or "\t" * (kind == "tsv") + DELIMITERS
                records = read_csv(source, wanted, delimiters, self.header, self.quotes, self._warn)
            elif kind == "text":
                records = self._lines(source)
            else:
                documents = read_json(source, by_line=kind == "jsonl")
                records = ((line, record) for line, each in documents for record in _unwrapped(each, self.field))
            yield from ((f"line {line}", record) for line, record in records)

    def _warn(self, line: int, message: str) -> None:
        self._notices.warn(message, f"{self._name}, line {line}")

    def _lines(self, source: TextSource) -> Iterator[tuple[int, str]]:
        is_checked = self.format is not None
        for line in filter(str.strip, source):
            if not is_checked and (other := _looks_like(line)):
                raise LineError(
                    source.line, f"this looks like {other}. Say which it is: --format {other} or --format text."
                )
            if not is_checked and column_name(line) in COLUMNS:
                self._warn(source.line, "this is read as a prompt. If it is a column's header, add --format csv.")
            is_checked = True
            yield source.line, line.removesuffix("\n")


def _is_from_storage(error: Exception) -> bool:
    """Each decompressor has an error class of its own."""
    return isinstance(error, OSError | EOFError) or bool(
        re.search("zlib|isal|igzip|lzma|zstd", repr(type(error)).lower())
    )


def _unwrapped(record: Any, field: str | None) -> list[Any]:
    """Opens an object that only wraps the list, such as {"data": [...]}. Its system prompt holds for all."""
    outer = by_name(record) if isinstance(record, dict) else {}
    lists = {name: value for name, value in outer.items() if isinstance(value, list) and name not in fields.SHARED}
    if len(lists) != 1 or _has_any(outer, [field] if field else fields.USUAL):
        return [record]
    name, items = lists.popitem()
    shared = {key: outer[key] for key in fields.SHARED if key in outer}
    if items and all(isinstance(item, dict) for item in items):
        holds_prompts = _has_any(by_name(items[0]), [field] if field else fields.PROMPTS)
        is_wrapper = holds_prompts or not _has_any(outer, fields.OTHER)
        return [shared | item for item in items] if is_wrapper else [record]
    if items and name in ("prompts", "questions"):
        return [shared | {field or "prompt": item} for item in items]
    return [record]


def _has_any(record: dict[str, Any], names: Iterable[str]) -> bool:
    paths = (path.strip() for name in names for path in (name, *name.split(",")))
    return any(fields.at_path(record, path) is not fields.MISSING for path in paths)


def _looks_like(first_line: str) -> str | None:
    """Returns the format that a file named as plain text seems to have."""
    try:
        value = json.loads(first_line)
    except json.JSONDecodeError as error:
        if goes_on(error) and first_line.lstrip().startswith(("[", "{")):
            return "json"
    except (ValueError, RecursionError):
        return None
    else:
        if isinstance(value, list) and value and all(isinstance(item, str | dict) for item in value):
            return "json"
        if isinstance(value, dict) and (_has_any(by_name(value), fields.PROMPTS) or _unwrapped(value, None) != [value]):
            return "jsonl"
    names = [column_name(cell).strip('"') for cell in re.split(f"[{DELIMITERS}]", first_line)]
    has_a_prompts_column = len(names) > 1 and any(name in COLUMNS for name in names)
    if has_a_prompts_column and ("\t" in first_line or all(map(NAME.fullmatch, names))):
        is_prose = ", " in first_line and not set(names) & set(fields.IDS)
        return "tsv" if "\t" in first_line else None if is_prose else "csv"
    return "csv" if re.fullmatch(r"sep=.", first_line.strip("\n")) else None
