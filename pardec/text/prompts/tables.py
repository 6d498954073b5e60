"""Reads the rows of CSV and Parquet files as records."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pardec.errors import UsageError
from pardec.text.prompts.lines import MAX_RECORD, LineError

DELIMITERS = ",;\t|"
TITLE_LINES = 20  # how far down the header may stand
NAME = re.compile(r"([^\W\d][\w.#-]*( [\w.#-]+){0,2})?")  # what a column may well be called


def column_name(text: str) -> str:
    return text.strip().lower()


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read_csv(
    lines: Iterable[str], wanted: Collection[str], delimiters: str, header_line: int | None, quotes: bool | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the line that names a `wanted` column. If it names nothing else, the first delimiter holds."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = iter(lines)
    head = list(itertools.islice(lines, header_line or TITLE_LINES))
    if not any(map(str.strip, head)) and len(head) < TITLE_LINES:
        return
    skipped, delimiter, header = _find_header(head, wanted, delimiters, header_line)
    for name in wanted:
        if header.count(name) > 1:
            raise LineError(skipped, f"two columns are called {name}. Rename one.")

    # Prompts are never stripped, but a header typed as "id, prompt" shows that the space belongs to the delimiter.
    spaced = 0 < head[skipped - 1].count(delimiter) == head[skipped - 1].count(f"{delimiter} ")
    rows = csv.reader(
        itertools.chain(head[skipped:], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
        skipinitialspace=spaced,
        strict=True,
    )
    line = skipped + 1
    try:
        for cells in rows:
            if any(map(str.strip, cells[len(header) :])):
                raise LineError(
                    line,
                    f"this row has {len(cells)} cells, but the header has {len(header)}. Put quotes around text "
                    f"that contains {delimiter!r}, or name the real delimiter (--delimiter ';').",
                )
            # Spreadsheets quote the cells of a tab-separated file, and most programs do not.
            if quotes is None and delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise LineError(line, "a quote here seems to take in the next rows. Add --quotes if so, or --noquotes.")
            repeats_header = list(map(column_name, cells)) == header and len(header) > 1
            if any(map(str.strip, cells)) and not repeats_header:
                yield line, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise LineError(
            line, f"this row is not valid CSV ({error}). If quotes are just text here, add --noquotes."
        ) from None


def _find_header(head: list[str], wanted: Collection[str], delimiters: str, given: int | None) -> Header:
    candidates: dict[int, Header] = {}
    for number, line in enumerate(head, 1):
        for delimiter in delimiters if given in (None, number) else "":
            names = list(map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if any(name in wanted for name in names):
                candidates.setdefault(number, Header(number, delimiter, names))
    if not candidates:
        start = next((line.strip()[:60] for line in head[(given or 1) - 1 :] if line.strip()), "")
        raise LineError(
            given or 1,
            f"no header names a column {' or '.join(wanted)}; the text begins with {start!r}. "
            "Name the column with --field, or read each line as a prompt with --format text.",
        )

    # A title can also contain the word "prompt" between commas, and so can the first row.
    first = next(iter(candidates.values()))
    filled = (number for number, line in enumerate(head, 1) if number > first.line and line.strip(DELIMITERS + " \n"))
    second = candidates.get(next(filled, 0))
    if second is None or second.names == first.names or not all(map(NAME.fullmatch, second.names)):
        return first
    if not all(map(NAME.fullmatch, first.names)) or set(filter(None, first.names)) < set(second.names):
        return second
    raise LineError(
        first.line, f"this or line {second.line} could be the header. Say which, as in --header {first.line}."
    )


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from enumerate((row for batch in file.iter_batches(256) for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UsageError(f"it is not a whole Parquet file ({error}). Save it again.") from None
