"""A progress bar with the time left, or where there is no terminal a line for each tenth."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)


def tracked(items: Sequence[int], title: str, done: int = 0, status: Callable[[], str] = str) -> Iterator[int]:
    """`done` more came before these. Only this loop redraws the bar: a thread would take a core from the work."""
    if not items:
        return
    console = Console(stderr=True)
    total = done + len(items)
    began = time.monotonic()
    log.info("%s: %d of %d to go.", title, len(items), total)
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    is_shown = console.is_terminal and not console.is_jupyter  # where a bar would need widgets
    with progress.Progress(*columns, console=console, transient=True, auto_refresh=False, disable=not is_shown) as bar:
        task = bar.add_task("", total=total, completed=done)
        for count, item in enumerate(items, 1):
            yield item
            if count == 1:  # which also compiled
                began = time.monotonic()
            seconds = (time.monotonic() - began) / max(count - 1, 1) * (len(items) - count)
            text = f"{f'{timedelta(seconds=round(seconds))} left' if count > 1 else ''} {status()}".strip()
            bar.update(task, advance=1, description=text, refresh=True)
            if console.is_jupyter:
                print(f"\r{title}: {done + count} of {total}, {text:36}", end="\n" * (count == len(items)), flush=True)
            elif not is_shown and 10 * (done + count) // total > 10 * (done + count - 1) // total:
                log.info("%d of %d%s", done + count, total, text and f", {text}")
