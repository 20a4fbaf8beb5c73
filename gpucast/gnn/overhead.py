"""From allocated memory to what `nvidia-smi` shows: the CUDA context and the allocator's cache."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpucast.dataset.record import Measurement
from gpucast.graph.build import build_graph, graph_key
from gpucast.graph.memory import Lifetimes

_MIN_ROWS = 10


@dataclass(frozen=True)
class Overhead:
    """The defaults are for a checkpoint whose training data holds no memory figures."""

    context_bytes: float = 2.0**30
    allocator_factor: float = 1.1

    def device_bytes(self, allocated_bytes: int) -> int:
        return round(self.context_bytes + self.allocator_factor * allocated_bytes)


def has_device_memory(row: Measurement) -> bool:
    return row.peak_device_bytes is not None and row.workload.gpus == 1 and not row.device.is_cpu


def allocated_bytes(rows: Sequence[Measurement]) -> np.ndarray:
    """The peak that each row's graph gives."""
    lifetimes: dict[tuple[str, bool], Lifetimes] = {}
    peaks = []
    for row in rows:
        key = graph_key(row.recipe, row.workload), row.protocol.resident_gradients
        found = lifetimes.get(key)
        if found is None:
            graph = build_graph(row.recipe, row.workload, scalable=True)
            found = Lifetimes(graph, resident_gradients=row.protocol.resident_gradients)
            if graph.only_batch is None:
                lifetimes[key] = found
        peaks.append(found.peak(row.workload.batch).allocated_bytes)
    return np.array(peaks, float)


def fit_overhead(rows: Sequence[Measurement]) -> Overhead:
    """The least relative error, with each model on each device counting once."""
    from scipy.optimize import minimize

    rows = [row for row in rows if has_device_memory(row)]
    if len(rows) < _MIN_ROWS:
        return Overhead()
    allocated_gib = allocated_bytes(rows) / 2**30
    measured_gib = np.array([row.peak_device_bytes for row in rows], float) / 2**30
    sizes = Counter((row.recipe, row.device.name) for row in rows)
    weights = np.array([1 / sizes[row.recipe, row.device.name] for row in rows])

    def error(terms: np.ndarray) -> float:
        return float(weights @ np.abs(np.log((terms[0] + terms[1] * allocated_gib) / measured_gib)))

    context_gib, factor = minimize(error, [1.0, 1.1], method="Nelder-Mead", bounds=[(0.1, 8), (1, 3)]).x
    return Overhead(float(context_gib * 2**30), float(factor))
