"""The CUDA context and the allocator's cache, which `nvidia-smi` shows on top of the allocated memory."""

from dataclasses import dataclass
from typing import NamedTuple

from gpucast.graph.ir import Graph
from gpucast.graph.lifetimes import Peak
from gpucast.hardware.device import Device


class MemoryUse(NamedTuple):
    """The figures of a step on which its overhead depends. A fit gives a tensor of rows for each."""

    allocated_bytes: float
    resident_bytes: float  # the weights and the optimizer's state
    is_amd: float
    amd_convolving_bytes: float  # all of the allocated ones, if a model with convolutions runs on AMD
    trains_on_tokens: float
    trains_adapters: float

    @classmethod
    def of(cls, peak: Peak, device: Device, convolves: bool = False) -> "MemoryUse":
        is_amd, resident_bytes = device.vendor == "AMD", peak.by_role["weight"] + peak.by_role["optimizer"]
        convolving_bytes = peak.allocated_bytes * (is_amd and convolves)
        return cls(
            peak.allocated_bytes, resident_bytes, is_amd, convolving_bytes, peak.trains_on_tokens, peak.trains_adapters
        )


@dataclass(frozen=True, kw_only=True)
class Overhead:
    """The defaults are for a checkpoint whose training data holds no memory figures."""

    context_bytes: float = 2.0**30
    # Blocks that are freed and reused leave spare room in the allocator's cache, of this share of their bytes.
    spare_share: float = 0.1
    # The allocator gives its cache back before it runs out, all but the gaps in segments that are still in use. This
    # share is not fitted, since a run with room to spare does not show it.
    gap_share: float = 0.05
    # The weights and the optimizer's state are allocated once. A large tensor's block is rounded up to 2 MiB only.
    resident_spare_share: float = 0.0
    amd_context_bytes: float = 2.0**31
    # On AMD, models with convolutions leave this multiple of their peak in the allocator's cache.
    amd_cache_factor: float = 0.8
    # One step in twenty needs more than `needed_bytes` by so many bytes, and by this share of what is freed and reused.
    margin_bytes: float = 2.0**30
    margin_share: float = 0.15
    # With room to spare, one in twenty shows more than that again by this share of what is freed and reused.
    cache_margin_share: float = 0.3
    # LoRA adds to the first share, since peft's and FSDP's code around frozen layers keeps tensors of its own.
    adapter_margin_share: float = 0.15
    # The training of a language model adds to the second. Its tensors are large, and leave large blocks in the cache.
    language_cache_margin_share: float = 0.3

    def needed_bytes(self, peak: Peak, device: Device) -> int:
        """Return the bytes that decide whether a step fits."""
        return round(self._with_spare_room(MemoryUse.of(peak, device), min(self.gap_share, self.spare_share)))

    def device_bytes(self, peak: Peak, device: Device, convolves: bool) -> int:
        """Return what `nvidia-smi` shows. It is above the GPU's memory only where `needed_bytes` is."""
        unpressed_bytes = round(self.unpressed_bytes(MemoryUse.of(peak, device, convolves)))
        return max(self.needed_bytes(peak, device), min(unpressed_bytes, device.usable_memory_bytes))

    def most_needed_bytes(self, peak: Peak, device: Device) -> int:
        """Return the bytes with which a step is unlikely to run out of memory."""
        return self.needed_bytes(peak, device) + round(self.margin_of(MemoryUse.of(peak, device)))

    def most_device_bytes(self, peak: Peak, device: Device, convolves: bool) -> int:
        """Return the upper end of `device_bytes`. It is above the GPU's memory only where `most_needed_bytes` is."""
        unpressed_bytes = round(self.most_unpressed_bytes(MemoryUse.of(peak, device, convolves)))
        return max(self.most_needed_bytes(peak, device), min(unpressed_bytes, device.usable_memory_bytes))

    def margin_of(self, use: MemoryUse) -> float:
        share = self.margin_share + self.adapter_margin_share * use.trains_adapters
        return self.margin_bytes + share * (use.allocated_bytes - use.resident_bytes)

    def most_unpressed_bytes(self, use: MemoryUse) -> float:
        share = self.cache_margin_share + self.language_cache_margin_share * use.trains_on_tokens
        cached_bytes = share * (use.allocated_bytes - use.resident_bytes + use.amd_convolving_bytes)
        return self.unpressed_bytes(use) + self.margin_of(use) + cached_bytes

    def unpressed_bytes(self, use: MemoryUse) -> float:
        """Return what `nvidia-smi` would show if the GPU had room for all that the allocator caches."""
        return self._with_spare_room(use, self.spare_share) + self.amd_cache_factor * use.amd_convolving_bytes

    def context_bytes_on(self, device: Device) -> float:
        return self.amd_context_bytes if device.vendor == "AMD" else self.context_bytes

    def _with_spare_room(self, use: MemoryUse, share: float) -> float:
        context_bytes = use.is_amd * self.amd_context_bytes + (1 - use.is_amd) * self.context_bytes
        spare_bytes = share * (use.allocated_bytes - use.resident_bytes)
        return context_bytes + use.allocated_bytes + spare_bytes + self.resident_spare_share * use.resident_bytes


def convolves(graph: Graph) -> bool:
    return any(kernel.kind == "conv" for kernel in graph.kernels)
