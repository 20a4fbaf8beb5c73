"""`record` and `phase`: mark the phases of a real run. Neither imports torch."""

import atexit
import os
import sys
import threading
from contextlib import ContextDecorator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self

from gpucast.errors import GpucastError, check_count, check_number
from gpucast.recorder.writer import Writer

# Names the recording in progress, so that the phases of child processes go to the same file.
_VARIABLE = "GPUCAST_RECORDING"
# Deeper phases, which only recursion gives, count as part of the phase around them.
MAX_DEPTH = 64


class _Open(NamedTuple):
    writer: Writer
    number: int
    depth: int


_writer: Writer | None = None
_innermost: ContextVar[_Open | None] = ContextVar("gpucast_phase", default=None)
_joining = threading.RLock()


class record:
    """Record the phases inside a `with` block, and what this process and its children use meanwhile.

    The run is appended to `path`, so all ranks of a job may name one file. `rank` defaults to that of
    torch.distributed or of the launcher, and `interval` is the time between samples in seconds.
    If recording fails, one warning is logged and the job goes on.
    """

    def __init__(self, path: str | os.PathLike[str], *, rank: int | None = None, interval: float = 0.1) -> None:
        if not isinstance(path, str | os.PathLike):
            raise GpucastError(f"The path of a recording must be text or a Path, not {path!r}.")
        if rank is not None:
            check_count("rank", rank, 2**31, least=0)
        check_number("interval", interval, 0.01, 3600, "seconds")
        self._path, self._rank, self._interval_s = Path(os.path.abspath(path)), rank, interval  # noqa: PTH100
        self._entered: list[tuple[Writer, int, Writer | None, str | None] | None] = []

    def __enter__(self) -> Self:
        global _writer
        if _writer is not None and _writer.path == self._path:
            self._entered.append(None)
            return self
        outer_path = os.environ.get(_VARIABLE)
        writer = Writer(self._path)
        # A parent that records to this file samples this process too.
        writer.open(self._rank, None if outer_path == str(self._path) else self._interval_s)
        # The nameless phase is the run itself. Its end tells a finished job from a killed one.
        self._entered.append((writer, writer.begin("", None), _writer, outer_path))
        _writer = writer
        if writer.is_open:
            os.environ[_VARIABLE] = str(self._path)
        return self

    def __exit__(self, *exception: object) -> None:
        global _writer
        entered = self._entered.pop()
        if entered is None or entered[0].pid != os.getpid():
            return
        writer, run, _writer, outer_path = entered
        os.environ.pop(_VARIABLE, None)
        if outer_path is not None:
            os.environ[_VARIABLE] = outer_path
        writer.end(run)
        writer.close()


class phase(ContextDecorator):
    """Mark a `with` block, or every call of a decorated function, as a phase. Outside a recording it does nothing.

    Phases nest, and "a/b" is "b" inside "a". A new thread or process starts at the top level.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._entered: list[tuple[_Open | None, list[_Open]]] = []

    def _recreate_cm(self) -> "phase":
        return phase(self._name)  # calls of a decorated function may overlap

    def __enter__(self) -> Self:
        outer, opened = _innermost.get(), []
        writer = current_writer()
        if writer is not None:
            parent, depth = (outer.number, outer.depth) if outer and outer.writer is writer else (None, 0)
            names = [name for name in str(self._name).split("/") if name] or ["(unnamed)"]
            for name in names[: MAX_DEPTH - depth]:
                parent, depth = writer.begin(name, parent), depth + 1
                opened.append(_Open(writer, parent, depth))
        if opened:
            _innermost.set(opened[-1])
        self._entered.append((outer, opened))
        return self

    def __exit__(self, *exception: object) -> None:
        outer, opened = self._entered.pop()
        for writer, number, _ in reversed(opened):
            if writer.pid == os.getpid():
                writer.end(number)
        if opened:
            _innermost.set(outer)


def recording_path() -> str | None:
    """The file to which this process or a parent of it is recording."""
    return os.environ.get(_VARIABLE)


def current_writer() -> Writer | None:
    """This process's part of the recording in progress, if there is one."""
    return _writer or _join_parent()


def _join_parent() -> Writer | None:
    global _writer
    path = recording_path()
    if path is None:
        return None
    with _joining:
        if _writer is None:
            writer = Writer(Path(path))
            writer.open(rank=None, interval_s=None)
            atexit.register(writer.flush)
            if workers := sys.modules.get("multiprocessing.util"):  # whose processes skip atexit
                workers.Finalize(None, writer.flush, exitpriority=0)
            _writer = writer
    return _writer


def _leave_writer_to_parent() -> None:
    global _writer, _joining
    _writer, _joining = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_writer_to_parent)
