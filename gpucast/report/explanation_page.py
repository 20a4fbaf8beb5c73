"""A predicted step as a page: the answer, the time tree, the roofline, memory, and throughput curves."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import FuncFormatter, NullLocator

from gpucast.forecast.job import JobForecast
from gpucast.forecast.phrases import (
    ABOVE_LINEAR,
    gpus_text,
    is_above_linear,
    keywords_text,
    model_text,
)
from gpucast.forecast.prediction import Prediction, cost_text, epoch_text, layout_text
from gpucast.forecast.request import Request
from gpucast.forecast.step_forecaster import Forecast, node_repeats
from gpucast.hardware.device import Device
from gpucast.recorder.tree import Part
from gpucast.report.explanation import JOB_COLUMNS, STEP_COLUMNS, job_note, job_times, rank_note
from gpucast.report.page import LIMIT_COLOURS, inline_figure, new_figure, render_page
from gpucast.report.roofline import Point, Roofline, draw_rooflines
from gpucast.report.time_tree import amount, tree_rows
from gpucast.workload import Workload

_GIB = 2**30
_OPEN_LEVELS = 2


def explanation_page(
    request: Request,
    forecast: Forecast,
    root: Part,
    batches: Sequence[Prediction],
    gpu_counts: Sequence[Prediction],
    job: JobForecast | None = None,
) -> str:
    prediction = forecast.prediction
    points, plotted_share = _operators(forecast, request.workload)
    return render_page(
        "explain.html",
        prediction=prediction,
        gpus=gpus_text(vars(prediction)),
        assumed=filter(
            None, (model_text(vars(prediction)), keywords_text(prediction.settings), layout_text(prediction))
        ),
        epoch=epoch_text(prediction),
        cost=cost_text(prediction),
        above_linear=is_above_linear(prediction.scaling_efficiency) and ABOVE_LINEAR,
        rank_note=rank_note(request.workload),
        usable_bytes=request.device.usable_memory_bytes,
        warnings=[*prediction.warnings, *(job.warnings if job else ())],
        tree=tree_rows(root, STEP_COLUMNS),
        columns=STEP_COLUMNS,
        colours=LIMIT_COLOURS,
        open_levels=_OPEN_LEVELS,
        job=job and {"verdict": job.verdict, "times": job_times(job)},
        job_tree=job and tree_rows(job.tree, JOB_COLUMNS, note=job_note),
        job_columns=JOB_COLUMNS,
        roofline=_roofline(request, forecast, points),
        plotted_share=plotted_share,
        memory=_memory(prediction, request.device),
        by_batch=_throughput(batches, "batch", prediction),
        by_gpus=_throughput(gpu_counts, "gpus", prediction),
    )


def _operators(forecast: Forecast, workload: Workload) -> tuple[list[Point], float]:
    """Return a point for each distinct kernel with FLOPs, and the share of one GPU's kernels that they take."""
    graph, step, (_, batch) = forecast.graph, forecast.step, workload.pipeline_batches
    kernel_of = [node.kernel for node in graph.nodes]
    calls = np.bincount(kernel_of, minlength=len(graph.kernels))
    total_ms = np.bincount(kernel_of, step.node_ms, len(graph.kernels))
    node_shares = step.node_ms * node_repeats(graph, workload, forecast.parallel)
    shares = np.bincount(kernel_of, node_shares / node_shares.sum(), len(graph.kernels))
    points, plotted_share = [], 0.0
    for kernel, count, kernel_ms, share in zip(graph.kernels, calls, total_ms, shares, strict=True):
        flops = kernel.flops.at(batch) / (2 if kernel.causal else 1)
        size_bytes = kernel.read_bytes.at(batch) + kernel.written_bytes.at(batch)
        if flops and size_bytes and kernel_ms:
            plotted_share += share
            points.append(
                Point(
                    label="",
                    flops_per_byte=flops / size_bytes,
                    tflops=flops * count / kernel_ms / 1e9,
                    group=f"{kernel.kind}, {kernel.phase}",
                    weight=0.15 + 40 * min(share, 0.3),
                )
            )
    return points, plotted_share


def _roofline(request: Request, forecast: Forecast, points: list[Point]) -> Markup:
    device = request.device
    dtypes = {kernel.dtype for kernel in forecast.graph.kernels if any(kernel.flops)}
    roofs = {
        "fp32": device.fp32_tflops,
        "tf32": device.tf32_tflops * ("float32" in dtypes and request.workload.numerics.tf32_convolutions),
        "fp16": device.fp16_tflops * ("float16" in dtypes),
        "bf16": device.bf16_tflops * ("bfloat16" in dtypes),
    }
    with new_figure() as figure:
        roofline = Roofline(title="", compute_tflops=roofs, memory_gbps=device.memory_gbps, points=points)
        draw_rooflines([figure.subplots()], [roofline])
        return inline_figure(figure, "The operators under the device's compute and memory roofs")


def _memory(prediction: Prediction, device: Device) -> Markup:
    parts = {name: size / _GIB for name, size in prediction.memory_bytes.items() if size}
    sizes = np.array(list(parts.values()))
    with new_figure() as figure:
        axes = figure.subplots()
        bars = axes.barh([*parts, "total"], [*sizes, sizes.sum()], left=[*(sizes.cumsum() - sizes), 0], color="C0")
        bars[-1].set_color("C1" if prediction.tight else "C2" if prediction.fits else "C3")
        axes.bar_label(bars, fmt="{:,.2f}", padding=3)
        usable = device.usable_memory_bytes / _GIB
        if usable < 3 * sizes.sum():  # further out, the line would squeeze the bars
            axes.axvline(usable, color="0.25", linestyle="--", linewidth=1, label="usable")
            axes.legend(loc="upper right")
        axes.set(xlabel="GiB", xlim=(0, 1.2 * max(sizes.sum(), usable * (usable < 3 * sizes.sum()))))
        axes.invert_yaxis()
        axes.grid(False, axis="y")
        return inline_figure(figure, "The parts of the peak memory")


def _throughput(predictions: Sequence[Prediction], name: str, asked: Prediction) -> Markup:
    counts = np.array([getattr(prediction, name) for prediction in predictions])
    rates = np.array([prediction.samples_per_s for prediction in predictions])
    high, low = rates * np.array([[p.latency_ms / ms for ms in p.latency_range_ms] for p in predictions]).T
    too_large = np.array([not prediction.fits for prediction in predictions])
    with new_figure(height_in=3.0) as figure:
        axes = figure.subplots()
        axes.fill_between(counts, low, high, alpha=0.15, linewidth=0, label="90% interval")
        axes.plot(counts, rates, marker="o", markersize=3.5)
        if name == "gpus":
            axes.plot(counts, rates[0] * counts / counts[0], "--", color="0.5", linewidth=1, label="linear")
        else:
            axes.set_ylim(bottom=0)
        if too_large.any():
            axes.plot(counts[too_large], rates[too_large], "x", color="C3", markersize=9, label="does not fit")
        axes.plot(getattr(asked, name), asked.samples_per_s, "o", color="C1", label="this step")
        if name == "batch":
            axes.set_xscale("log", base=2)
        ticks = counts[counts & (counts - 1) == 0] if name == "batch" else counts[counts >= counts.max() / 16]
        axes.set_xticks(ticks, [f"{tick // 1024}K" if tick % 1024 == 0 else str(tick) for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value) if value > 0 else "0"))
        axes.set(xlabel="batch" if name == "batch" else "GPUs", ylabel="samples/s")
        axes.legend(loc="lower right" if name == "batch" else "upper left")
        return inline_figure(figure, f"Throughput against {name}")
