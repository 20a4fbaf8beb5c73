"""The leaderboard's pictures. They are pixels, from which no measured row can be read back."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from gpucast.dataset.splits import GPU_SPLITS
from gpucast.io.text import printable
from gpucast.leaderboard.details import SCORED_OUTPUTS
from gpucast.leaderboard.methods import OURS, SEVERAL_GPUS
from gpucast.leaderboard.scores import SplitResult
from gpucast.report.labels import plain_ticks
from gpucast.report.page import COLOURS, figure_bytes, new_figure

_MARKERS = "o^s"
_MOST_BARS = 5
_MOST_LEGEND_ENTRIES = 14
_TITLE_COLUMNS = 26  # the layout makes no room for a title that is wider than its panel


def scatter_png(outcome: SplitResult, method: str) -> bytes:
    """Plot predicted against measured, beside the same rows' errors or, on several GPUs, their speed-ups.

    Further rows have the other outputs, where they were measured and predicted.
    """
    cases, predicted = outcome.cases, outcome.predicted(method)
    several = outcome.split in SEVERAL_GPUS
    by_device = outcome.split in (*GPU_SPLITS, "neusight", "generation-gpu")
    groups = cases["device" if by_device else "source"]
    details = [name for name in SCORED_OUTPUTS if (cases[name] * predicted[name]).notna().any()]
    unit = "throughput (samples/s)" if several else "time (ms)"
    rows = 1 + (len(details) + 1) // 2
    with new_figure(10, 4.2 * rows) as figure:
        left, right = figure.add_subplot(rows, 2, 1), figure.add_subplot(rows, 2, 2)
        for place, name in enumerate(details, 3):
            output = SCORED_OUTPUTS[name]
            quantity, size = f"{output.title} ({output.unit})", output.scale
            _against(figure.add_subplot(rows, 2, place), cases[name] / size, predicted[name] / size, groups, quantity)
        _against(left, cases["value"], predicted["value"], groups, unit)
        if several:
            _against(right, cases["speedup"], predicted["speedup"], groups, "speed-up over one GPU")
        else:
            _scatter(right, cases["value"], (predicted["value"] / cases["value"]).clip(0.25, 4), groups)
            right.axhspan(0.9, 1.1, color="#000", alpha=0.07, linewidth=0)
            right.axhline(1, color="#333", linewidth=0.8)
            right.set(xlabel=f"measured {unit}", ylabel="predicted / measured (band: 10%)", ylim=(0.23, 4.3))
            right.set_yticks([0.25, 0.5, 1, 2, 4], ["≤ 0.25", "0.5", "1", "2", "≥ 4"])
            right.minorticks_off()
            plain_ticks(right.xaxis)
        handles = left.get_legend_handles_labels()[0][:_MOST_LEGEND_ENTRIES]
        for handle in figure.legend(handles=handles, loc="outside right center").legend_handles:
            handle.set(alpha=1, sizes=[30])  # type: ignore[union-attr]
        figure.suptitle(f"{printable(method)} on the {outcome.split} split")
        return figure_bytes(figure, ".png")


def headline_png(errors: dict[str, pd.DataFrame]) -> bytes:
    """Draw a panel for each title, with the mean errors of the best methods: a bar for each of one or two subsets."""
    columns = min(len(errors), 3)
    rows = -(-len(errors) // columns)
    with new_figure(3.7 * columns, 2.5 * rows + 0.3) as figure:
        for index, (title, by_method) in enumerate(errors.items(), 1):
            ranked = by_method.sort_values(by_method.columns[0])
            shown = ranked[(np.arange(len(ranked)) < _MOST_BARS) | (ranked.index == OURS)]
            axes = figure.add_subplot(rows, columns, index)
            colours = [COLOURS[0] if method == OURS else "#c3c9d1" for method in shown.index]
            height, places = 0.84 / len(shown.columns), np.arange(len(shown))
            for place, subset in enumerate(shown):
                tops = places - 0.42 + place * height
                bars = axes.barh(tops, shown[subset], height, align="edge", color=colours, alpha=1 - 0.45 * place)
                axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
            axes.set_yticks(places, shown.index)
            longest = shown.max().max()
            axes.set(xticks=[], ylim=(max(len(shown), _MOST_BARS) - 0.4, -0.6), xlim=(0, 1.25 * longest + 0.1))
            axes.set_title(f"{textwrap.fill(title, _TITLE_COLUMNS)}\n{shown.columns[0]}", fontsize=9, fontweight="bold")
            axes.grid(False)
            axes.spines["bottom"].set_visible(False)
            axes.tick_params(length=0)
        pairs = " Of two bars, the upper is the mean over sources and the lower is the mean over rows."
        figure.supxlabel(f"Mean error in %; less is better.{pairs}", fontsize=10, wrap=True)
        return figure_bytes(figure, ".png")


def _against(axes: Axes, measured: pd.Series, predicted: pd.Series, groups: pd.Series, quantity: str) -> None:
    _scatter(axes, measured, predicted, groups)
    ends = [min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])]
    axes.plot(ends, ends, color="#333", linewidth=0.8)
    axes.set(xlabel=f"measured {quantity}", ylabel=f"predicted {quantity}", xlim=ends, ylim=ends)
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)


def _scatter(axes: Axes, x: pd.Series, y: pd.Series, groups: pd.Series) -> None:
    axes.set(xscale="log", yscale="log")
    # The largest group goes underneath, and fainter, so that it hides no other.
    for index, (name, rows) in enumerate(groups.value_counts().items()):
        chosen = (groups == name) & (x > 0) & (y > 0)
        style = {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index // len(COLOURS) % len(_MARKERS)]}
        size, alpha = np.clip(200 / rows**0.5, 3, 22), np.clip(20 / rows**0.5, 0.2, 0.85)
        axes.scatter(x[chosen], y[chosen], size, alpha=alpha, linewidths=0, label=printable(str(name)), **style)  # type: ignore[arg-type]
