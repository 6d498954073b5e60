"""A benchmark's folder: what was run, and a record per output. A stopped run resumes from it."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pardec.errors import UsageError, differences
from pardec.evaluation.bench.contenders import Record
from pardec.evaluation.bench.resuming import Resumption, Run, as_stored
from pardec.system.storage import contents, locked, write_whole, writing

FORMAT_VERSION = 1
RUN = "run.json"
RECORDS = "records.jsonl"
PASS_COST = "pass_cost.json"


class Store:
    """Only whole rounds count, so that resuming keeps the contenders taking turns.

    Without a `resumption`, a folder that holds rounds must describe exactly this run.
    """

    def __init__(self, folder: Path, run: Mapping[str, Any], resumption: Resumption | None = None):
        self.folder = folder
        self.run = as_stored({"format_version": FORMAT_VERSION, **run})
        self.rounds = 0
        self._resumption = resumption

    def __enter__(self) -> Self:
        with writing(self.folder), contextlib.ExitStack() as stack:
            stack.enter_context(
                locked(self.folder, f"Another benchmark is writing to {self.folder}. Wait, or name another folder.")
            )
            if not (self.folder / RUN).exists() and contents(self.folder):
                raise UsageError(f"{self.folder} holds other files, which a report might replace. Name a new folder.")
            self._resume()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def add_round(self, records: Sequence[Record]) -> list[Record]:
        stamped = [{"format_version": FORMAT_VERSION, **record, "round_records": len(records)} for record in records]
        with writing(self.folder), (self.folder / RECORDS).open("a", encoding="utf-8") as file:
            file.write("".join(f"{json.dumps(record)}\n" for record in stamped))
        self.rounds += 1
        return stamped

    def note(self, **facts: Any) -> None:
        """Adds to run.json what is known only once something has run."""
        self.run |= facts
        self.write(RUN, self.run)

    def records(self) -> Iterator[Record]:
        return (record for record, _ in self._read_records())

    def read(self, name: str) -> dict[str, Any] | None:
        try:
            content = json.loads((self.folder / name).read_bytes())
            version = content["format_version"]
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise UsageError(
                f"{self.folder / name} is damaged or not pardec's. Restore it, or name a new folder."
            ) from None
        if version != FORMAT_VERSION:
            raise UsageError(
                f"{self.folder / name} has format version {version}. Upgrade pardec, or name a new folder."
            )
        return content

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        with writing(self.folder):
            text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
            write_whole(self.folder / name, f"{text}\n".encode())

    def _resume(self) -> None:
        stored = self.read(RUN)
        size = 0
        in_round = 0
        for record, end in self._read_records():
            in_round += 1
            if in_round == record["round_records"]:
                self.rounds += 1
                size = end
                in_round = 0
        if not self.rounds:  # nothing to lose, as after a first try that failed
            (self.folder / PASS_COST).unlink(missing_ok=True)
            self.write(RUN, self.run)
        else:
            self._continue(stored or {})
        with (self.folder / RECORDS).open("ab") as file:
            file.truncate(size)

    def _continue(self, stored: Run) -> None:
        rules = self._resumption
        changes = rules.changes(stored, self.run, self.rounds) if rules else list(differences(stored, self.run))
        if changes:
            raise UsageError(
                f"{self.folder} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat those, or name a new folder."
            )
        if rules:
            self.run = rules.continued(stored, self.run, self.rounds)
        if self.run != stored:
            self.write(RUN, self.run)

    def _read_records(self) -> Iterator[tuple[Record, int]]:
        """Yields each record with the offset of its end. A last line without its newline was cut off by a crash."""
        path = self.folder / RECORDS
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    record = json.loads(line)
                    record["round_records"]
                except (ValueError, KeyError, TypeError):
                    if not line.endswith(b"\n"):
                        return
                    raise UsageError(
                        f"{path}, line {number} is damaged. Delete it and all after it to resume."
                    ) from None
                if line.endswith(b"\n"):
                    yield record, file.tell()
