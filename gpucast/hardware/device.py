"""A device as its spec sheet describes it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Device:
    """One device as PyTorch sees it. Rates are nominal, dense peaks; a tensor rate of 0 means no such path."""

    name: str
    vendor: str  # "NVIDIA", "AMD", or "CPU" for any processor
    architecture: str
    compute_capability: str  # "8.9", an AMD target such as "gfx90a", or ""
    sm_count: int  # compute units on AMD, cores on a CPU
    boost_mhz: float
    fp32_tflops: float
    tf32_tflops: float
    fp16_tflops: float
    bf16_tflops: float
    memory_gb: float  # as marketed
    memory_gbps: float  # gigabytes per second
    l2_mb: float  # the last-level cache on a CPU
    tdp_w: float
    pcie_gen: int
    nvlink_gbps: float  # one direction, all links summed
    nvlink_bridge: bool = False  # that bandwidth needs an optional bridge, and then holds within a pair
    usable_memory_share: float = 0.99  # what the driver leaves of memory_gb; error correction on GDDR takes 1/16
    aliases: tuple[str, ...] = ()
    source: str = ""
    checked: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "CPU"

    @property
    def usable_memory_bytes(self) -> int:
        # Memory is marketed in binary gigabytes.
        return int(self.memory_gb * self.usable_memory_share * 2**30)
