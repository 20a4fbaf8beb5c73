"""The mean power of a step, from the energy counter that NVIDIA's GPUs have had since Volta."""

import math
import time

import pynvml
import torch

from gpucast.profiling.timer import Clock, Step

# The counter moves about ten times a second, so a shorter window would mostly show where its ticks fell.
WINDOW_S = 2.0


def mean_power_w(step: Step, clock: Clock, devices: list[torch.device], step_ms: float) -> float | None:
    """Repeat a warm step for `WINDOW_S`, and return the devices' mean power, or None if they have no counter.

    The repeats follow from `step_ms` alone, so ranks that share it stay in step whatever their counters do.
    """
    before_j, start_s = _counted_j(devices), time.perf_counter()
    for _ in range(math.ceil(1000 * WINDOW_S / step_ms)):
        clock.run(step)
    used_j = _counted_j(devices) - before_j
    return used_j / (time.perf_counter() - start_s) / len(devices) if used_j > 0 else None


def _counted_j(devices: list[torch.device]) -> float:
    try:
        pynvml.nvmlInit()
        # NVML numbers the GPUs by their place on the bus, and not as CUDA_VISIBLE_DEVICES does.
        names = [f"GPU-{torch.cuda.get_device_properties(device).uuid}" for device in devices]
        return sum(map(pynvml.nvmlDeviceGetTotalEnergyConsumption, map(pynvml.nvmlDeviceGetHandleByUUID, names))) / 1000
    except pynvml.NVMLError:  # an older GPU, a slice of one, or AMD's
        return math.nan
