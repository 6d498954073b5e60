"""JAX's threads do not survive a fork, so a child that used them would wait for ever."""

import functools
import os

from pardec.errors import UsageError


@functools.cache
def first_process() -> int:
    """Returns the process that first asked, which must be before JAX's threads start."""
    return os.getpid()


def refuse_fork() -> None:
    """Call it before any work on a device. It raises in a process that was forked after such work."""
    if first_process() != os.getpid():
        raise UsageError(
            "This process was forked from one that had already used a model, and JAX cannot run in it. "
            'Start it with multiprocessing.get_context("spawn").'
        )
