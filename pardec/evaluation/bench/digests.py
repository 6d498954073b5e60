"""Digests of the code that a benchmark ran, by which a resumed run notices an edit."""

import contextlib
import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pardec.core.strategy import Strategy

PACKAGE = Path(__file__).parents[2]


def pardec_digest() -> str:
    """Returns a digest of pardec's own code, which changes between releases too."""
    files = sorted(file for file in PACKAGE.rglob("*") if file.suffix in (".py", ".cc", ".h"))
    return _digest(file.read_bytes() for file in files)


def source_digest(strategy: Strategy) -> str | None:
    """Returns a digest of the user's code in a strategy, so that an edited one does not resume an old run."""
    classes = list(_users_classes(strategy))
    return _digest(source for cls in classes for source in _sources(cls)) if classes else None


def first_release_digest(strategy: Strategy) -> str | None:
    """Returns the digest that pardec 0.1.0 stored, or None where that covered its own code, which has since changed."""
    classes = [type(part) for part in getattr(strategy, "drafters", (strategy,))]
    if any(_is_pardecs(cls) or _folder(cls) is None for cls in classes):
        return None
    return _digest(source for cls in classes for source in _sources(cls))


def _users_classes(value: Any) -> Iterator[type]:
    """Looks into every option, since a merge or another composition holds its parts there."""
    if isinstance(value, tuple):
        for item in value:
            yield from _users_classes(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        if not _is_pardecs(type(value)):
            yield type(value)
        yield from _users_classes(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))


def _is_pardecs(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "pardec"


def _folder(cls: type) -> Path | None:
    try:
        file = Path(inspect.getfile(cls))
    except (OSError, TypeError):
        return None
    return file.resolve().parent


def _sources(cls: type) -> Iterator[bytes]:
    """Yields the modules that were loaded from the class's folder."""
    folder = _folder(cls)
    if folder is None:  # a notebook has no file, but keeps the source of each function
        for _, method in inspect.getmembers(cls, inspect.isfunction):
            if not _is_pardecs(method):
                with contextlib.suppress(OSError):
                    yield inspect.getsource(method).encode()
        return
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    for file in sorted({Path(file).absolute() for file in loaded if isinstance(file, str)}):
        if file.parent.resolve() == folder:
            with contextlib.suppress(OSError):
                yield file.read_bytes()


def _digest(sources: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8]
