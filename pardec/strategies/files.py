"""A resource that is read from a file."""

import dataclasses
import os
from typing import Any, ClassVar

from pardec.api import Resource, UsageError


@dataclasses.dataclass(frozen=True)
class FileResource(Resource[Any]):
    """The key holds the file's size and time, so that a file which has changed is read again."""

    description: ClassVar[str]

    path: str
    stamp: tuple[int, int] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        path = os.path.expanduser(self.path)
        if not os.path.isfile(path):
            raise UsageError(f"The {self.description} {path} is not a file. Check the path.")
        status = os.stat(path)
        object.__setattr__(self, "path", path)
        object.__setattr__(self, "stamp", (status.st_size, status.st_mtime_ns))

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,)
