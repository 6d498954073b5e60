"""Reads the rows of CSV and Parquet files as records."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from pardec.errors import UsageError
from pardec.text.prompts.lines import MAX_RECORD, LineError

DELIMITERS = ",;\t|"
TITLE_LINES = 20  # how far down the header may stand


def column_name(text: str) -> str:
    return text.strip().lower()


def read_csv(
    lines: Iterable[str], wanted: Collection[str], delimiter: str | None, usual: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The header is the line that names a `wanted` column. `usual` is the delimiter if it names nothing else."""
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = iter(lines)
    head = list(itertools.islice(lines, TITLE_LINES))
    skipped, delimiter, header = _find_header(head, wanted, delimiter or usual + DELIMITERS)
    for name in wanted:
        if header.count(name) > 1:
            raise LineError(skipped, f"two columns are called {name}. Rename one.")

    rows = csv.reader(itertools.chain(head[skipped:], lines), delimiter=delimiter, strict=True)
    line = skipped + 1
    try:
        for cells in rows:
            if any(map(str.strip, cells[len(header) :])):
                raise LineError(
                    line,
                    f"this row has {len(cells)} cells, but the header has {len(header)}. Put quotes around text "
                    f"that contains {delimiter!r}, or name the real delimiter (--delimiter ';').",
                )
            repeats_header = list(map(column_name, cells)) == header and len(header) > 1
            if any(map(str.strip, cells)) and not repeats_header:
                yield line, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue=""))
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise LineError(
            line, f"this row is not valid CSV ({error}). Close its quotes, and double those inside."
        ) from None


def _find_header(head: list[str], wanted: Collection[str], delimiters: str) -> tuple[int, str, list[str]]:
    headers = [
        (number, delimiter, cells)
        for number, line in enumerate(head, 1)
        for delimiter in delimiters
        for cells in [list(map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))]
        if any(cell in wanted for cell in cells)
    ]
    if not headers:
        first = next((line.strip()[:60] for line in head if line.strip()), "")
        raise LineError(
            1,
            f"no header names a column {' or '.join(wanted)}; the file begins with {first!r}. "
            "Name the column with --field, or read each line as a prompt with --format text.",
        )
    # A lone "Prompt" is a title if the next line that says anything is a fuller header.
    number, _, cells = first_header = headers[0]
    following = next((n for n, line in enumerate(head[number:], number + 1) if line.strip(DELIMITERS + " \n")), None)
    fuller = (header for header in headers if header[0] == following and sum(map(bool, header[2])) > 1)
    return next(fuller, first_header) if sum(map(bool, cells)) == 1 else first_header


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from enumerate((row for batch in file.iter_batches(256) for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise UsageError(f"it is not a whole Parquet file ({error}). Save it again.") from None
