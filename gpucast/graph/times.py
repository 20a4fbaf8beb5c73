"""A step's time on one device, shared out among the nodes of its graph."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

LIMITS = ("compute", "memory", "launch")
USES = ("tensor_cores", "plain_arithmetic", "memory")  # the roofs that cost power
_LEAST_MS = 1e-9  # keeps the gradients finite where either side has no work


def overlap(device_ms: Any, host_ms: Any, power: Any) -> tuple[Any, Any]:
    """Return the time of work that a host issues and a device runs, and the host's share of it.

    The host runs ahead of the device, so the time is nearer the larger of the two than their sum:

        time = (device^power + host^power)^(1 / power),    share = (host / time)^power

    The share says how much of a change in the host's speed reaches the time. The arguments may be numbers, arrays or
    tensors. The network learns the power, which is 1 where the two take turns.
    """
    # The powers are taken of shares of the sum, which cannot overflow.
    total_ms = device_ms + host_ms + 2 * _LEAST_MS
    device, host = (((own_ms + _LEAST_MS) / total_ms) ** power for own_ms in (device_ms, host_ms))
    return total_ms * (device + host) ** (1 / power), host / (device + host)


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """Nodes that take the same time are merged, so that many steps of one graph need little memory."""

    latency_ms: float  # one pass and the optimizer
    earlier_passes_ms: float = 0.0  # the passes before that one, where gradients are accumulated
    device_ms: float  # the kernels back to back
    host_ms: float  # the time to issue them
    host_share: float = 0.0  # how much of a change in the host's speed reaches the step, from 0 to 1
    overlap_power: float = 1.0  # with which `overlap` joins the device's time and the host's
    merged: np.ndarray  # [graph nodes]: the merged node of each
    merged_ms: np.ndarray  # [merged nodes]
    merged_device_ms: np.ndarray  # [merged nodes]: the part of `device_ms` that one of them takes
    merged_host_ms: np.ndarray  # the same for `host_ms`
    merged_limit: np.ndarray  # [merged nodes]: an index into LIMITS
    # [merged nodes, USES]: the share of each roof's nominal rate at which one of them runs
    merged_usage: np.ndarray = field(default_factory=lambda: np.zeros((0, len(USES))))
    merged_in_optimizer: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    @property
    def step_ms(self) -> float:
        return self.latency_ms + self.earlier_passes_ms

    @property
    def serial_ms(self) -> float:
        """The part of `latency_ms` that overlaps nothing: a timed upload, and what averaging the members adds."""
        return self.latency_ms - overlap(self.device_ms, self.host_ms, self.overlap_power)[0]

    @property
    def node_ms(self) -> np.ndarray:
        """Each graph node's share of `latency_ms`."""
        return self.merged_ms[self.merged]

    @property
    def node_limit(self) -> np.ndarray:
        return self.merged_limit[self.merged]

    @property
    def limits_ms(self) -> np.ndarray:
        """The parts of `latency_ms` that each of LIMITS holds back."""
        return np.bincount(self.merged_limit, self.merged_ms * np.bincount(self.merged), len(LIMITS))

    def part(self, share: float) -> "StepTime":
        """Scale to a smaller batch without asking the network. The device's work shrinks, and the host's does not."""
        busy_ms, host_share = overlap(self.device_ms * share, self.host_ms, self.overlap_power)
        latency_ms = busy_ms + self.serial_ms * share
        merged_ms = self.merged_ms * (latency_ms / self.latency_ms)
        on_device = {"device_ms": self.device_ms * share, "merged_device_ms": self.merged_device_ms * share}
        return replace(self, latency_ms=latency_ms, host_share=host_share, merged_ms=merged_ms, **on_device)  # type: ignore[arg-type]

    def mixed(self, other: "StepTime", share: float) -> "StepTime":
        """The mean over steps of one graph, of which `share` are like `other` and the rest like this one."""
        names = ("latency_ms", "device_ms", "host_share", "merged_ms", "merged_device_ms")
        return replace(self, **{n: (1 - share) * getattr(self, n) + share * getattr(other, n) for n in names})
