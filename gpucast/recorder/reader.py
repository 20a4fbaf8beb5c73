"""Read recording files into one run, in a single pass."""

import json
import math
import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from gpucast.errors import GpucastError, check_version
from gpucast.recorder.log import MARK, VERSION
from gpucast.recorder.recording import GAUGES, PIECE, ROOT, SAMPLE, SPAN, TOTALS, PathEntry, Process, Recording
from gpucast.recorder.session import MAX_DEPTH

MAX_BYTES = 2**32  # some 15 million phases, which take about 10 GB of memory to analyse
_NOT_KNOWN = (0.0, 0.0, 0.0)
_SPAN_WIDTH = len(SPAN.descr)
_END = SPAN.names.index("end_s")  # type: ignore[union-attr]


def read_run(paths: Sequence[str | os.PathLike[str]], run: int | None = None) -> Recording:
    """The last run in these files, or the one numbered `run`, counting from 1."""
    files = list({Path(path).resolve(): Path(path) for path in paths}.values())
    log = _Log()
    for file in files:
        log.read(file)
    name = ", ".join(file.name for file in files)
    runs = _split_runs(list(log.sources.values()))
    if not runs:
        raise GpucastError(f"{name} holds no run: its first line is damaged.")
    if run is None and len(runs) > 1:
        log.warnings.append(f"{name} holds {len(runs)} runs, and this is the last. Choose another with --run.")
    if run is not None and not 1 <= run <= len(runs):
        raise GpucastError(f"There is no run {run} in {name}, which holds {len(runs)}.")
    return log.to_run(name, runs[-1 if run is None else run - 1])


@dataclass(slots=True)
class _Thread:
    root: int | None = None
    events: int = 0
    # The open spans with nothing open inside: since when, what the thread had used by then, and at which event.
    leaves: dict[int, tuple[float, tuple[float, ...], int]] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class _ProcessLog:
    """This holds what has been read of one process so far."""

    index: int
    process: Process
    ancestors: list[int]
    sampled: bool
    start_s: float
    last_s: float
    lacks_gpu_time: bool = False
    spans: dict[int, int] = field(default_factory=dict)  # by the phase's number
    threads: dict[float, _Thread] = field(default_factory=dict)
    samples: list[tuple[float, ...]] = field(default_factory=list)
    ended: list[tuple[int, float]] = field(default_factory=list)  # pids of its tree, and when


@dataclass(slots=True)
class _OpenSpan:
    thread: _Thread
    within: int | None  # the span around it on the same thread
    children: int = 0


class _Log:
    def __init__(self) -> None:
        self.sources: dict[str, _ProcessLog] = {}
        self.warnings: list[str] = []
        self._paths = {(-1, ""): ROOT}
        self._depths = [0]
        self._span_paths: list[int] = []
        self._spans, self._pieces = array("d"), array("d")  # rows of SPAN and PIECE, end to end
        self._open: dict[int, _OpenSpan] = {}

    def read(self, path: Path) -> None:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise GpucastError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the most that gpucast analyses.")
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                if MARK not in (first := file.readline(2**16)):
                    raise GpucastError(f"{path} is not a gpucast recording." if first else f"{path} is empty.")
                lines = enumerate(chain([first], file), 1)
                damaged = [number for number, text in lines if not self._take(text, path)]
        except OSError as error:
            raise GpucastError(f"Cannot read {path}: {error.strerror}.") from error
        if damaged:
            self.warnings.append(
                f"{path.name}: skipped {len(damaged):,} damaged or cut-off line(s), from line {damaged[0]:,}."
            )

    def _take(self, text: str, path: Path) -> bool:
        try:
            fields = json.loads(text)
            if MARK in fields:
                self._add_source(fields, path)
                return True
            source, time_s = self.sources[fields.get("sample") or fields["process"]], _number(fields["time"])
            if "begin" in fields:
                self._begin(source, fields, time_s)
            elif "end" in fields:
                self._end(source, fields, time_s)
            else:
                source.ended += [(int(pid), time_s) for pid in fields["ended"]]
                totals = [_number(fields[name]) for name in TOTALS]
                source.samples.append((time_s, *totals, *(_number(fields.get(name, 0)) for name in GAUGES)))
                source.lacks_gpu_time |= "gpu_memory_bytes" in fields and "gpus_busy" not in fields
            source.last_s = max(source.last_s, time_s)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            return text.isspace()
        return True

    def _add_source(self, fields: dict[str, Any], path: Path) -> None:
        check_version(fields[MARK], VERSION, path)
        rank, start_s = fields["rank"], _number(fields["time"])
        source = _ProcessLog(
            index=len(self.sources),
            process=Process(host=str(fields["host"]), pid=int(fields["pid"]), rank=None if rank is None else int(rank)),
            ancestors=list(fields["ancestors"]),
            sampled=bool(fields["sampled"]),
            start_s=start_s,
            last_s=start_s,
        )
        self.sources.setdefault(fields["process"], source)

    def _begin(self, source: _ProcessLog, fields: dict[str, Any], time_s: float) -> None:
        name, used, thread_id = fields["name"] + "", _used(fields), _number(fields["thread"])
        span, parent = len(self._span_paths), source.spans.get(fields["parent"])
        if fields["begin"] in source.spans:
            raise ValueError("a phase begins twice")
        path = self._path(ROOT if parent is None else self._span_paths[parent], name) if name else ROOT
        source.spans[fields["begin"]] = span
        self._span_paths.append(path)
        self._spans.extend((path, source.index, thread_id, time_s, time_s, True))

        thread = source.threads.get(thread_id) or source.threads.setdefault(thread_id, _Thread())
        within = parent if parent in self._open and self._open[parent].thread is thread else thread.root
        if within in self._open:
            self._open[within].children += 1
            self._cut_piece(thread, within, time_s, used)
        if path == ROOT:
            thread.root = span
        self._open[span] = _OpenSpan(thread, within)
        thread.events += 1
        thread.leaves[span] = time_s, used, thread.events

    def _end(self, source: _ProcessLog, fields: dict[str, Any], time_s: float) -> None:
        span, used = source.spans[fields["end"]], _used(fields)
        on_its_thread = source.threads.get(fields["thread"]) is self._open[span].thread
        ending = self._open.pop(span)
        at = span * _SPAN_WIDTH + _END
        self._spans[at], self._spans[at + 1] = max(time_s, self._spans[at]), False

        thread = ending.thread
        if not on_its_thread:  # such as a generator's phase; the counters are another thread's
            thread.events += 1
        self._cut_piece(thread, span, time_s, used)
        thread.events += 1
        if ending.within in self._open:
            outer = self._open[ending.within]
            outer.children -= 1
            if not outer.children:
                thread.leaves[ending.within] = time_s, used, thread.events if on_its_thread else -1

    def _cut_piece(self, thread: _Thread, span: int, time_s: float, used: tuple[float, ...] | None) -> None:
        if span in thread.leaves:
            start_s, before, event = thread.leaves.pop(span)
            own = _NOT_KNOWN
            if used and event == thread.events and not thread.leaves:
                own = used[0] - before[0], used[1] - before[1], used[2] - before[2]
            self._pieces.extend((span, start_s, max(time_s, start_s), *own))

    def _path(self, parent: int, name: str) -> int:
        if (parent, name) not in self._paths:
            if self._depths[parent] >= MAX_DEPTH:
                raise ValueError("nested too deeply")
            self._paths[parent, name] = len(self._paths)
            self._depths.append(self._depths[parent] + 1)
        return self._paths[parent, name]

    def to_run(self, name: str, sources: list[_ProcessLog]) -> Recording:
        _find_samplers(sources)
        for source in sources:
            for thread in source.threads.values():
                for span in list(thread.leaves):
                    self._cut_piece(thread, span, source.last_s, None)
        spans, pieces = _table(self._spans, SPAN), _table(self._pieces, PIECE)
        last_s = np.array([source.last_s for source in self.sources.values()])
        spans["end_s"] = np.where(spans["open"], last_s[spans["process"]], spans["end_s"])

        renumbered = np.full(len(self.sources), -1)
        renumbered[[source.index for source in sources]] = range(len(sources))
        spans["process"] = renumbered[spans["process"]]
        kept = spans["process"] >= 0
        pieces = pieces[kept[pieces["span"]]]
        pieces["span"] = (np.cumsum(kept) - 1)[pieces["span"]]
        spans = spans[kept]

        start_s = sources[0].start_s
        for table in (spans, pieces):
            table["start_s"] -= start_s
            table["end_s"] -= start_s
        for source in sources:
            samples = np.sort(np.array(source.samples, SAMPLE), order="time")
            samples["time"] -= start_s
            source.process.samples = samples
        if spans["open"].any():
            self.warnings.append(
                "Open phases have no end in the recording: their process was killed, or is still running."
            )
        if any(source.lacks_gpu_time for source in sources):
            self.warnings.append(
                "The GPU did not report how busy it was, as under MIG. A phase that it limits shows as cpu or wait."
            )
        # A lone surrogate, as in an undecodable file name, cannot be printed.
        paths = [PathEntry(parent, text.encode(errors="replace").decode()) for parent, text in self._paths]
        return Recording(
            name=name,
            seconds=float(spans["end_s"].max(initial=0)),
            paths=paths,
            processes=[source.process for source in sources],
            spans=spans,
            pieces=pieces,
            warnings=self.warnings,
        )


def _split_runs(sources: list[_ProcessLog]) -> list[list[_ProcessLog]]:
    """Processes that overlap in time are one run. So are short-lived ranks that just miss each other."""
    overlapping: list[list[_ProcessLog]] = []
    end_s = -math.inf
    for source in sorted(sources, key=lambda source: source.start_s):
        if not overlapping or (source.sampled and source.start_s > end_s):
            overlapping.append([])
        overlapping[-1].append(source)
        end_s = max(end_s, source.last_s)

    def ranks(group: list[_ProcessLog]) -> set[int]:
        return {source.process.rank or 0 for source in group}

    runs = overlapping[:1]
    for group in overlapping[1:]:
        if ranks(group).isdisjoint(ranks(runs[-1])):
            runs[-1] += group
        else:
            runs.append(group)
    return runs


def _find_samplers(sources: list[_ProcessLog]) -> None:
    """Give each process the outermost sampler above it, so that a tree within a tree is not counted twice."""
    samplers: dict[tuple[str, int], int] = {}
    ends: dict[tuple[int, int], list[float]] = {}
    for index, source in enumerate(sources):
        process = source.process
        line = ((process.host, pid) for pid in (*reversed(source.ancestors), process.pid))
        above = (samplers[key] for key in line if key in samplers)
        process.sampled_by = next((other for other in above if sources[other].last_s >= source.start_s), None)
        if process.sampled_by is not None:
            source.samples = []
            gone_s = (end_s for end_s in ends.get((process.sampled_by, process.pid), ()) if end_s >= source.last_s)
            source.last_s = next(gone_s, max(source.last_s, sources[process.sampled_by].last_s))
        elif source.sampled:
            samplers[process.host, process.pid] = process.sampled_by = index
            for pid, end_s in source.ended:
                ends.setdefault((index, pid), []).append(end_s)


def _number(value: float) -> float:
    if not 0 <= value < 1e18:  # NaN fails too
        raise ValueError("not a measurement")
    return value


def _used(fields: dict[str, Any]) -> tuple[float, ...]:
    cpu_s, system_s, disk_bytes = fields["used"]
    _number(cpu_s + system_s + disk_bytes)
    return cpu_s, system_s, disk_bytes


def _table(values: array, dtype: np.dtype) -> np.ndarray:
    return unstructured_to_structured(np.array(values).reshape(-1, len(dtype.descr)), dtype)
