"""Refuse a user's runs that cannot have happened as they are described, which would otherwise be learned from."""

from collections.abc import Sequence

import numpy as np

from gpucast.dataset.measurement import Measurement
from gpucast.errors import GpucastError
from gpucast.gnn.encode import KERNEL_COLUMNS, NODE_COLUMNS, Columns, EncodedGraph
from gpucast.serving.head import TIMES

# No algorithm or cache gains this much over the peak, and a time in seconds is off by a thousand.
_IMPOSSIBLE_SPEED_UP = 8
# Far below any real launch, since a compiler fuses most kernels away.
_LAUNCH_MS = 0.001
# No engine, host or spec sheet puts a prediction off by this much.
_IMPOSSIBLE_RATIO = 100
# The predicted memory has errors too, so a run is believed until it needs this multiple of what the device has.
_MEMORY_MARGIN = 1.1


def refusal(row: Measurement, reason: str) -> GpucastError:
    return GpucastError(f"{row.place}: {reason}" if row.place else reason)


def check_times(rows: Sequence[Measurement], graphs: Sequence[EncodedGraph]) -> None:
    """Refuse a step that is far quicker than its device's peak allows. This needs no predictor."""
    for row, graph in zip(rows, graphs, strict=True):
        if row.latency_ms is not None and row.latency_ms * _IMPOSSIBLE_SPEED_UP < (least_ms := _least_ms(row, graph)):
            raise refusal(
                row,
                f"{_run(row)} cannot take {row.latency_ms:g} ms on the {row.device.name}, which needs about "
                f"{least_ms:.3g} ms at its peak. If the time is in seconds, name its column latency_s; if it is per "
                "sample, multiply it by the batch.",
            )


def check_ratios(rows: Sequence[Measurement], predicted_ms: np.ndarray) -> None:
    """Refuse a row of a user's file with a time far from the predicted one. The array's shape is [TIMES, rows]."""
    for row, own_ms in zip(rows, predicted_ms.T.tolist(), strict=True):
        for time, expected_ms in zip(TIMES, own_ms, strict=True):
            measured_ms = getattr(row, time)
            if row.place and measured_ms and not 1 / _IMPOSSIBLE_RATIO < measured_ms / expected_ms < _IMPOSSIBLE_RATIO:
                unit, ending = ("seconds", "s") if measured_ms < expected_ms else ("microseconds", "us")
                raise refusal(
                    row,
                    f"{_run(row)} cannot have a {time} of {measured_ms:g} on the {row.device.name}, where about "
                    f"{expected_ms:.3g} is expected. Check the column's unit: for {unit}, name it "
                    f"{time.removesuffix('ms')}{ending}.",
                )


def check_memory(row: Measurement, needed_bytes: float) -> None:
    """Refuse a row of a user's file whose run needs clearly more memory than its device has."""
    if row.place and needed_bytes > _MEMORY_MARGIN * row.device.usable_memory_bytes:
        columns = "weights, kv_cache or gpus" if row.generation else "precision, recompute, lora, weights or strategy"
        raise refusal(
            row,
            f"{_run(row)} does not fit on the {row.device.name}: it needs {needed_bytes / 2**30:,.1f} GiB, and there "
            f"are {row.device.usable_memory_bytes / 2**30:,.1f}. Say how it ran, with a column such as {columns}.",
        )


def _run(row: Measurement) -> str:
    size = "concurrency" if row.generation and row.generation.steady else "batch"
    return f"{row.recipe.model} at {size} {row.workload.batch}"


def _least_ms(row: Measurement, graph: EncodedGraph) -> float:
    device, workload = row.device, row.workload
    kernels, nodes = Columns(graph.kernels, KERNEL_COLUMNS), Columns(graph.nodes, NODE_COLUMNS)
    flops = kernels.at("flops", workload.batch)[nodes["kernel"].astype(int)] @ nodes["count"]
    tflops = max(device.fp32_tflops, device.tf32_tflops, device.fp16_tflops * workload.numerics.is_16_bit)
    compute_ms = float(flops) / (tflops * 1e9) * workload.replicas / workload.gpus
    return max(compute_ms, len(graph.merged) * _LAUNCH_MS)
