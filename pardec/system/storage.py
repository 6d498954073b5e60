"""Folders that one process writes at a time, and files that a kill or a full disk cannot leave half written."""

import contextlib
import fcntl
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from pardec.errors import UsageError, first_line


def local_folder(name: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(name):
        raise UsageError(f"{name} is not a local folder. Mount the bucket or drive, and give that path.")
    return Path(os.path.expanduser(name))


@contextlib.contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Makes the folder, and holds it against other processes where the file system can; some mounted drives cannot."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(refusal) from None
        yield
    finally:
        os.close(descriptor)


def identity(name: str | os.PathLike[str]) -> object:
    """Returns what is the same for every path to one file, whether through a link or a descriptor."""
    path = os.path.expanduser(name)
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def contents(folder: Path) -> list[Path]:
    """Returns a folder's entries, without unfinished writes and without what Finder or Jupyter leave."""
    return [path for path in folder.iterdir() if path.suffix != ".part" and not path.name.startswith(".")]


def write_whole(path: Path, content: bytes) -> None:
    """Replaces a file at one stroke, and removes what a killed process left of an earlier try."""
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    for earlier in path.parent.glob(f"{glob.escape(path.name)}.*.part"):
        if _has_ended(earlier.suffixes[-2].lstrip(".")):
            earlier.unlink(missing_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _has_ended(process: str) -> bool:
    with contextlib.suppress(ValueError, PermissionError, OverflowError):
        try:
            os.kill(int(process), 0)  # which only asks
        except ProcessLookupError:
            return True
    return False


@contextlib.contextmanager
def writing(folder: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except errors as error:
        reason = getattr(error, "strerror", None) or first_line(error)[:300]
        raise UsageError(
            f"Cannot write to {folder}: {reason}. What was saved before is intact. "
            "Make room or mend that, and run the command again to resume."
        ) from None
