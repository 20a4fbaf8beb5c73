"""A device as its spec sheet describes it."""

import re
from dataclasses import dataclass, fields, replace
from typing import Any

from gpucast.schema import bounded


def _rate(most_tflops: float, **default: float) -> float:
    return bounded(0.001, most_tflops, "TFLOP/s", or_zero=True, **default)


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    """One device as PyTorch sees it. Rates are nominal, dense peaks; a tensor rate of 0 means no such path.

    The bounds are those of spec files. They lie far beyond any device, and keep every predicted time finite.
    """

    name: str
    vendor: str  # "NVIDIA", "AMD", or "CPU" for any processor
    architecture: str
    compute_capability: str  # "8.9", an AMD target such as "gfx90a", or ""
    sm_count: int = bounded(1, 10_000)  # compute units on AMD, cores on a CPU
    boost_mhz: float = bounded(100, 20_000, "MHz")
    fp32_tflops: float = bounded(0.001, 5_000, "TFLOP/s")
    tf32_tflops: float = _rate(50_000)
    fp16_tflops: float = _rate(100_000)
    bf16_tflops: float = _rate(100_000)
    fp8_tflops: float = _rate(200_000, default=0.0)
    int8_tops: float = bounded(0.001, 400_000, "TOP/s", or_zero=True, default=0.0)
    fp4_tflops: float = _rate(800_000, default=0.0)
    memory_gb: float = bounded(0.1, 100_000, "GB")  # as marketed
    memory_gbps: float = bounded(0.1, 500_000, "gigabytes per second")
    l2_mb: float = bounded(0.01, 4_000, "MB")  # the last-level cache on a CPU
    tdp_w: float = bounded(1, 50_000, "W")
    pcie_gen: int = bounded(0, 8)
    nvlink_gbps: float = bounded(0.1, 100_000, "gigabytes per second", or_zero=True)  # one direction, all links summed
    nvlink_bridge: bool = False  # that bandwidth needs an optional bridge, and then holds within a pair
    # What the driver leaves of memory_gb; error correction on GDDR takes 1/16.
    usable_memory_share: float = bounded(0.01, 1, default=0.99)
    aliases: tuple[str, ...] = ()
    source: str = ""
    checked: bool = False
    # The best rate that a large matmul reached, or 0 where none is known. The source says how it was measured.
    achieved_fp32_tflops: float = _rate(5_000, default=0.0)
    achieved_tf32_tflops: float = _rate(50_000, default=0.0)
    achieved_fp16_tflops: float = _rate(100_000, default=0.0)
    achieved_bf16_tflops: float = _rate(100_000, default=0.0)
    achieved_source: str = ""

    def __hash__(self) -> int:
        return hash(self.name)  # a sweep looks its devices up many thousand times

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "CPU"

    @property
    def is_consumer(self) -> bool:
        return any(re.search("geforce|titan", name, re.IGNORECASE) for name in (self.name, *self.aliases))

    @property
    def usable_memory_bytes(self) -> int:
        # Memory is marketed in binary gigabytes.
        return int(self.memory_gb * self.usable_memory_share * 2**30)

    def at_clock(self, mhz: float) -> "Device":
        """The device with its clock locked. Its arithmetic follows the clock, and its memory does not."""
        scaled: dict[str, Any] = {
            item.name: 0.0 if item.name.startswith("achieved") else getattr(self, item.name) * mhz / self.boost_mhz
            for item in fields(self)
            if item.name.endswith(("_tflops", "_tops"))
        }
        return replace(self, boost_mhz=mhz, **scaled)

    @property
    def given_name(self) -> str:
        """The name in its spec file. `name` has a mark besides if that is the name of another GPU in the catalogue."""
        return re.sub(r" \(edited [0-9a-f]{4}\)$", "", self.name)
