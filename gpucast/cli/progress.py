"""Progress on standard error, for the library's progress callbacks: bars in a terminal, and lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from gpucast.forecast.phrases import duration
from gpucast.io.text import printable

Show = Callable[[str, int, int], None]

LINE_EVERY_S = 20.0


def progress_bars() -> AbstractContextManager[Show]:
    """Yields `show(what, done, total)`. Work that ends within `LINE_EVERY_S` leaves nothing in a log."""
    return _bars() if sys.stderr.isatty() else _lines()


@contextmanager
def _bars() -> Iterator[Show]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        tasks = {}

        def show(what: str, done: int, total: int) -> None:
            if what not in tasks:
                tasks[what] = bars.add_task(escape(printable(what)))
            bars.update(tasks[what], completed=done, total=total)

        yield show


@contextmanager
def _lines() -> Iterator[Show]:
    """A thread writes them, so that one long piece of work is not taken for a hang."""
    start, finished, latest = time.monotonic(), threading.Event(), "Working"

    def show(what: str, done: int, total: int) -> None:
        nonlocal latest
        latest = f"{printable(what)}: {done:,} of {total:,}"

    def write() -> None:
        with suppress(OSError, ValueError):  # the reader has gone
            while not finished.wait(LINE_EVERY_S):
                print(f"{latest} after {duration(time.monotonic() - start)}", file=sys.stderr, flush=True)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield show
    finally:
        finished.set()
        writer.join()
