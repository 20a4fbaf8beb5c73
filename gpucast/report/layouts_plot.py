"""The layouts that fit as a picture: the fastest with their intervals, and all of them by memory and speed."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from gpucast.forecast.choice import Row
from gpucast.forecast.grid import Table
from gpucast.forecast.phrases import gpus_text
from gpucast.io.text import printable
from gpucast.report.layouts import cluster_columns, layouts_title, shown_layouts
from gpucast.report.page import COLOURS, figure_bytes, new_figure
from gpucast.report.sweep_plot import Rate, rate_bars
from gpucast.report.time_tree import amount

_MOST_BARS = 20


def layouts_picture(found: Table, top: int, suffix: str) -> bytes:
    best, rate = shown_layouts(found, min(top, _MOST_BARS)), Rate.of(found.rows)
    strategies = dict.fromkeys(row["strategy"] for row in found.rows)
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(strategies)}
    with new_figure(13.0, max(4.6, 1.6 + 0.3 * len(best))) as figure:
        figure.suptitle("\n".join(map(printable, layouts_title(found))), fontsize=10)
        left, right = figure.subplots(1, 2)
        labels = [f"{gpus_text(row)}: " * bool(cluster_columns(found)) + _label(row) for row in best]
        rate_bars(left, best, labels, rate, [colours[row["strategy"]] for row in best])
        left.set_title(
            f"The {'best' if cluster_columns(found) else 'fastest'} {len(best)} of {len(found.rows):,}", fontsize=10
        )
        _by_memory(right, found.rows, rate, colours)
        return figure_bytes(figure, suffix)


def _label(row: Row) -> str:
    degrees = [
        f"{axis} {size}"
        for axis in ("tensor", "pipeline", "expert", "context")
        if (size := row[f"{axis}_parallel"]) > 1
    ]
    degrees += [f"virtual {row['virtual_stages']}"] * (row["virtual_stages"] > 1)
    data = [f"{row['strategy']} {row['data_parallel']}"] * (row["data_parallel"] > 1)
    recompute = [f"recompute {row['recompute']}"] * (row["recompute"] != "none")
    return ", ".join([*degrees, *data, f"batch {row['batch']}", *recompute])


def _by_memory(axes: Axes, rows: list[Row], rate: Rate, colours: dict[str, str]) -> None:
    for strategy, colour in colours.items():
        own = [row for row in rows if row["strategy"] == strategy]
        faces = [colour if row["recompute"] == "none" else "none" for row in own]
        sizes_gib = [row["peak_allocated_bytes"] / 2**30 for row in own]
        axes.scatter(sizes_gib, [row[rate.column] for row in own], s=20, facecolors=faces, edgecolors=colour)
        axes.scatter([], [], s=20, color=colour, label=strategy)
    if any(row["recompute"] != "none" for row in rows):
        axes.scatter([], [], s=20, facecolors="none", edgecolors="0.3", label="recomputes")
    axes.set(xlabel="allocated on the fullest GPU, GiB", ylabel=rate.unit, xlim=(0, None), ylim=(0, None))
    axes.set_title("Every layout that fits", fontsize=10)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value) or "0"))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
