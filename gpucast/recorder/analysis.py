"""Turn a recorded run into its tree of phases, each with the resource that limits it and any rank that straggles."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gpucast.errors import GpucastError, suggest
from gpucast.recorder.attribution import PEAKS, SUMS, attribute
from gpucast.recorder.recording import ROOT, PathEntry, Recording, covered_s
from gpucast.recorder.tree import Part, parent_of

OTHER = "(other)"
OVERLAP = "(overlap)"
_NEGLIGIBLE_S = 1e-9

_STRAGGLER_RATIO = 1.2
_STRAGGLER_SHARE_OF_RUN = 0.02


def group_phases(run: Recording, patterns: Sequence[str]) -> Recording:
    """Merge the phases whose name or path matches a pattern, such as "epoch-*", under the pattern's last name."""
    entries = {run.paths[ROOT]: ROOT}
    merged = [ROOT]
    texts, unused = run.path_texts(), set(patterns)
    for (parent, name), text in zip(run.paths[1:], texts[1:], strict=True):
        matching = [pattern for pattern in patterns if matches(text, pattern)]
        unused.difference_update(matching)
        entry = PathEntry(merged[parent], matching[0].rpartition("/")[2] if matching else name)
        merged.append(entries.setdefault(entry, len(entries)))
    if unused:
        raise no_match(min(unused), texts)
    spans = run.spans.copy()
    spans["path"] = np.array(merged)[spans["path"]]
    return replace(run, paths=list(entries), spans=spans)


def matches(path: str, pattern: str) -> bool:
    """Whether the pattern matches the end of the path, name by name."""
    names, patterns = path.split("/"), pattern.strip("/").split("/")
    pairs = zip(reversed(names), reversed(patterns), strict=False)
    return len(names) >= len(patterns) and all(name == glob or fnmatchcase(name, glob) for name, glob in pairs)


def no_match(pattern: str, paths: Sequence[str]) -> GpucastError:
    known = [path for path in paths[:1000] if path]
    names = {path.rpartition("/")[2] for path in known}
    listed = f" The recording has {', '.join(known[:8])}." if known else " The recording marks no phases."
    return GpucastError(f"No phase matches {pattern!r}.{suggest(pattern, {*known, *names}) or listed}")


def phase_tree(run: Recording, rank: int | None = None) -> Part:
    """The run, or one rank of it, as a tree.

    A phase's time is the wall time during which it ran anywhere, so parallel threads and ranks do not multiply it.
    Two fillers make children add up: the parent's time outside them, and minus the time that they count twice.
    """
    ranks = run.ranks()
    if rank is not None and rank not in ranks:
        raise GpucastError(f"The recording has no rank {rank}. It has {', '.join(map(str, np.unique(ranks)))}.")
    chosen = np.ones(len(run.spans), bool) if rank is None else ranks[run.spans["process"]] == rank
    spans, size = run.spans[chosen], len(run.paths)
    parents = np.array([entry.parent for entry in run.paths])

    seconds = covered_s(spans["path"], spans["start_s"], spans["end_s"], size)
    seconds[ROOT] = spans["end_s"].max() - spans["start_s"].min() if len(spans) else 0
    inner = spans[spans["path"] != ROOT]
    other_s = (seconds - covered_s(parents[inner["path"]], inner["start_s"], inner["end_s"], size)).clip(min=0)

    own, busy_s = _use_by_path(run, chosen)
    busy_s[ROOT] = other_s[ROOT]
    own_limits = limits(own, busy_s)
    own_rows = _figures(own)
    counts = np.bincount(spans["path"], minlength=size).tolist()
    open_counts = np.bincount(spans["path"], spans["open"], minlength=size).tolist()
    slow = stragglers(run, inner)

    children: dict[int, list[Part]] = {}
    for path in reversed(range(size)):  # children come after their parents
        below = children.pop(path, [])[::-1]
        if not (counts[path] or below or path == ROOT):
            continue
        parent, name = run.paths[path]
        part = Part(name=name, seconds=float(seconds[path]), limit=own_limits[path], figures=own_rows[path])
        if below:
            other = replace(part, name=OTHER, seconds=float(other_s[path]), filler=True)
            part = _parent(name, part.seconds, [*below, other])
        straggler, ratio = slow.get(path, (None, None))
        part.figures |= {
            "count": counts[path],
            "open": open_counts[path] > 0,
            "straggler_rank": straggler,
            "straggler_ratio": ratio,
        }
        children.setdefault(parent, []).append(part)
    return replace(children[-1][0], name="run")


def filter_tree(root: Part, pattern: str) -> Part:
    """Keep only the phases that match, what is inside them, and the way down to them."""

    def pruned(part: Part, prefix: str) -> list[Part]:
        kept = []
        for child in part.children:
            if not child.filler and matches(prefix + child.name, pattern):
                kept.append(child)
            elif below := pruned(child, f"{prefix}{child.name}/"):
                kept.append(replace(child, children=below, filler=True))
        return kept

    children = pruned(root, "")
    if not children:
        raise no_match(pattern, [path for path, part in root.walk() if not part.filler])
    return replace(root, children=children)


def phase_rows(root: Part, depth: int | None = None) -> list[dict[str, Any]]:
    """A row for each phase. A run without phases is one row."""
    return [
        {
            "path": path,
            "seconds": part.seconds,
            "self_seconds": _self_seconds(part),
            "share": part.seconds / root.seconds if root.seconds else 0.0,
            "limit": part.limit,
            **part.figures,
        }
        for path, part in (root.walk(depth) if root.children else [(root.name, root)])
        if not part.filler
    ]


def _self_seconds(part: Part) -> float:
    return sum(child.seconds for child in part.children if child.name == OTHER) if part.children else part.seconds


def _parent(name: str, seconds: float, children: list[Part]) -> Part:
    columns = {key: [child.figures[key] for child in children] for key in children[-1].figures}
    figures = {key: max(values) if key.startswith("peak") else sum(values) for key, values in columns.items()}
    overlap_s = seconds - sum(child.seconds for child in children)
    if overlap_s < -_NEGLIGIBLE_S:
        children.append(Part(name=OVERLAP, seconds=overlap_s, filler=True))
    return parent_of(name, children, **figures)


def _use_by_path(run: Recording, chosen_spans: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return what each path used outside its children, and for how long it ran there, summed over processes."""
    kept = chosen_spans[run.pieces["span"]]
    pieces, size = run.pieces[kept], len(run.paths)
    spans = run.spans[pieces["span"]]
    by_piece = attribute(run)
    used: dict[str, np.ndarray] = {
        name: np.bincount(spans["path"], by_piece[name][kept], minlength=size) for name in SUMS
    }
    for name in PEAKS:
        used[name] = np.zeros(size)
        np.maximum.at(used[name], spans["path"], by_piece[name][kept])
    keys, index = np.unique(spans["process"] * size + spans["path"], return_inverse=True)
    busy_s = covered_s(index, pieces["start_s"], pieces["end_s"], len(keys))
    return used, np.bincount(keys % size, busy_s, minlength=size).astype(float)


def _figures(used: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    columns = {
        "cpu_seconds": used["cpu_s"].astype(float),
        "gpu_seconds": used["gpu_s"].astype(float),
        "disk_bytes": used["disk_bytes"].round().astype(int),
        "network_bytes": used["network_bytes"].round().astype(int),
        "peak_memory_bytes": used["memory_bytes"].astype(int),
        "peak_gpu_memory_bytes": used["gpu_memory_bytes"].astype(int),
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def limits(used: dict[str, np.ndarray], seconds: np.ndarray) -> list[str]:
    """Name each entry's limit (gpu, disk, cpu, network or wait) from what it used per second."""
    rate = {name: values / np.maximum(seconds, 1e-9) for name, values in used.items()}
    # Time in the queue for a core counts as demand for CPU, so a starved phase is still named for it.
    stretch = 1 + used["queued_s"] / np.maximum(used["cpu_s"], 1e-9)
    cpu, system = rate["cpu_s"] * stretch, rate["system_s"] * stretch
    # On a fast disk most of the time goes into the kernel's copying, but only so much of it as the bytes can explain.
    disk = rate["blocked_s"] + np.minimum(system, rate["disk_bytes"] / 2e7)
    moves_data = (rate["disk_bytes"] >= 1e7) | ((rate["disk_bytes"] >= 5e4) & (disk >= 0.3))
    # Traffic is counted for the whole machine. It is this job's only if the job spent the CPU time to move it.
    talks = (rate["network_bytes"] >= 1e6) & (used["cpu_s"] >= used["network_bytes"] / 5e9)
    conditions = {
        "gpu": rate["gpu_s"] >= 0.6,  # first, because a thread spins while it waits for CUDA
        "disk": moves_data & (cpu - system < 0.5),
        "cpu": cpu >= 0.4,  # under a half, since two busy Python threads share one interpreter lock
        "network": talks,
    }
    return np.select(list(conditions.values()), list(conditions), "wait").tolist()


def stragglers(run: Recording, spans: np.ndarray) -> dict[int, tuple[int, float]]:
    """Return the slow rank of each path that has one, with its time over the median of the other ranks."""
    has_rank = np.array([process.rank is not None for process in run.processes])
    spans = spans[has_rank[spans["process"]]]
    ranks, rank_index = np.unique(run.ranks()[spans["process"]], return_inverse=True)
    if len(ranks) < 2:
        return {}
    keys, index, counts = np.unique(spans["path"] * len(ranks) + rank_index, return_inverse=True, return_counts=True)
    seconds = np.bincount(index, spans["end_s"] - spans["start_s"])
    ends_s = np.bincount(index, spans["end_s"])
    paths, firsts, sizes = np.unique(keys // len(ranks), return_index=True, return_counts=True)
    least_s = _STRAGGLER_SHARE_OF_RUN * run.seconds
    worth_a_look = (sizes > 1) & (np.maximum.reduceat(seconds, firsts) >= least_s)

    found = {}
    for path, first, size in zip(paths[worth_a_look], firsts[worth_a_look], sizes[worth_a_look], strict=True):
        rows = np.arange(first, first + size)
        slow = rows[seconds[rows].argmax()]
        others = rows[rows != slow]
        usual_s = np.median(seconds[others])
        excess_s = seconds[slow] - usual_s
        # A rank that took longer but left together with the others came early, and waited for them.
        same_count = (counts[others] == counts[slow]).all()
        waited = same_count and abs(ends_s[slow] - np.median(ends_s[others])) < 0.2 * excess_s
        if seconds[slow] >= _STRAGGLER_RATIO * usual_s and excess_s >= least_s and not waited:
            found[int(path)] = int(ranks[keys[slow] % len(ranks)]), float(seconds[slow] / max(usual_s, 1e-6))
    return found
