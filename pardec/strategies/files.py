"""Names a file among a strategy's heads, so that `drafts.derive` reads it."""

import os
from collections.abc import Iterable

from pardec.errors import UsageError

CORPUS, TABLE = "corpus", "table"


def file_head(kind: str, path: str | None) -> tuple[str, ...]:
    """KIND:MARK:PATH, where the mark changes when the file does."""
    if path is None:
        return ()
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise UsageError(f"The {kind} {path} is not a file. Check the path.")
    status = os.stat(path)
    return (f"{kind}:{status.st_size}-{status.st_mtime_ns}:{path}",)


def corpus_paths(head_names: Iterable[str]) -> list[str]:
    return [name.split(":", 2)[2] for name in head_names if name.startswith(f"{CORPUS}:")]
