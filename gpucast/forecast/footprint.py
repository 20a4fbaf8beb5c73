"""How much memory the fullest GPU needs, and the largest batch that it can hold."""

from dataclasses import replace
from typing import NamedTuple

from gpucast.graph.ir import Graph
from gpucast.graph.lifetimes import Peak
from gpucast.hardware.device import Device
from gpucast.parallel.rank_memory import RankMemory, batch_unit
from gpucast.predictor.overhead import convolves
from gpucast.predictor.predictor import Predictor
from gpucast.schema import cache_key
from gpucast.workload import MAX_BATCH, Timing, Workload

_PART_NAMES = {
    "weight": "weights",
    "gradient": "gradients",
    "optimizer": "optimizer",
    "input": "inputs",
    "activation": "activations",
    "autocast": "autocast",
    "temporary": "temporaries",
}
_MOST_INTERPOLATIONS = 8


class Footprint(NamedTuple):
    allocated_bytes: int
    device_bytes: int
    parts_bytes: dict[str, int]
    fits: bool


class Footprints:
    """Those of one graph, remembered, since a sweep asks for the same ones on each GPU and link."""

    def __init__(self, graph: Graph, predictor: Predictor, timing: Timing | None = None) -> None:
        """`graph` is that of the whole model. `timing` says what a measured run's framework does differently."""
        self._timing = timing or Timing()
        self._graph, self._overhead, self._convolves = graph, predictor.overhead, convolves(graph)
        self._latest: tuple[object, RankMemory] | None = None  # only one is kept, since a large model's is megabytes
        self._peaks: dict[tuple[object, int], Peak] = {}
        self._max_batches: dict[tuple[object, str, int], int] = {}

    def at(self, device: Device, workload: Workload) -> Footprint:
        peak = self._peak(workload, workload.batch)
        device_bytes = self._overhead.device_bytes(peak, device, self._convolves)
        parts_bytes = {_PART_NAMES[role]: size for role, size in peak.by_role.items()}
        parts_bytes["overhead"] = device_bytes - peak.allocated_bytes
        return Footprint(peak.allocated_bytes, device_bytes, parts_bytes, device_bytes <= device.usable_memory_bytes)

    def max_batch(self, device: Device, workload: Workload) -> int | None:
        """0 if no batch fits, and None if the graph holds for one batch only."""
        if self._graph.only_batch is not None:
            return None
        key = _sharing(workload), device.vendor, device.usable_memory_bytes
        if key not in self._max_batches:
            self._max_batches[key] = self._search(device, workload)
        return self._max_batches[key]

    def _search(self, device: Device, workload: Workload) -> int:
        unit = batch_unit(workload)

        def spare_bytes(count: int) -> int:
            return device.usable_memory_bytes - self._overhead.needed_bytes(self._peak(workload, count * unit), device)

        if spare_bytes(1) < 0:
            return 0
        fits, too_large = 1, MAX_BATCH // unit
        if spare_bytes(too_large) >= 0:
            return too_large * unit
        # Memory is nearly linear in the batch, so a few secant steps find the edge. Bisection is the safety net.
        last, before, steps = fits, too_large, 0
        while too_large - fits > 1:
            slope = (spare_bytes(before) - spare_bytes(last)) / (last - before)
            if slope > 0 and steps < _MOST_INTERPOLATIONS:
                guess = min(max(last + int(spare_bytes(last) // slope), fits + 1), too_large - 1)
            else:
                guess = (fits + too_large) // 2
            fits, too_large = (guess, too_large) if spare_bytes(guess) >= 0 else (fits, guess)
            last, before, steps = guess, last, steps + 1
        return fits * unit

    def _peak(self, workload: Workload, batch: int) -> Peak:
        key = _sharing(workload), batch
        if key not in self._peaks:
            sized = workload if batch == workload.batch else replace(workload, batch=batch)
            self._peaks[key] = self._rank_peak(sized)
        return self._peaks[key]

    def _rank_peak(self, workload: Workload) -> Peak:
        count, micro_batch = workload.pipeline_batches
        key = _sharing(workload), count
        latest = self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, RankMemory(self._graph, workload, self._timing)
        return latest[1].peak(micro_batch)


def _sharing(workload: Workload) -> object:
    """What, besides the graph and the batch, decides the memory."""
    return (
        cache_key(workload, "mesh", "passes", "rewrite", "state"),
        workload.mesh,
        workload.compile,
        workload.precision,
    )
