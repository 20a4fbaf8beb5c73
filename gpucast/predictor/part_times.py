"""The one-GPU network's times for the parts of generation's steps.

A part is priced at powers of two of its batch and its length, and other sizes lie between those. So a table of many
questions shares a few passes, and a running maximum over the grid keeps a larger size from ever being quicker.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpucast.gnn.encode import NODE_COLUMNS, EncodedGraph, encode
from gpucast.gnn.ensemble import Ensemble
from gpucast.gnn.setting import Setting
from gpucast.graph.ir import Kernel
from gpucast.graph.times import USES
from gpucast.hardware.device import Device
from gpucast.serving.head import KERNEL_CLASSES
from gpucast.serving.parts import PartCall, StepPart
from gpucast.workload import MAX_BATCH, Timing, Workload

COLUMNS = (*KERNEL_CLASSES, "floor_ms", "launching_ms", *(f"{name}_use_ms" for name in USES))

_SHORTEST = 8  # length of the grid. A shorter one takes as long
_PAIRS_PER_PASS = 40_000
_POWER = 1.5
# Takes what a part needs at its smallest size out of each class, and into `few_rows`, `few_experts` or `latency`.
_MOVES = np.zeros((len(COLUMNS), len(COLUMNS)))
for _name in ("products", "experts", "decode_attention", "prefill_attention", "copies", "other_kernels"):
    _least = {"products": "few_rows", "experts": "few_experts"}.get(_name, "latency")
    _MOVES[COLUMNS.index(_name), [COLUMNS.index(_name), COLUMNS.index(_least)]] = -1, 1


class _Surface(NamedTuple):
    part: StepPart
    device: Device
    library: str


class _Sized(NamedTuple):
    """A part at one length."""

    encoded: EncodedGraph
    classes: np.ndarray  # [merged nodes]: an index into KERNEL_CLASSES
    weight_bytes: np.ndarray  # [merged nodes]: what a matmul reads at any batch


def call_times(ensemble: Ensemble, calls: Sequence[PartCall], devices: Sequence[Device]) -> np.ndarray:
    """[calls, COLUMNS]. `floor_ms` is the time to read the weights, and `launching_ms` PyTorch's to issue nodes."""
    members: dict[_Surface, list[int]] = defaultdict(list)
    for index, (call, device) in enumerate(zip(calls, devices, strict=True)):
        members[_Surface(call.part, device, call.library)].append(index)
    sizes = np.array([(call.batch, call.length / _SHORTEST if call.part.by_length else 1) for call in calls], float)
    places = np.log2(sizes.clip(1, MAX_BATCH))
    beyond = (sizes[:, 0] / MAX_BATCH).clip(min=1) * [call.share for call in calls]
    shapes = {surface: np.ceil(places[own].max(0)).astype(int) + 1 for surface, own in members.items()}
    grids = _grids(ensemble, shapes)

    # Each call's cell, as the rows of its four corners among those of all grids.
    starts, shape, start = np.zeros(len(calls), int), np.zeros((len(calls), 2), int), 0
    for surface, own in members.items():
        starts[own], shape[own] = start, shapes[surface]
        start += math.prod(shapes[surface])
    low = places.astype(int)
    share = np.exp2(places - low) - 1
    # A prefill grows faster than its length, by up to its square. This power halves the error at either extreme.
    share[:, 1] = np.where(
        [call.part.is_prefill for call in calls], ((1 + share[:, 1]) ** _POWER - 1) / (2**_POWER - 1), share[:, 1]
    )
    sides = [(low, 1 - share), (np.minimum(low + 1, shape - 1), share)]
    rows = np.concatenate([grid.reshape(-1, len(COLUMNS)) for grid in grids])
    between = sum(
        rows[starts + row[:, 0] * shape[:, 1] + column[:, 1]] * (down[:, 0] * across[:, 1])[:, None]
        for row, down in sides
        for column, across in sides
    )
    return between * beyond[:, None]


def node_setting(device: Device, batch: int, library: str) -> Setting:
    """A step reads far more weights and cache than L2 holds, so that no kernel finds its own there."""
    return Setting(device, _workload(batch), _timing(library))


@lru_cache(maxsize=64)
def _workload(batch: int) -> Workload:
    return Workload(batch=batch, precision="bf16")


@lru_cache(maxsize=16)
def _timing(library: str) -> Timing:
    return Timing(kernel_library=library, l2_flushed=True)


def _grids(ensemble: Ensemble, shapes: dict[_Surface, np.ndarray]) -> Iterator[np.ndarray]:
    """For each surface, [batches, lengths, COLUMNS]."""
    by_part: dict[StepPart, _Encoder] = {}
    points: dict[StepPart, list[tuple[int, _Sized, Setting]]] = defaultdict(list)
    count = 0
    for (part, device, library), (batches, lengths) in shapes.items():
        encoder = by_part.get(part) or by_part.setdefault(part, _Encoder(part))
        for batch in (2**row for row in range(batches)):
            setting = node_setting(device, batch, library)
            for column in range(lengths):
                points[part].append((count, encoder.at(batch, _SHORTEST * 2**column), setting))
                count += 1
    # Those of one part lie together, so that the devices share its message passing and its work.
    numbers, sized, settings = zip(*(point for own in points.values() for point in own), strict=True)
    passes = np.cumsum([len(each.classes) for each in sized]) // _PAIRS_PER_PASS
    starts = np.unique(passes, return_index=True)[1].tolist()
    table = np.empty((count, len(COLUMNS)))
    table[list(numbers)] = np.concatenate(
        [_one_pass(ensemble, sized[part], settings[part]) for part in map(slice, starts, [*starts[1:], None])]
    )
    end = 0
    for batches, lengths in shapes.values():
        start, end = end, end + batches * lengths
        grid = np.maximum.accumulate(np.maximum.accumulate(table[start:end].reshape(batches, lengths, -1), 0), 1)
        yield grid + grid[0, 0] @ _MOVES


def _one_pass(ensemble: Ensemble, sized: Sequence[_Sized], settings: Sequence[Setting]) -> np.ndarray:
    batch = ensemble.collate([each.encoded for each in sized], settings)
    answers = [member(batch) for member in ensemble.members]
    pair_ms, device_ms, host_ms = (
        np.mean([getattr(each, name) for each in answers], 0, float)
        for name in ("pair_device_ms", "device_ms", "host_ms")
    )
    setting, count = batch.pair_setting, batch.pairs["count"]
    pair_ms *= count
    pair_ms *= (device_ms / np.bincount(setting, pair_ms))[setting]  # a calibrated system has a factor on the sum
    floor_ms = np.concatenate([each.weight_bytes for each in sized]) * count / batch.settings["bytes_per_ms"][setting]
    classes = np.concatenate([each.classes for each in sized])
    dense_ms, experts_ms = (floor_ms * (classes == KERNEL_CLASSES.index(name)) for name in ("products", "experts"))
    cells = len(sized) * len(COLUMNS)
    table = np.bincount(setting * len(COLUMNS) + classes, (pair_ms - dense_ms - experts_ms).clip(min=0), cells).reshape(
        len(sized), -1
    )
    for name, values in (("weights", dense_ms), ("expert_weights", experts_ms), ("floor_ms", floor_ms)):
        table[:, COLUMNS.index(name)] = np.bincount(setting, values)
    table[:, COLUMNS.index("launching_ms")] = host_ms
    for name, usage_ms in zip(USES, ensemble.members[0].usage_ms(batch).T, strict=True):
        table[:, COLUMNS.index(f"{name}_use_ms")] = np.bincount(setting, np.minimum(usage_ms * count, pair_ms))
    return table


class _Encoder:
    """A part's nodes are the same at every size, so only its few kernels are encoded again."""

    def __init__(self, part: StepPart) -> None:
        self._part, self._encoded = part, encode(part.graph)
        self._sized: dict[tuple[int, int], _Sized] = {}

    def at(self, batch: int, length: int) -> _Sized:
        key = batch if self._part.experts else 1, length
        if key not in self._sized:
            self._sized[key] = self._with(self._part.kernels_at(*key))
        return self._sized[key]

    def _with(self, kernels: tuple[Kernel, ...]) -> _Sized:
        rows = encode(replace(self._part.graph, kernels=kernels, nodes=())).kernels
        of_node = self._encoded.nodes[:, NODE_COLUMNS.index("kernel")].astype(int)
        classes = np.array([KERNEL_CLASSES.index(_class_of(kernel, self._part.is_prefill)) for kernel in kernels])
        weight_bytes = np.array([kernel.read_bytes.fixed * (kernel.kind == "matmul") for kernel in kernels], float)
        return _Sized(replace(self._encoded, kernels=rows), classes[of_node], weight_bytes[of_node])


def _class_of(kernel: Kernel, is_prefill: bool) -> str:
    if kernel.kind == "attention" or (kernel.kind == "matmul" and not kernel.read_bytes.fixed):
        return "prefill_attention" if is_prefill else "decode_attention"
    if kernel.kind in ("concat", "copy"):
        return "copies"
    return "experts" if kernel.experts else "products" if kernel.kind == "matmul" else "other_kernels"
