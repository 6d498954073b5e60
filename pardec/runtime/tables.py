"""Recycling's tables on disk: gathered from finished rows, and read to warm others."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pardec.errors import UsageError
from pardec.strategies.recycling import Prediction
from pardec.strategies.ring import Ring
from pardec.system.storage import write_whole
from pardec.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
WARMING = "lookup+recycling"  # keeps a table on any machine, which auto may not
LARGEST = 1 << 15  # predictions; each draft token searches all of them


class TableWriter:
    """Keeps the newest prediction for each context."""

    def __init__(self, tokenizer: Tokenizer):
        self._mark = _mark(tokenizer)
        self._gathered: list[Prediction] = []

    def add(self, state: Any, rows: Iterable[int]) -> None:
        """Gathers the predictions of some finished rows from their batch's state."""
        parts = jax.tree.leaves(state, lambda part: isinstance(part, Ring))
        tables = [part for part in parts if isinstance(part, Ring) and isinstance(part.entries, Prediction)]
        if not tables:
            raise UsageError("This run keeps no table of predictions. Use --strategy recycling or lookup+recycling.")
        for row in rows:
            stamps = tables[0].stamps[row]
            slots = np.argsort(stamps)[np.count_nonzero(stamps == 0) :]
            self._gathered.append(Prediction(*(field[row, slots] for field in tables[0].entries)))
        joined = jax.tree.map(lambda *fields: np.concatenate(fields), *self._gathered)
        newest = len(joined.context) - 1 - np.unique(joined.context[::-1], axis=0, return_index=True)[1]
        self._gathered = [Prediction(*(field[np.sort(newest)[-LARGEST:]] for field in joined))]

    def save(self, path: str | os.PathLike[str]) -> int:
        """Writes the table, and returns the number of its predictions."""
        table: Any = self._gathered[0]._asdict()
        about = json.dumps({"format_version": FORMAT_VERSION, "vocabulary": self._mark})
        try:
            write_whole(Path(path).expanduser(), save(table, {"pardec": about}))
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}. Name a file in a folder with room.") from None
        return len(table["context"])


def read_table(path: str, tokenizer: Tokenizer) -> Prediction:
    try:
        with safe_open(path, "numpy") as file:
            about = json.loads(file.metadata()["pardec"])
            version = about["format_version"]
            table = Prediction(**file.get_tensors()) if version == FORMAT_VERSION else None
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is damaged or not a table. Write one with `decode --save_table`.") from None
    if table is None:
        raise UsageError(f"{path} has format version {version}. Upgrade pardec to read it.")
    if about.get("vocabulary") != _mark(tokenizer):
        raise UsageError(f"{path} was saved with another tokenizer. Write one for this model with --save_table.")
    return table


def _mark(tokenizer: Tokenizer) -> str:
    return hashlib.sha256(repr(sorted(tokenizer.vocabulary().items())).encode()).hexdigest()[:16]
