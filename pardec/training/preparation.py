"""Keeps completed examples on disk, a batch to a file. Named by what went into them, they serve every run."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pardec.core.strategy import Strategy
from pardec.errors import UsageError
from pardec.runtime import hosts
from pardec.runtime.settings import Settings
from pardec.system.progress import tracked
from pardec.system.storage import write_whole, writing
from pardec.training.features import Example, SourcedExample, Unprepared, complete
from pardec.training.shares import Preparer

FORMAT_VERSION = 1


class Recipe(NamedTuple):
    """All that decides a completed example, besides its own tokens."""

    checksum: str  # of the model's weights
    end_tokens: tuple[int, ...]
    dtype: str
    max_new_tokens: int
    temperature: float
    recorder: Strategy


class Prepared(Sequence[Example]):
    """Reads an example's features only when it is asked for, so that the set may be larger than memory."""

    def __init__(self, files: Sequence[Path], batch_size: int, count: int):
        self._files = files
        self._batch_size = batch_size
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._read(range(self._count)[index], Example._fields)

    def texts(self) -> list[Example]:
        """Returns all examples without their features."""
        return [self._read(index, ("tokens", "is_answer")) for index in range(self._count)]

    def _read(self, index: int, fields: Sequence[str]) -> Example:
        batch, row = divmod(index, self._batch_size)
        with safe_open(self._files[batch], "numpy") as file:
            return Example(*(file.get_tensor(f"{row}.{field}") for field in fields))


def prepare(preparer: Preparer, examples: Sequence[Unprepared], recipe: Recipe, folder: Path, size: int) -> Prepared:
    """Completes the batches of this host's share that the folder lacks, and waits for the other hosts."""
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    files = [folder / file_name(recipe, number * size, batch) for number, batch in enumerate(batches)]
    settings = Settings(max_new_tokens=recipe.max_new_tokens, temperature=recipe.temperature)
    share = range(preparer.group, len(files), preparer.groups)
    missing = [number for number in share if not _is_whole(files[number])]
    if preparer.groups == 1:  # hosts that work together must take the same batches
        missing = [number for number in share if not hosts.everywhere(number not in missing)]
    for number in tracked(missing, f"Preparing batches in {folder}", done=len(share) - len(missing)):
        done = complete(preparer.model, batches[number], number * size, size, settings, recipe.recorder)
        tensors = {f"{row}.{name}": x for row, each in enumerate(done) for name, x in each._asdict().items()}
        tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
        content = save(tensors, {"format_version": str(FORMAT_VERSION), "checksum": _checksum(tensors)})
        if preparer.writes:
            with writing(folder):
                write_whole(files[number], content)
    hosts.everywhere()
    if not hosts.everywhere(all(file.is_file() for file in files)):
        raise UsageError(
            f"The hosts do not share {folder}. Name a folder that all can read with --config.prepared=DIR."
        )
    return Prepared(files, size, len(examples))


def digest(examples: Sequence[Unprepared], *context: Any) -> str:
    content = [(each.tokens.tolist(), each.is_answer.tolist()) for each in examples]
    sources = [each.source_digest for each in examples if isinstance(each, SourcedExample)]
    return hashlib.sha256(repr((*context, content, *sources)).encode()).hexdigest()[:24]


def file_name(recipe: Recipe, first_index: int, batch: Sequence[Unprepared]) -> str:
    return f"{digest(batch, FORMAT_VERSION, *map(str, recipe), first_index)}.safetensors"


def _checksum(tensors: Mapping[str, np.ndarray]) -> str:
    parts = [(name, values.shape, zlib.crc32(values.tobytes())) for name, values in sorted(tensors.items())]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("checksum") == _checksum(file.get_tensors())
    except (SafetensorError, OSError):
        return False
