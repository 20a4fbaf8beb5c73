"""The roofline plot: what a device can do at each arithmetic intensity, and where kernels lie under that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpucast.io.text import printable
from gpucast.report.labels import plain_ticks

_MARKERS = "os^Dv<>PX"
_LABEL_GAP = 0.04  # as a share of the panel's height


@dataclass(frozen=True, kw_only=True, slots=True)
class Point:
    label: str  # written beside the highest of the points that share it; empty for none
    flops_per_byte: float
    tflops: float
    group: str = ""  # chooses the colour and marker, and stands in the legend
    weight: float = 1.0  # scales the marker's area


@dataclass(frozen=True, kw_only=True, slots=True)
class Roofline:
    title: str
    compute_tflops: Mapping[str, float]  # by precision
    memory_gbps: float
    points: Sequence[Point] = ()


def roofline_figure(rooflines: Sequence[Roofline]) -> Figure:
    figure = Figure(figsize=(1 + 5.5 * len(rooflines), 4.8), layout="constrained")
    draw_rooflines(list(figure.subplots(1, len(rooflines), sharey=True, squeeze=False)[0]), rooflines)
    return figure


def draw_rooflines(panels: Sequence[Axes], rooflines: Sequence[Roofline]) -> None:
    """A roofline on each panel, all with the same logarithmic scales. These cannot show a zero, which is left out."""
    points = [point for roofline in rooflines for point in _visible(roofline)]
    peaks = [(peak, one.memory_gbps) for one in rooflines for peak in one.compute_tflops.values() if peak > 0]
    intensities = [point.flops_per_byte for point in points] + [peak * 1e3 / gbps for peak, gbps in peaks]
    rates = [point.tflops for point in points] + [peak for peak, _ in peaks]
    groups = list(dict.fromkeys(point.group for point in points))
    for axes, roofline in zip(panels, rooflines, strict=True):
        axes.set(xscale="log", xlim=(min(intensities) / 4, max(intensities) * 12), xlabel="FLOPs per byte")
        axes.set(yscale="log", ylim=(min(rates) / 4, max(rates) * 2.5))
        axes.set_title(printable(roofline.title), parse_math=False)
        axes.grid(alpha=0.25)
        plain_ticks(axes.xaxis)
        plain_ticks(axes.yaxis)
        _draw_roofs(axes, roofline)
        _draw_points(axes, _visible(roofline), groups)
    panels[0].set_ylabel("TFLOP/s")


def _visible(roofline: Roofline) -> list[Point]:
    return [point for point in roofline.points if point.flops_per_byte > 0 and point.tflops > 0]


def _draw_roofs(axes: Axes, roofline: Roofline) -> None:
    left, right = axes.get_xlim()
    slope = roofline.memory_gbps / 1e3
    peaks = {name: peak for name, peak in roofline.compute_tflops.items() if peak > 0}
    for peak in peaks.values():
        axes.plot([left, peak / slope, right], [left * slope, peak, peak], color="0.25", linewidth=1.3)
    # Roofs too close for two labels share a line of text.
    lines: list[tuple[float, str]] = []
    for name, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        text = f"{name} {peak:.3g}" if peak < 1000 else f"{name} {peak:.0f}"
        if lines and _height(axes, lines[-1][0]) - _height(axes, peak) < _LABEL_GAP:
            lines[-1] = (lines[-1][0], f"{lines[-1][1]}, {text}")
        else:
            lines.append((peak, text))
    for peak, text in lines:
        axes.annotate(text, (right, peak), (-3, 3), textcoords="offset points", ha="right", size=8)

    start = max(left, axes.get_ylim()[0] / slope)
    middle = math.sqrt(start * max(peaks.values()) / slope)
    axes.annotate(
        f"{roofline.memory_gbps:,.0f} GB/s",
        (middle, middle * slope),
        (-4, 4),
        textcoords="offset points",
        ha="right",
        size=8,
    )


def _draw_points(axes: Axes, points: list[Point], groups: list[str]) -> None:
    legend = {}
    for index, group in enumerate(groups):
        members = [point for point in points if point.group == group]
        if members:
            legend[group] = axes.scatter(
                [point.flops_per_byte for point in members],
                [point.tflops for point in members],
                s=[32 * point.weight for point in members],
                color=f"C{index % 10}",
                marker=_MARKERS[index % len(_MARKERS)],
                alpha=0.8,
                zorder=3,
            )
    legend.pop("", None)
    if legend:
        for text in axes.legend(legend.values(), legend.keys(), loc="upper left", fontsize=8).get_texts():
            text.set_parse_math(False)

    highest = {point.label: point for point in sorted(points, key=lambda point: point.tflops) if point.label}
    taken: list[tuple[float, float, float]] = []
    for point in sorted(highest.values(), key=lambda point: -point.tflops):
        left = _share(point.flops_per_byte, axes.get_xlim()) + 0.025
        right = left + 0.012 * len(point.label)
        height = _height(axes, point.tflops) - _LABEL_GAP
        while any(left < end and start < right and abs(height - other) < _LABEL_GAP for start, end, other in taken):
            height -= _LABEL_GAP / 2
        taken.append((left, right, height))
        axes.annotate(
            point.label,
            (point.flops_per_byte, point.tflops),
            (left, height),
            textcoords="axes fraction",
            va="center",
            size=8,
            parse_math=False,
            arrowprops={"arrowstyle": "-", "color": "0.6", "linewidth": 0.6, "relpos": (0, 0.5), "shrinkA": 0},
        )


def _height(axes: Axes, tflops: float) -> float:
    return _share(tflops, axes.get_ylim())


def _share(value: float, limits: tuple[float, float]) -> float:
    return math.log(value / limits[0]) / math.log(limits[1] / limits[0])
