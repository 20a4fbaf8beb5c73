"""A recorded run in memory. Phases are held as arrays, since there may be millions."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

ROOT = 0  # the path of the run itself

# One time that a phase ran. `open` means that its end is missing, and `end_s` is then when its process was last seen.
SPAN = np.dtype(
    [("path", "i8"), ("process", "i8"), ("thread", "i8"), ("start_s", "f8"), ("end_s", "f8"), ("open", "?")]
)
# A stretch of a span in which no phase inside it ran on its thread. If nothing else ran on that thread either, the
# piece has what the thread used; otherwise those fields are 0, and the samples account for it.
PIECE = np.dtype(
    [("span", "i8"), ("start_s", "f8"), ("end_s", "f8"), ("cpu_s", "f8"), ("system_s", "f8"), ("disk_bytes", "f8")]
)
TOTALS = ("cpu_s", "system_s", "read_bytes", "written_bytes", "network_bytes")
GAUGES = ("memory_bytes", "queued_per_cpu", "blocked_threads", "gpus_busy", "gpu_memory_bytes")
SAMPLE = np.dtype([(name, "f8") for name in ("time", *TOTALS, *GAUGES)])


class PathEntry(NamedTuple):
    parent: int  # always an earlier entry; -1 for the root
    name: str


@dataclass(kw_only=True)
class Process:
    host: str
    pid: int
    rank: int | None
    sampled_by: int | None = None  # the process whose samples cover this one
    samples: np.ndarray = field(default_factory=lambda: np.empty(0, SAMPLE))


@dataclass(kw_only=True)
class Recording:
    """Times are seconds from the start of the run."""

    name: str
    seconds: float
    paths: list[PathEntry]
    processes: list[Process]
    spans: np.ndarray
    pieces: np.ndarray
    warnings: list[str]

    def ranks(self) -> np.ndarray:
        """Return each process's rank, or 0 if it has none."""
        return np.array([process.rank or 0 for process in self.processes])

    def path_texts(self) -> list[str]:
        texts = [""]
        for parent, name in self.paths[1:]:
            texts.append(name if parent == ROOT else f"{texts[parent]}/{name}")
        return texts


def covered_s(keys: np.ndarray, start_s: np.ndarray, end_s: np.ndarray, size: int) -> np.ndarray:
    """Return, for each key below `size`, the time during which at least one of its intervals is open."""
    keys, times = np.tile(keys, 2), np.concatenate([start_s, end_s])
    order = np.lexsort((times, keys))
    # The count is back at zero after a key's last end, so nothing leaks into the next key.
    is_open = np.cumsum(np.repeat([1, -1], len(start_s))[order])[:-1] > 0
    return np.bincount(keys[order][:-1], np.diff(times[order]) * is_open, minlength=size)
