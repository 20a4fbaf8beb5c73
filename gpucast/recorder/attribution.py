"""Share out what a run used among the pieces of its phases.

What a phase's own thread used was read at its two ends. The rest (other threads, child processes, the network, the
GPU) is known only per sample. For that, each phase is taken to use a resource at a steady rate r >= 0 of its own:

    minimise || A r - u ||    where A[i, p] is the time that phase p ran in interval i, and u[i] what was used in it

and each interval's use is then split in proportion to A[i, p] r[p], which keeps the measured totals.
"""

from typing import TYPE_CHECKING

import numpy as np

from gpucast.recorder.recording import ROOT, Recording

if TYPE_CHECKING:
    from scipy import sparse

SUMS = ("cpu_s", "system_s", "disk_bytes", "network_bytes", "gpu_s", "blocked_s", "queued_s")
PEAKS = ("memory_bytes", "gpu_memory_bytes")
_OWN = ("cpu_s", "system_s", "disk_bytes")

# These two bounds keep the work linear in the length of the recording.
_MOST_RATES = 200  # the phases that ran least share the last rate
_MOST_PAIRS = 20_000_000  # of a piece and an interval; beyond that, intervals are merged


def attribute(run: Recording) -> dict[str, np.ndarray]:
    """What each of `run.pieces` used, by the names in SUMS and PEAKS."""
    pieces = run.pieces
    used = {name: np.zeros(len(pieces)) for name in (*SUMS, *PEAKS)}
    for name in _OWN:
        used[name] += pieces[name].clip(min=0)
    spans = run.spans[pieces["span"]]
    samplers = np.array([-1 if process.sampled_by is None else process.sampled_by for process in run.processes])
    piece_samplers = samplers[spans["process"]]
    order = np.argsort(piece_samplers, kind="stable")
    bounds = np.searchsorted(piece_samplers[order], np.arange(len(run.processes) + 1))
    for index, process in enumerate(run.processes):
        chosen = order[bounds[index] : bounds[index + 1]]
        if len(process.samples) > 1 and len(chosen):
            for name, more in _share_samples(process.samples, pieces[chosen], spans["path"][chosen]).items():
                used[name][chosen] += more
    return used


def interval_use(samples: np.ndarray) -> dict[str, np.ndarray]:
    """What was used between each sample and the next."""

    def growth(name: str) -> np.ndarray:
        # A total can dip for one sample, when a child ends while the tree is being read.
        return np.diff(np.maximum.accumulate(samples[name]))

    seconds = np.diff(samples["time"])
    return {
        "cpu_s": growth("cpu_s"),
        "system_s": growth("system_s"),
        "disk_bytes": growth("read_bytes") + growth("written_bytes"),
        "network_bytes": np.diff(samples["network_bytes"]).clip(min=0),
        "gpu_s": samples["gpus_busy"][1:] * seconds,
        "blocked_s": samples["blocked_threads"][1:] * seconds,
    }


def _share_samples(samples: np.ndarray, pieces: np.ndarray, paths: np.ndarray) -> dict[str, np.ndarray]:
    from scipy import sparse  # not at the top, since `explain` imports this module even without a recording

    samples, piece, interval, seconds = _overlaps(samples, pieces)
    lengths_s = np.diff(samples["time"])

    def per_interval(values: np.ndarray) -> np.ndarray:
        return np.bincount(interval, values, minlength=len(lengths_s))

    # The run itself takes only the time in which no phase ran, or it would compete with each of them.
    is_root = paths[piece] == ROOT
    free = (1 - _ratio(per_interval(seconds * ~is_root), lengths_s)).clip(min=1e-9)
    root_share = np.minimum(1, _ratio(free * lengths_s, per_interval(seconds * is_root)))
    active_s = np.where(is_root, seconds * root_share[interval], seconds)
    column = _columns(paths[piece], active_s)
    activity = sparse.csr_array((active_s, (interval, column)), shape=(len(lengths_s), column.max(initial=0) + 1))

    of_piece = _ratio(seconds, (pieces["end_s"] - pieces["start_s"])[piece])
    shares = {}
    for name, total in interval_use(samples).items():
        own = pieces[name].clip(min=0)[piece] * of_piece if name in _OWN else np.zeros(len(piece))
        unexplained = total - per_interval(own)
        share = np.zeros(len(piece))
        if unexplained.sum() > 0:
            rates = _fit_rates(activity, unexplained)
            weights = active_s * (rates[column] + 1e-6 * (rates.max() or 1))
            share = _without_negatives(weights * _ratio(unexplained, per_interval(weights))[interval], column)
        shares[name] = share
        if name == "cpu_s":
            shares["queued_s"] = (own + share) * samples["queued_per_cpu"][1:][interval]

    used: dict[str, np.ndarray] = {
        name: np.bincount(piece, share, minlength=len(pieces)) for name, share in shares.items()
    }
    for name in PEAKS:
        used[name] = np.zeros(len(pieces))
        np.maximum.at(used[name], piece, samples[name][1:][interval])
    return used


def _overlaps(samples: np.ndarray, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the samples to use, and the piece, the interval and the seconds of each overlap of the two."""
    while True:
        edges = samples["time"]
        first = (np.searchsorted(edges, pieces["start_s"], side="right") - 1).clip(0, len(edges) - 2)
        counts = (np.searchsorted(edges, pieces["end_s"]) - 1).clip(first, len(edges) - 2) - first + 1
        if counts.sum() <= _MOST_PAIRS + len(pieces):
            break
        samples = np.concatenate([samples[:-1:2], samples[-1:]])
    piece = np.repeat(np.arange(len(pieces)), counts)
    interval = np.arange(len(piece)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
    start_s = np.maximum(pieces["start_s"][piece], edges[interval])
    return samples, piece, interval, (np.minimum(pieces["end_s"][piece], edges[interval + 1]) - start_s).clip(min=0)


def _columns(paths: np.ndarray, active_s: np.ndarray) -> np.ndarray:
    _, index = np.unique(paths, return_inverse=True)
    places = np.argsort(np.argsort(-np.bincount(index, active_s)))
    return np.minimum(places, _MOST_RATES - 1)[index]


def _fit_rates(activity: "sparse.csr_array", used: np.ndarray) -> np.ndarray:
    """Solve the non-negative least squares on the normal equations, whose size does not grow with the run."""
    from scipy.optimize import nnls

    gram = (activity.T @ activity).toarray()
    # This ridge gives equal rates to phases that no sample can tell apart, such as two that always run together.
    lower = np.linalg.cholesky(gram + np.diag(1e-4 * gram.sum(axis=0) + 1e-12))
    scale = np.abs(used).max()
    return nnls(lower.T, np.linalg.solve(lower, activity.T @ (used / scale)), maxiter=100 * len(gram))[0] * scale


def _without_negatives(shares: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Counters tick coarsely and threads work in bursts, so some shares are below zero. They cancel within a phase."""
    totals = np.bincount(column, shares).clip(min=0)
    totals *= max(shares.sum(), 0) / (totals.sum() or 1)
    positive = shares.clip(min=0)
    return positive * _ratio(totals, np.bincount(column, positive))[column]


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros(len(above)), where=below > 0)


def resource_series(run: Recording, edges_s: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mean use of each resource between each edge and the next. Those hardly used are left out."""
    series: dict[str, np.ndarray] = {}
    for process in run.processes:
        samples = process.samples
        if len(samples) < 2:
            continue
        used, seconds = interval_use(samples), np.diff(samples["time"])
        amounts = {
            "CPU cores": used["cpu_s"],
            "memory GiB": samples["memory_bytes"][1:] * seconds / 2**30,
            "disk MB/s": used["disk_bytes"] / 1e6,
            "network MB/s": used["network_bytes"] / 1e6,
            "GPUs busy": used["gpu_s"],
            "GPU memory GiB": samples["gpu_memory_bytes"][1:] * seconds / 2**30,
        }
        for label, amount in amounts.items():
            so_far = np.interp(edges_s, samples["time"], np.concatenate([[0], np.cumsum(amount)]))
            series[label] = series.get(label, 0) + np.diff(so_far) / np.diff(edges_s)
    return {label: values for label, values in series.items() if values.max() > (0.1 if "MB/s" in label else 0)}
