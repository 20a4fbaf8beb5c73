"""What the network is asked, and what it answers, for one step on one device."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucast.dataset.record import Measurement, Protocol
from gpucast.hardware.device import Device
from gpucast.workload import Workload

LIMITS = ("compute", "memory", "launch")


class Setting(NamedTuple):
    """Everything but the graph. Without a source and system, the host is a typical one."""

    device: Device
    workload: Workload
    protocol: Protocol = Protocol()
    source: str = ""
    system: str = ""

    @classmethod
    def of(cls, row: Measurement) -> "Setting":
        return cls(row.device, row.workload, row.protocol, row.source, row.system)


@dataclass(frozen=True)
class StepTime:
    latency_ms: float
    device_ms: float  # the kernels back to back
    host_ms: float  # the time to issue them
    node_ms: np.ndarray  # each graph node's share of the step; sums to latency_ms
    node_limit: np.ndarray | None = None  # each graph node's index into LIMITS
    host_share: float = 0.0  # how much of a change in the host's speed reaches the step, from 0 to 1
