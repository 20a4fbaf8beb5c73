"""A sweep as a picture: scaling with the GPU count, cost against throughput, or throughput by batch or by GPU."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from gpucast.errors import GpucastError
from gpucast.forecast.choice import Row
from gpucast.forecast.grid import Table
from gpucast.forecast.phrases import ABOVE_LINEAR, gpus_text, is_above_linear, value_text
from gpucast.io.text import printable
from gpucast.report.labels import label_points, plain_ticks
from gpucast.report.page import COLOURS, figure_bytes, new_figure
from gpucast.report.sweep import setting_columns, shared_and_varied
from gpucast.report.time_tree import amount

MOST_LINES = 2 * len(COLOURS)
_MOST_BARS = 40
_MOST_LABELS = 24
_MOST_TICKS = 12
_MOST_NAMES = 12
_LETTERS_PER_INCH = 13
# Often these only follow from the GPU or the model, and then they tell no two rows apart.
_FOLLOWERS = ("link", "network", "gpus_per_node", "model_class", "size", "seq_len")


class Rate(NamedTuple):
    """The throughput that is drawn: tokens where every row has them."""

    column: str
    unit: str

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Rate":
        what = "tokens" if all(row["tokens_per_s"] for row in rows) else "samples"
        return cls(f"{what}_per_s", f"{what}/s")

    def ends(self, row: Row) -> tuple[float, float]:
        high, low = (row[self.column] * row["latency_ms"] / end_ms for end_ms in row["latency_range_ms"])
        return low, high


def sweep_picture(sweep: Table, suffix: str) -> bytes:
    """Only what fits in memory is drawn, and a line below the picture names what is not."""
    rows = [row for row in sweep.rows if row["fits"]]
    if not rows:
        raise GpucastError("There is nothing to plot: no combination fits in memory and passes the filters.")
    shared, varied = shared_and_varied(rows, columns := setting_columns(sweep))
    varied = [name for name in varied if name in columns and not follows(rows, name)]
    priced = [row for row in rows if row["price_per_hour"]]
    along = next((name for name in ("gpus", "batch") if name in varied and _lines(rows, varied, name)), None)
    if priced:
        size_in = 9.0, 5.8
    elif along:
        size_in = (13.0 if along == "gpus" else 8.0), 4.6
    else:
        size_in = 8.0, 1.7 + 0.28 * min(len(rows), _MOST_BARS)
    with new_figure(*size_in) as figure:
        rate = Rate.of(rows)
        passes_linear = (
            along == "gpus" and not priced and any(is_above_linear(row["scaling_efficiency"]) for row in rows)
        )
        notes = not_drawn(sweep.rows, bool(priced)), _networks(priced or rows), ABOVE_LINEAR * passes_linear
        add_captions(figure, shared, " ".join(filter(None, notes)))
        if priced:
            _costs(figure.subplots(), priced, varied, rate)
        elif along:
            panels = figure.subplots(1, 3 if along == "gpus" else 1, squeeze=False)[0]
            _curves(list(panels), _lines(rows, varied, along), along, rate)
        else:
            best = sorted(rows, key=lambda row: -row[rate.column])[:_MOST_BARS]
            rate_bars(axes := figure.subplots(), best, [_label(row, varied) for row in best], rate)
            if len(best) < len(rows):
                axes.set_title(f"The fastest {len(best)} of {len(rows):,}", fontsize=10)
        return figure_bytes(figure, suffix)


def add_captions(figure: Figure, title: str, note: str) -> None:
    letters = int(figure.get_figwidth() * _LETTERS_PER_INCH)
    figure.suptitle(textwrap.fill(printable(title), letters), fontsize=10)
    if note:
        figure.supxlabel(textwrap.fill(printable(note), letters), fontsize=9, color="0.3")


def rate_bars(axes: Axes, rows: Sequence[Row], labels: Sequence[str], rate: Rate, colours: Any = None) -> None:
    rates = [row[rate.column] for row in rows]
    spans = [(value - low, high - value) for value, (low, high) in zip(rates, map(rate.ends, rows), strict=True)]
    axes.barh(range(len(rows)), rates, color=colours, xerr=list(zip(*spans, strict=True)), error_kw={"elinewidth": 0.8})
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel=f"{rate.unit}, with the 90% interval", ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: amount(value) or "0"))
    axes.grid(False, axis="y")


def not_drawn(rows: list[Row], by_cost: bool) -> str:
    unpriced = [row["instance"] or row["gpu"] for row in rows if by_cost and row["fits"] and not row["price_per_hour"]]
    names, failed = list(dict.fromkeys(unpriced)), sum(row["error"] is not None for row in rows)
    too_large = sum(not row["fits"] for row in rows) - failed
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    parts = (
        names and f"{', '.join(names[:_MOST_NAMES])}{more}, for lack of a price",
        too_large and f"{too_large:,} of the rows, for lack of memory",
        failed and f"{failed:,} of the rows, which failed",
    )
    return f"Not drawn: {'; '.join(map(str, filter(None, parts)))}." if any(parts) else ""


def _networks(rows: list[Row]) -> str:
    """Each GPU's own, which neither the title nor the labels name."""
    by_gpu = {row["instance"] or row["gpu"]: row["network"] for row in rows if row["network"]}
    if len(set(by_gpu.values())) < 2 or len(by_gpu) > _MOST_NAMES or not follows(rows, "network"):
        return ""
    return f"Networks: {', '.join(f'{gpu} {network}' for gpu, network in by_gpu.items())}."


def _label(row: Row, names: Sequence[str]) -> str:
    def word(name: str) -> str:
        is_plain = isinstance(row[name], str) and name not in ("recompute", "host", "attention", "head")
        return name if row[name] is True else row[name] if is_plain else f"{name} {value_text(row[name])}"

    return printable(", ".join(word(name) for name in names if row[name]))


def _lines(rows: list[Row], varied: list[str], along: str) -> dict[str, list[Row]]:
    """The rows that differ only in `along`, by their label; nothing if there are no such rows."""
    # Under a global batch, or the largest batch, the batch follows from the GPU count.
    for ignored in ({along}, {along, "batch"}):
        lines = defaultdict(list)
        for row in sorted(rows, key=lambda row: row[along]):
            lines[_label(row, [name for name in varied if name not in ignored])].append(row)
        if len(lines) < len(rows):
            return lines
    return {}


def follows(rows: list[Row], name: str) -> bool:
    pairs = {((row["model"], row["gpu"], row["instance"]), row[name]) for row in rows if row[name] is not None}
    return name in _FOLLOWERS and len(pairs) == len({leader for leader, _ in pairs})


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": "-" if index < len(COLOURS) else "--"}


def _curves(panels: list[Axes], lines: dict[str, list[Row]], along: str, rate: Rate) -> None:
    best = sorted(lines, key=lambda label: -max(row[rate.column] for row in lines[label]))[:MOST_LINES]
    for index, label in enumerate(best):
        rows = lines[label]
        counts = [row[along] for row in rows]
        style = line_style(index)
        for axes, name in zip(panels, (rate.column, "scaling_efficiency", "exposed_communication_ms"), strict=False):
            label_here = label if axes is panels[0] else None
            axes.plot(counts, [row[name] for row in rows], marker="o", markersize=3.5, label=label_here, **style)
        low, high = zip(*map(rate.ends, rows), strict=True)
        if len(best) <= 4:
            panels[0].fill_between(counts, low, high, color=style["color"], alpha=0.12)
        else:  # so many bands would hide each other
            panels[0].vlines(counts, low, high, color=style["color"], alpha=0.4, linewidth=0.8)
    ticks = sorted({row[along] for rows in lines.values() for row in rows})
    names = f"{rate.unit}, with the 90% interval", "scaling efficiency", "exposed communication, ms"
    for axes, name in zip(panels, names, strict=False):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="GPUs" if along == "gpus" else along, ylabel=name)
        if len(ticks) <= _MOST_TICKS:
            axes.set_xticks(ticks, map(str, ticks))
        axes.xaxis.set_minor_locator(NullLocator())
    panels[0].set_yscale("log")
    plain_ticks(panels[0].yaxis)
    if len(panels) > 1:
        panels[1].set_ylim(0, max(1.05, panels[1].get_ylim()[1]))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    if any(best):
        title = f"the fastest {len(best)} of {len(lines)}" if len(best) < len(lines) else None
        panels[0].figure.legend(loc="outside right center", fontsize=8, title=title)


def _costs(axes: Axes, rows: list[Row], varied: list[str], rate: Rate) -> None:
    def point(row: Row, value: float | None = None) -> tuple[float, float]:
        value = value or row[rate.column]
        return value, row["price_per_hour"] / 3600 * 1e6 / value

    front, beaten = ([row for row in rows if row["pareto"] == is_front] for is_front in (True, False))
    for chosen, colour, label in ((beaten, "0.55", "beaten on both"), (front, "C0", "Pareto front")):
        if chosen:
            rates, costs = zip(*map(point, chosen), strict=True)
            axes.scatter(rates, costs, color=colour, s=22, label=label, zorder=3)
        # A slower step is also a dearer one, so an interval runs aslant.
        for row in chosen if chosen is front or len(rows) <= _MOST_LABELS else ():
            ends = [point(row, value) for value in rate.ends(row)]
            axes.plot(*zip(*ends, strict=True), color=colour, linewidth=0.8, alpha=0.45)
    axes.plot([], [], color="0.55", linewidth=0.8, label="90% interval")
    axes.set(xscale="log", yscale="log", xlabel=rate.unit, ylabel=f"cost per million {rate.unit.removesuffix('/s')}")
    axes.margins(0.1)
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8)

    def text(row: Row) -> str:
        others = _label(row, [name for name in varied if name not in ("gpu", "gpus", "instance")])
        is_named = not {"gpu", "gpus", "instance"}.isdisjoint(varied)
        return ", ".join(filter(None, [printable(gpus_text(row)) * is_named, others]))

    named = [*front, *sorted(beaten, key=lambda row: point(row)[1])][:_MOST_LABELS]
    label_points(axes, [(point(row), text(row)) for row in named], list(map(point, rows)))
