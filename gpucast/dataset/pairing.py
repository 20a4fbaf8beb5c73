"""Pairs a measurement on several GPUs with the same system's measurement on one."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import median

from gpucast.dataset.measurement import Measurement


def single_gpu_ms(measurements: Sequence[Measurement]) -> list[float | None]:
    """Return, for each measurement, the one-GPU time of its system, model and batch per replica, or None.

    Where a system repeated the one-GPU run, this is the median.
    """
    settings = [_setting(row) for row in measurements]
    times: dict[Hashable, list[float]] = defaultdict(list)
    for setting, row in zip(settings, measurements, strict=True):
        if row.workload.gpus == 1 and row.latency_ms is not None:
            times[setting].append(row.latency_ms)
    medians = {setting: median(values) for setting, values in times.items()}
    return [medians.get(setting) for setting in settings]


def _setting(row: Measurement) -> Hashable:
    return row.source, row.system, row.device.name, row.recipe, row.workload.on_one_gpu()
