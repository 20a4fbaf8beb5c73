"""A recorded run as a table, and in Chrome's trace event format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpucast.recorder.attribution import resource_series
from gpucast.recorder.recording import ROOT, Recording
from gpucast.recorder.tree import Part
from gpucast.report.time_tree import TreeColumns, amount, tree_rows, tree_table

_MOST_TRACKS = 64  # per thread
_MOST_COUNTER_POINTS = 20_000


def phases_table(root: Part, depth: int | None) -> str:
    columns = phase_columns(root)
    return tree_table(tree_rows(root, columns, depth, phase_note), columns)


def phase_columns(root: Part) -> TreeColumns:
    def figure(name: str, form: str) -> TreeColumns:
        return {name: lambda part: format(part.figures[name], form) if name in part.figures else ""}

    def size(name: str) -> TreeColumns:
        return {name: lambda part: amount(part.figures.get(name))} if root.figures[name] >= 1e5 else {}

    return {
        "seconds": lambda part: f"{part.seconds:,.3f}",
        "count": lambda part: f"{part.figures['count']:,}" if part.figures.get("count") and part is not root else "",
        **figure("cpu_seconds", ",.3f"),
        **(figure("gpu_seconds", ",.3f") if root.figures["gpu_seconds"] else {}),
        **size("disk_bytes"),
        **size("network_bytes"),
    }


def phase_note(part: Part) -> str:
    notes = ["open"] if part.figures.get("open") else []
    if part.figures.get("straggler_rank") is not None:
        notes.append(f"rank {part.figures['straggler_rank']} straggles ({part.figures['straggler_ratio']:,.1f}x)")
    return ", ".join(notes)


def chrome_trace(run: Recording, root: Part, rank: int | None) -> str:
    """Return the phases that `root` holds as trace events, with a counter for each resource."""
    events = (*map(json.dumps, _slices(run, root, rank)), *map(json.dumps, _counters(run)))
    return '{"displayTimeUnit": "ms", "traceEvents": [\n' + ",\n".join(events) + "\n]}\n"


def _slices(run: Recording, root: Part, rank: int | None) -> Iterator[dict[str, Any]]:
    limits = {path: part.limit for path, part in root.walk()} or {"": root.limit}
    texts = run.path_texts()
    kept = np.array([text in limits for text in texts])[run.spans["path"]]
    spans = run.spans[kept if rank is None else kept & (run.ranks()[run.spans["process"]] == rank)]
    for index in np.unique(spans["process"]).tolist():
        process = run.processes[index]
        name = ("" if process.rank is None else f"rank {process.rank}, ") + f"{process.host} pid {process.pid}"
        # Numbered anew, since two machines may use one pid.
        yield {"ph": "M", "name": "process_name", "pid": index + 1, "args": {"name": name}}

    tracks: dict[tuple[int, int], list[tuple[int, list[int]]]] = {}
    track_count = 0
    for path, index, thread, start_s, end_s, is_open in spans.tolist():
        start_us, end_us = round(start_s * 1e6), round(end_s * 1e6)
        own = tracks.setdefault((index, thread), [])
        # Slices of one track must nest, which those of asyncio tasks on one thread do not.
        found = next((track for track in own if _nests(track[1], start_us, end_us)), None)
        if found is None and len(own) < _MOST_TRACKS:
            track_count += 1
            own.append((track_count, []))
            about = {"name": f"thread {thread}"}
            yield {"ph": "M", "name": "thread_name", "pid": index + 1, "tid": track_count, "args": about}
        track, ends_us = found or own[-1]
        ends_us.append(end_us)
        yield {
            "ph": "X",
            "name": root.name if path == ROOT else run.paths[path].name,
            "pid": index + 1,
            "tid": track,
            "ts": start_us,
            "dur": end_us - start_us,
            "args": {"path": texts[path], "limit": limits[texts[path]], "open": is_open},
        }


def _nests(ends_us: list[int], start_us: int, end_us: int) -> bool:
    while ends_us and ends_us[-1] <= start_us:
        ends_us.pop()
    return not ends_us or end_us <= ends_us[-1]


def _counters(run: Recording) -> Iterator[dict[str, Any]]:
    points = min(max(len(process.samples) for process in run.processes), _MOST_COUNTER_POINTS)
    edges_s = np.linspace(0, max(run.seconds, 1e-3), max(points, 2))
    for label, values in resource_series(run, edges_s).items():
        for time_s, value in zip(edges_s.tolist(), [*values.tolist(), 0.0], strict=True):
            yield {"ph": "C", "name": label, "pid": 0, "ts": round(time_s * 1e6), "args": {"value": round(value, 3)}}
