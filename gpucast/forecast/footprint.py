"""How much memory the fullest GPU needs, and the largest batch that it can hold."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gpucast.frameworks import FRAMEWORKS, FrameworkName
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
    device_range_bytes: tuple[int, int]  # its 90% interval
    parts_bytes: dict[str, int]
    fits: bool  # at the low end of that
    tight: bool  # but not at the high end


class Footprints:
    """Those of one graph, remembered, since a sweep asks for the same ones on each GPU and link."""

    def __init__(self, graph: Graph, predictor: Predictor, timing: Timing | None = None) -> None:
        """`graph` is that of the whole model. `timing` says what a measured run's framework does differently."""
        self._timing = timing or Timing()
        self._graph, self._overhead, self._convolves = graph, predictor.overhead, convolves(graph)
        # Only one workload's are kept, since a large model's are megabytes.
        self._latest: tuple[object, dict[FrameworkName, RankMemory]] = None, {}
        self._peaks: dict[tuple[object, int, FrameworkName], Peak] = {}
        self._max_batches: dict[tuple[object, ...], int] = {}

    def at(self, device: Device, workload: Workload) -> Footprint:
        peak, overhead = self.peak(workload), self._overhead
        device_bytes = overhead.device_bytes(peak, device, self._convolves)
        parts_bytes = {_PART_NAMES[role]: size for role, size in peak.by_role.items()}
        parts_bytes["overhead"] = device_bytes - peak.allocated_bytes
        low = overhead.needed_bytes(peak, device)
        high = max(overhead.most_device_bytes(each, device, self._convolves) for each in self.peaks(workload))
        fits, has_room = (end <= device.usable_memory_bytes for end in (low, high))
        return Footprint(peak.allocated_bytes, device_bytes, (low, high), parts_bytes, fits, fits and not has_room)

    def needed_bytes(self, device: Device, workload: Workload, batch: int | None = None) -> int:
        """The low end of the interval, which takes one framework's memory where `at` takes every one's."""
        return self._overhead.needed_bytes(self.peak(workload, batch), device)

    def most_needed_bytes(self, device: Device, workload: Workload, batch: int | None = None) -> int:
        return max(self._overhead.most_needed_bytes(peak, device) for peak in self.peaks(workload, batch))

    def max_batch(self, device: Device, workload: Workload, not_tight: bool = False) -> int | None:
        """0 if no batch fits, and None if the graph holds for one batch only."""
        if self._graph.only_batch is not None:
            return None
        key = _sharing(workload), device.vendor, device.usable_memory_bytes, not_tight
        if key not in self._max_batches:
            needed = self.most_needed_bytes if not_tight else self.needed_bytes
            self._max_batches[key] = self._search(device, workload, needed)
        return self._max_batches[key]

    def peak(self, workload: Workload, batch: int | None = None, name: FrameworkName | None = None) -> Peak:
        """That of the allocated memory, by default at the workload's own batch and under its own framework."""
        key = _, batch, name = _sharing(workload), batch or workload.batch, name or workload.framework_name
        if key not in self._peaks:
            sized = (
                workload if batch == workload.batch or workload.mesh.pipeline == 1 else replace(workload, batch=batch)
            )
            count, micro_batch = sized.pipeline_batches if workload.mesh.pipeline > 1 else (1, batch)
            if self._latest[0] != (key[0], count):
                self._latest = (key[0], count), {}
            if name not in (memories := self._latest[1]):
                memories[name] = RankMemory(self._graph, sized, self._timing, name)
            self._peaks[key] = memories[name].peak(micro_batch)
        return self._peaks[key]

    def peaks(self, workload: Workload, batch: int | None = None) -> list[Peak]:
        """Those of all the frameworks that may be meant, around the same kernels. They differ only in training."""
        names = [workload.framework_name]
        if not workload.framework and workload.mode == "train":
            names += [
                name for name in workload.able_frameworks if self._graph.seq_len or not FRAMEWORKS[name].needs_tokens
            ]
        return [self.peak(workload, batch, name) for name in dict.fromkeys(names)]

    def _search(self, device: Device, workload: Workload, needed: Callable[[Device, Workload, int], int]) -> int:
        unit = batch_unit(workload)

        @cache
        def spare_bytes(count: int) -> int:
            return device.usable_memory_bytes - needed(device, workload, count * unit)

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


def _sharing(workload: Workload) -> object:
    """What, besides the graph and the batch, decides the memory."""
    return (
        cache_key(workload, "mesh", "passes", "rewrite", "state"),
        workload.mesh,
        workload.compile,
        workload.precision,
    )
