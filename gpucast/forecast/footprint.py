"""How much memory the fullest GPU needs, and the largest batch that it can hold."""

from dataclasses import replace
from typing import NamedTuple

from gpucast.gnn.overhead import Overhead
from gpucast.gnn.scaling.memory import gpu_graphs
from gpucast.graph.ir import Graph
from gpucast.graph.memory import Lifetimes, Peak
from gpucast.hardware.device import Device
from gpucast.workload import MAX_BATCH, Workload

_PART_NAMES = {
    "weight": "weights",
    "gradient": "gradients",
    "optimizer": "optimizer",
    "input": "inputs",
    "activation": "activations",
    "autocast": "autocast",
    "temporary": "temporaries",
}


class Footprint(NamedTuple):
    allocated_bytes: int
    device_bytes: int
    parts_bytes: dict[str, int]
    fits: bool


class Footprints:
    """Those of one graph, remembered, since a sweep asks for the same ones on each GPU and link."""

    def __init__(self, graph: Graph, overhead: Overhead) -> None:
        self._graph, self._overhead = graph, overhead
        self._lifetimes: dict[int, tuple[Graph, Lifetimes]] = {}
        self._peaks: dict[tuple[object, int], Peak] = {}
        self._max_batches: dict[tuple[object, int], int] = {}

    def at(self, device: Device, workload: Workload) -> Footprint:
        peak = self._peak(workload, workload.batch)
        device_bytes = self._overhead.device_bytes(peak.allocated_bytes)
        parts = {_PART_NAMES[role]: size for role, size in peak.by_role.items()}
        parts["overhead"] = device_bytes - peak.allocated_bytes
        return Footprint(peak.allocated_bytes, device_bytes, parts, device_bytes <= device.usable_memory_bytes)

    def max_batch(self, device: Device, workload: Workload) -> int | None:
        """0 if no batch fits, and None if the graph holds for one batch only."""
        if self._graph.only_batch is not None:
            return None
        key = _sharing(workload), device.usable_memory_bytes
        if key not in self._max_batches:
            # A pipeline's batch is a whole number of micro-batches.
            unit = workload.micro_batches or 1
            fits, too_large = 0, MAX_BATCH // unit + 1
            while too_large - fits > 1:
                middle = min(max(1, 16 * fits), (fits + too_large) // 2)
                needed_bytes = self._overhead.device_bytes(self._peak(workload, middle * unit).allocated_bytes)
                fits, too_large = (middle, too_large) if needed_bytes <= key[1] else (fits, middle)
            self._max_batches[key] = fits * unit
        return self._max_batches[key]

    def _peak(self, workload: Workload, batch: int) -> Peak:
        key = _sharing(workload), batch
        if key not in self._peaks:
            shares = gpu_graphs(self._graph, replace(workload, batch=batch))
            peaks = (self._lifetimes_of(graph).peak(size) for graph, size in shares)
            self._peaks[key] = max(peaks, key=lambda peak: peak.allocated_bytes)
        return self._peaks[key]

    def _lifetimes_of(self, graph: Graph) -> Lifetimes:
        if id(graph) not in self._lifetimes:
            self._lifetimes[id(graph)] = graph, Lifetimes(graph)  # keeping the graph keeps its id unique
        return self._lifetimes[id(graph)][1]


def _sharing(workload: Workload) -> object:
    """What, besides the graph and the batch, decides the memory."""
    return workload.gpus, workload.strategy, workload.micro_batches, workload.accumulate
