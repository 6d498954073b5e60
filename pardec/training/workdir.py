"""Writes a workdir: one run at a time, and never so that a kill loses more than the steps since a checkpoint.

Several hosts share the folder. Each writes its part of a checkpoint, and the first host all else.
"""

import contextlib
import json
import logging
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax

from pardec.errors import UsageError, differences, is_out_of_memory
from pardec.models.workdir import FORMAT_VERSION, HEAD, MODEL, RUN, read_run
from pardec.runtime import hosts
from pardec.system.storage import contents, locked, write_whole, writing
from pardec.system.versions import versions
from pardec.training.config import with_later_keys

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
METRICS_VERSION = 1
KEPT = 2  # so that a damaged checkpoint leaves one to fall back on

log = logging.getLogger(__name__)


class Workdir:
    """A run's folder. Entering it takes its lock and reads `run`, the content of run.json."""

    def __init__(self, folder: Path, prepared: Path | None = None):
        self.folder = folder
        self._prepared = prepared and prepared.resolve()
        self.run: dict[str, Any] = {}

    def __enter__(self) -> Self:
        with writing(self.folder), contextlib.ExitStack() as stack:
            if hosts.is_first():
                stack.enter_context(
                    locked(self.folder, f"Another run is training in {self.folder}. Wait, or name another workdir.")
                )
            self._require_shared()
            self.run = read_run(self.folder) or {}
            self._written_by = self.run.get("versions", {})
            if self.run:
                self.run["config"] = with_later_keys(self.run["config"])
            elif any(map(self._is_foreign, contents(self.folder))):
                raise UsageError(f"{self.folder} holds other files, which training might replace. Name a new folder.")
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _require_shared(self) -> None:
        if jax.process_count() == 1:
            return
        mark = self.folder / f"{hosts.from_first(secrets.randbits(31))}.part"
        if hosts.is_first():
            mark.touch()
        hosts.everywhere()
        is_shared = hosts.everywhere(mark.exists())
        if hosts.is_first():
            mark.unlink()
        if not is_shared:
            raise UsageError(f"The hosts do not share {self.folder}. Give all one --workdir on a shared file system.")

    def require_same(self, part: str, given: Mapping[str, Any], free: tuple[str, ...] = ()) -> None:
        """Refuses a part of the run that differs from the stored one, but in `free` keys or without results to lose."""
        if self._has_results():
            stored = {key: value for key, value in self.run[part].items() if key not in free}
            given = {key: value for key, value in given.items() if key not in free}
            if found := list(differences(stored, json.loads(json.dumps(given)))):
                raise UsageError(
                    f"{self.folder} holds another run: {'; '.join(found)}. Repeat that, or name a new workdir."
                )

    @property
    def version(self) -> int:
        """The run's format version, which stays the one that it began in."""
        return self.run["format_version"] if self.run and self._has_results() else FORMAT_VERSION

    def note(self, **fields: Any) -> None:
        """Adds fields to run.json."""
        self.run = {**self.run, "format_version": self.version, **fields}
        self.write(RUN, f"{json.dumps(self.run, indent=2)}\n".encode())

    def write(self, name: str, content: bytes) -> None:
        if hosts.is_first():
            with writing(self.folder):
                write_whole(self.folder / name, content)

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        if hosts.is_first():
            with writing(self.folder), (self.folder / METRICS).open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps({'format_version': METRICS_VERSION, **record})}\n")

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the records of metrics.jsonl, without a line that a kill cut off."""
        records = []
        with contextlib.suppress(FileNotFoundError):
            for line in (self.folder / METRICS).read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    records.append(json.loads(line))
        return records

    def save(self, step: int, state: Any) -> None:
        """Writes a checkpoint, and deletes all but the newest `KEPT`."""
        folder = self.folder.absolute() / CHECKPOINTS
        partial = folder / f"{step}.part"
        save = _orbax("save")
        try:
            with writing(self.folder, Exception):  # Orbax's storage library has errors of its own
                folder.mkdir(exist_ok=True)
                save(partial, _by_path(state), overwrite=True)
                if hosts.everywhere() and hosts.is_first():
                    partial.rename(folder / str(step))
        finally:
            for path in folder.glob("*.part*") if hosts.is_first() else ():
                shutil.rmtree(path, ignore_errors=True)
        if self.run.get("versions") != versions():  # the optimiser's state is laid out as optax has it
            self.note(versions=versions())
        for old in self._steps()[KEPT:] if hosts.is_first() else ():
            shutil.rmtree(folder / str(old), ignore_errors=True)

    def restore(self, state: Any) -> tuple[int, Any]:
        """Returns step and state of the newest readable checkpoint, or 0 and `state`. Later metrics are dropped."""
        shapes = {
            name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in _by_path(state).items()
        }
        start = 0
        damaged = []
        load = _orbax("load")
        for array in jax.tree.leaves(state) if self._steps() else ():
            array.delete()  # two states might not fit the device
        for step in self._steps():
            path = self.folder.absolute() / CHECKPOINTS / str(step)
            try:
                arrays = load(path, shapes)
                start = step
                state = jax.tree.unflatten(jax.tree.structure(state), [arrays[name] for name in shapes])
                break
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                first_line = str(error).strip().partition("\n")[0]
                damaged.append((path, f"{type(error).__name__}: {first_line:.150}"))
        if damaged and not start:
            path, reason = damaged[0]
            then = ", ".join(f"{name} {version}" for name, version in self._written_by.items())
            remedy = "Restore one" if self._written_by in ({}, versions()) else f"Resume with {then}"
            raise UsageError(
                f"No checkpoint in {path.parent} can be read ({reason}). {remedy}, or delete them to start again."
            )
        hosts.everywhere()  # all have read what the first now changes
        for path, reason in damaged if hosts.is_first() else ():
            log.warning(
                "The checkpoint %s cannot be read (%s). It is set aside, and step %d is used.", path, reason, start
            )
            with writing(self.folder):
                path.rename(path.with_suffix(f".damaged-{os.getpid()}"))
        lines = [f"{json.dumps(record)}\n" for record in self.metrics() if record["step"] <= start]
        self.write(METRICS, "".join(lines).encode())
        return start, state

    def _has_results(self) -> bool:
        return bool(self._steps()) or any((self.folder / name).exists() for name in (HEAD, MODEL))

    def _is_foreign(self, path: Path) -> bool:
        return path.suffix != ".log" and not (self._prepared and self._prepared.is_relative_to(path.resolve()))

    def _steps(self) -> list[int]:
        return sorted(
            (int(path.name) for path in (self.folder / CHECKPOINTS).glob("*") if path.name.isdecimal()), reverse=True
        )


def _orbax(name: str) -> Any:
    """Returns a function of Orbax, whose names are longer before 0.12. Demanding that replaces Colab's protobuf."""
    from orbax.checkpoint import v1

    return getattr(v1, name, None) or getattr(v1, f"{name}_pytree")


def _by_path(state: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="-"): x for path, x in jax.tree.leaves_with_path(state)}
