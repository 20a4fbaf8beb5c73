"""The scope records what the training data covered, so that a question outside it gets a warning."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gpucast.dataset.measurement import Measurement
from gpucast.gnn.encode import KERNEL_COLUMNS, KINDS, EncodedGraph
from gpucast.hardware.device import Device
from gpucast.workload import Workload

_MIN_GRAPHS_PER_KIND = 10
_FEW_FAMILIES = 10


def arithmetic(workload: Workload) -> str:
    return "16-bit" if workload.numerics.is_16_bit else "32-bit"


def style(workload: Workload) -> str:
    return f"{'compiled' if workload.compile else 'eager'} {'training' if workload.mode == 'train' else 'inference'}"


@dataclass(frozen=True)
class Scope:
    devices: dict[str, list[str]]  # the kinds of arithmetic that whole models were measured in
    styles: list[str]
    kinds: list[str]
    max_batch: int
    max_parameters: int
    latency_range_ms: list[float]
    families: dict[str, int] = field(default_factory=dict)  # of models that were measured, by device and mode
    language_runs: dict[str, list[str]] = field(default_factory=dict)  # the styles that taught the schedule, by device

    @classmethod
    def of(cls, rows: Sequence[Measurement], graphs: Sequence[EncodedGraph]) -> "Scope":
        models = [(row, graph) for row, graph in zip(rows, graphs, strict=True) if not row.is_operator]
        devices, families = defaultdict(set), defaultdict(set)
        for row, _ in models:
            devices[row.device.name].add(arithmetic(row.workload))
            families[f"{row.device.name}/{row.workload.mode}"].add(row.family)
        uses = np.zeros(len(KINDS))
        for graph in {graph for _, graph in models}:
            uses[graph.kernels[:, KERNEL_COLUMNS.index("kind")].astype(int)] += 1
        times_ms = [row.latency_ms or 0.0 for row, _ in models]
        return cls(
            devices={name: sorted(kinds) for name, kinds in sorted(devices.items())},
            styles=sorted({style(row.workload) for row, _ in models}),
            kinds=[kind for kind, count in zip(KINDS, uses, strict=True) if count >= _MIN_GRAPHS_PER_KIND],
            max_batch=max(row.workload.batch for row, _ in models),
            max_parameters=max(graph.parameters for _, graph in models),
            latency_range_ms=[min(times_ms), max(times_ms)],
            families={key: len(names) for key, names in sorted(families.items())},
        )

    def narrowness(self, device: Device, workload: Workload) -> float:
        """Return 1 if no model was measured on the device in this mode, and nearly 0 if many families were."""
        return (1 + self.families.get(f"{device.name}/{workload.mode}", 0) / _FEW_FAMILIES) ** -0.5

    def has_measured(self, device: Device, workload: Workload) -> bool:
        return arithmetic(workload) in self.devices.get(device.name, ())
