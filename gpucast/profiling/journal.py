"""The file that a crawl appends to: one JSON row a line, safe against a kill and against a second crawl."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import from_row
from gpucast.errors import GpucastError

_ROW_START = b'{"version"'


class Journal:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self.measurements = self._recover()  # those that the file held when it was opened

    def append(self, row: dict[str, Any]) -> None:
        self._write(json.dumps(row, allow_nan=False).encode() + b"\n")

    def _write(self, content: bytes) -> None:
        """Write to the descriptor itself, since the file's buffer would try a failed write again as it closes."""
        descriptor = self._file.fileno()
        size_bytes = os.fstat(descriptor).st_size
        try:
            while content:
                content = content[os.write(descriptor, content) :]
            os.fsync(descriptor)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(descriptor, size_bytes)
            raise GpucastError(
                f"Cannot write {self._path}: {error.strerror}. Its rows are kept, and the same command resumes."
            ) from error

    def _recover(self) -> list[Measurement]:
        """Read every row, and only then cut off a half-written last one: a file of another kind is left alone."""
        self._file.seek(0)
        measurements: list[Measurement] = []
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            if _is_torn(line):
                self._file.truncate(self._file.tell() - len(line))
                return measurements
            if line.strip():
                measurements.append(self._read_row(line, number))
        if not line.endswith(b"\n"):
            self._write(b"\n")
        return measurements

    def _read_row(self, line: bytes, number: int) -> Measurement:
        try:
            row = json.loads(line)
            if not isinstance(row, dict):
                raise ValueError("It is no JSON object.")
            return from_row(row)
        except (ValueError, GpucastError) as error:
            raise GpucastError(
                f"{self._path}, line {number} is not a crawl's row, so the file was left as it is. "
                f"Mend that line or give another --out. {error}"
            ) from error


def _is_torn(line: bytes) -> bool:
    # After a power cut, the lost end of a file can read as zeros.
    if line.endswith(b"\n") or not (line.startswith(b'{"') or _ROW_START.startswith(line.rstrip(b"\0"))):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """The journal at `path`, locked until the block or the process ends."""
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise GpucastError(f"Cannot write {path}: {error.strerror}.") from error
    with file:
        if not path.is_file():
            raise GpucastError(f"{path} is no ordinary file, so a crawl could not resume from it.")
        try:
            locked = filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError as error:
            raise GpucastError(f"Cannot lock {path}: {error.strerror}. Give an --out on a local disk.") from error
        if not locked:
            raise GpucastError(f"Another crawl is writing {path}. Wait for it, or give another --out.")
        yield Journal(file, path)
