"""From allocated memory to what `nvidia-smi` shows: the CUDA context and the allocator's cache."""

from dataclasses import dataclass

from gpucast.graph.ir import Graph
from gpucast.graph.memory import Peak
from gpucast.hardware.device import Device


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

    def needed_bytes(self, peak: Peak, device: Device) -> int:
        """What decides whether a step fits."""
        return self._with_spare_room(peak, device, min(self.gap_share, self.spare_share))

    def device_bytes(self, peak: Peak, device: Device, convolves: bool) -> int:
        """What `nvidia-smi` shows. It is above the GPU's memory only where `needed_bytes` is."""
        cached_bytes = round(self.amd_cache_factor * peak.allocated_bytes) * (convolves and device.vendor == "AMD")
        unpressed_bytes = self._with_spare_room(peak, device, self.spare_share) + cached_bytes
        return max(self.needed_bytes(peak, device), min(unpressed_bytes, device.usable_memory_bytes))

    def context_bytes_on(self, device: Device) -> float:
        return self.amd_context_bytes if device.vendor == "AMD" else self.context_bytes

    def _with_spare_room(self, peak: Peak, device: Device, share: float) -> int:
        context_bytes = self.context_bytes_on(device)
        resident_bytes = peak.by_role["weight"] + peak.by_role["optimizer"]
        spare_bytes = share * (peak.allocated_bytes - resident_bytes)
        return round(context_bytes + peak.allocated_bytes + spare_bytes + self.resident_spare_share * resident_bytes)


def convolves(graph: Graph) -> bool:
    return any(kernel.kind == "conv" for kernel in graph.kernels)
