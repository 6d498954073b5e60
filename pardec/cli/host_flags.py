"""The flags that join one command on several hosts. Only the first prints and writes."""

import contextlib
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator

import jax
from absl import flags

from pardec.cli import terminal
from pardec.cli.interrupts import plain_interrupts
from pardec.errors import LARGEST_COUNT, UsageError, first_line, plain_out_of_memory
from pardec.runtime.hosts import is_first

LAST_WORDS_SECONDS = 2  # for the others to report the same mistake
LOST_HOST_SIGNS = ("Connection closed by peer", "Connection reset by peer")

FLAGS = flags.FLAGS
flags.DEFINE_string(
    "coordinator", None, "Join several hosts: auto on a TPU pod or under Slurm, or HOST:PORT of the first."
)
flags.DEFINE_integer(
    "processes",
    None,
    "The number of processes that join at the --coordinator address.",
    lower_bound=1,
    upper_bound=LARGEST_COUNT,
)
flags.DEFINE_integer(
    "process_id",
    None,
    "This process's number, from 0, among those that join at the --coordinator address.",
    lower_bound=0,
)


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Joins the other hosts, which must happen before anything touches a device."""
    _join()
    if jax.process_count() == 1:
        yield
        return
    # The library behind CPU collectives reports its connections on standard output.
    results = os.dup(sys.stdout.fileno()) if is_first() else os.open(os.devnull, os.O_WRONLY)
    terminal.discard(sys.stdout)
    sys.stdout = open(results, "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)  # noqa: SIM115
    if not is_first():
        logging.getLogger("pardec").setLevel(logging.ERROR)
        terminal.keep_to_errors()
    try:
        with plain_out_of_memory(), plain_interrupts():
            yield
    except (Exception, KeyboardInterrupt) as error:
        # An orderly exit would wait minutes for hosts that are waiting for this one.
        if isinstance(error, UsageError):
            terminal.tell(f"error: {error}")
        elif any(sign in str(error) for sign in LOST_HOST_SIGNS):
            terminal.tell("error: Another host has stopped. What was saved is intact: start the command again on all.")
        elif not isinstance(error, KeyboardInterrupt | BrokenPipeError):
            traceback.print_exc()
        time.sleep(LAST_WORDS_SECONDS)
        os._exit(1)


def _join() -> None:
    address = FLAGS.coordinator
    count = FLAGS.processes
    number = FLAGS.process_id
    if address in (None, "auto"):
        if (count, number) != (None, None):
            raise UsageError("--processes and --process_id need the first host's address. Add --coordinator HOST:PORT.")
    elif not re.fullmatch(r".+:\d+", address):
        raise UsageError(f"--coordinator is auto or HOST:PORT, not {address!r}.")
    elif count is None or number is None or number >= count:
        raise UsageError("With a --coordinator address, give --processes N, and a --process_id from 0 to N-1.")
    try:
        if address == "auto":
            jax.distributed.initialize()
        elif address is not None:
            # JAX would listen on every interface, even for processes of one machine.
            bind = address if address.startswith(("127.", "localhost:")) else None
            jax.distributed.initialize(
                address, count, number, cluster_detection_method="deactivate", coordinator_bind_address=bind
            )
    except (ValueError, RuntimeError) as error:
        raise UsageError(
            f"Cannot join the other hosts ({first_line(error)}). "
            "Give each --coordinator HOST:PORT, --processes and --process_id."
        ) from None


def leave_to_first(*file_flags: str) -> None:
    for name in () if is_first() else file_flags:
        FLAGS[name].value = None
