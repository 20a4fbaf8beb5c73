"""One process's part of a recording. No method raises: a failure is logged once, and ends the recording."""

import itertools
import json
import logging
import os
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from gpucast.io.text import printable
from gpucast.recorder.counters import ProcessTree, thread_usage
from gpucast.recorder.log import append, header_line, now_s, open_log
from gpucast.recorder.sampler import sample_line, start_sampler, stop_sampler

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")

# A line is written at once, so that it survives a kill, while writing has taken no more than this share of the time.
# Beyond that, lines wait a moment and go together.
_WRITING_SHARE = 0.003
_WRITING_CREDIT_S = 0.03
_FLUSH_DELAY_S = 0.1


class Writer:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = os.getpid()
        self.has_failed = False
        self._process = os.urandom(4).hex()
        self._descriptor: int | None = None
        self._sampler: subprocess.Popen[bytes] | None = None
        self._numbers = itertools.count()
        self._pending: deque[str] = deque()
        self._lock = threading.RLock()  # a signal handler may mark a phase in the middle of a write
        self._timer: threading.Timer | None = None
        self._paid_until_s = 0.0

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def open(self, rank: int | None, interval_s: float | None) -> None:
        """Join the file, and sample this process tree unless `interval_s` is None."""
        try:
            self._descriptor = open_log(self.path)
            self._pending.append(header_line(self._process, _find_rank(rank), sampled=interval_s is not None))
            self.flush()
        except Exception as error:
            self._give_up(error)
        if interval_s is not None and self.is_open:
            try:
                # The sampler takes a moment to start, and what is used until then counts from here.
                self._pending.append(sample_line(self._process, ProcessTree(self.pid).usage()))
                self.flush()
                self._sampler = start_sampler(self.path, self._process, interval_s)
            except Exception as error:
                _warn(f"gpucast records phases only, since it cannot sample resources: {error}")

    def begin(self, name: str, parent: int | None) -> int:
        """Mark the start of a phase, and return its number."""
        number = next(self._numbers)
        within = "null" if parent is None else parent
        self._mark(f'"begin":{number},"name":{json.dumps(name)},"parent":{within}')
        return number

    def end(self, number: int) -> None:
        self._mark(f'"end":{number}')

    def flush(self) -> None:
        if self.pid != os.getpid():  # a forked child has a copy of what its parent will write
            return
        with self._lock:
            self._timer = None
            try:
                lines = "".join([self._pending.popleft() for _ in range(len(self._pending))])
                if lines and self._descriptor is not None:
                    append(self._descriptor, lines)
            except Exception as error:
                self._give_up(error)

    def close(self) -> None:
        self.flush()
        self._release()
        with suppress(Exception):
            if self._sampler is not None and not stop_sampler(self._sampler) and not self.has_failed:
                _warn(f"gpucast's sampler stopped early, so {self.path} lacks some of the use of resources.")

    def _mark(self, fields: str) -> None:
        if self._descriptor is None:
            return
        try:
            time_s = now_s()
            cpu_s, system_s, disk_bytes = thread_usage()
            self._pending.append(
                f'{{{fields},"process":"{self._process}","thread":{threading.get_native_id()},'
                f'"time":{time_s:.6f},"used":[{cpu_s:.6f},{system_s:.6f},{disk_bytes}]}}\n'
            )
            if self._paid_until_s <= time_s:
                self.flush()
                earliest_s = time_s - _WRITING_CREDIT_S / _WRITING_SHARE
                self._paid_until_s = max(self._paid_until_s, earliest_s) + (now_s() - time_s) / _WRITING_SHARE
            elif self._timer is None:
                self._timer = timer = threading.Timer(_FLUSH_DELAY_S, self.flush)
                timer.daemon = True
                timer.start()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.has_failed = True
        self._release()
        _warn(f"gpucast cannot record to {self.path}: {getattr(error, 'strerror', None) or error}. The job goes on.")

    def _release(self) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                with suppress(OSError):
                    os.close(descriptor)


def _find_rank(given: int | None) -> int | None:
    if given is not None:
        return given
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def _warn(message: str) -> None:
    # Not warnings.warn, which raises under -W error.
    logging.getLogger("gpucast").warning("%s", printable(message))
