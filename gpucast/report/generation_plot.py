"""A table of generation as a picture: what each user gets, against what each GPU yields and what a token costs.

A table of rates has the latencies against the rate, and one of a single rate has bars.
"""

from collections import defaultdict

from matplotlib.axes import Axes

from gpucast.errors import GpucastError
from gpucast.forecast.choice import GenerationChoice, Row
from gpucast.forecast.grid import COUNTS, Table
from gpucast.forecast.phrases import gpus_text, keywords_text
from gpucast.io.text import printable
from gpucast.report.labels import label_points, plain_ticks
from gpucast.report.page import COLOURS, figure_bytes, new_figure
from gpucast.report.sweep import setting_columns, shared_and_varied
from gpucast.report.sweep_plot import MOST_LINES, add_captions, follows, line_style, not_drawn

_PER_USER, _PER_GPU, _COST = "tokens_per_s_per_user", "tokens_per_s_per_gpu", "cost_per_million_tokens"
_AXIS_NAMES = {_PER_GPU: "tokens/s per GPU", _COST: "cost per million output tokens"}
_IMPLIED = ("gpu", "gpus", "instance", "engine_version")  # by the rest of a line's label
_LATENCIES = {"first_token": "median time to the first token (ms)", "token": "median time per token (ms)"}
_MOST_LABELS = 40


def generation_picture(table: Table, suffix: str) -> bytes:
    """A line for each way of running the model, along the number of requests. Those must all fit at once."""
    rows = list(filter(GenerationChoice.runs_at_once, table.rows))
    if not rows:
        raise GpucastError("There is nothing to plot: no combination fits in memory at once and passes the filters.")
    shared, varied = shared_and_varied(rows, setting_columns(table))
    lines = _lines([row["settings"] | row for row in rows], varied)
    best = sorted(lines, key=lambda label: _merit(lines[label]), reverse=True)[:MOST_LINES]
    if any(row["request_rate"] for row in rows):
        if all(len(own) == 1 for own in lines.values()):
            return _service_picture({label: lines[label][0] for label in list(lines) if label in best}, shared, suffix)
        return _rate_picture({label: lines[label] for label in best}, shared, len(lines), suffix)
    columns = [_PER_GPU, _COST] if any(row[_COST] for row in rows) else [_PER_GPU]
    with new_figure(3.5 + 5.5 * len(columns), 5.6) as figure:
        left_out = not_drawn([row | {"fits": GenerationChoice.runs_at_once(row)} for row in table.rows], False)
        add_captions(figure, shared, f"A point's number is its requests at once. {left_out}".strip())
        panels = dict(zip(columns, figure.subplots(1, len(columns), squeeze=False)[0], strict=True))
        for column, axes in panels.items():
            _draw(axes, {label: lines[label] for label in best}, column, has_front=column == columns[-1])
        marks = {
            name: mark for axes in panels.values() for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        title = f"the best {len(best)} of {len(lines)}" if len(best) < len(lines) else None
        figure.legend(marks.values(), marks, loc="outside right center", fontsize=8, title=title)
        drawn = sorted((row for label in best for row in lines[label]), key=lambda row: not row["pareto"])
        for column, axes in panels.items():
            labels = [((row[_PER_USER], row[column]), f"{_load(row):,}") for row in drawn if row[column]]
            label_points(axes, labels[:_MOST_LABELS], [point for point, _ in labels])
        return figure_bytes(figure, suffix)


def _rate_picture(lines: dict[str, list[Row]], shared: str, count: int, suffix: str) -> bytes:
    with new_figure(14.5, 5.6) as figure:
        add_captions(
            figure, shared, "A line ends before the rate that is not sustained, which a tick on the axis marks."
        )
        for axes, (time, name) in zip(figure.subplots(1, 2), _LATENCIES.items(), strict=True):
            for index, (label, rows) in enumerate(lines.items()):
                rates, color = [row["request_rate"] for row in rows], line_style(index)["color"]
                medians, tails = ([row[f"{time}_p{share}_ms"] for row in rows] for share in (50, 99))
                axes.plot(rates, medians, marker="o", markersize=3.5, label=label, **line_style(index))
                axes.plot(rates, tails, color=color, linestyle=":", marker=".", markersize=3)
                axes.axvline(rows[-1]["max_request_rate"], ymax=0.04, color=color, linewidth=2)
            axes.plot([], [], color="0.4", linestyle=":", label="99th percentile")
            axes.set(xscale="log", yscale="log", xlabel="requests per second", ylabel=name)
            plain_ticks(axes.xaxis)
            plain_ticks(axes.yaxis)
        title = f"the best {len(lines)} of {count}" if len(lines) < count else None
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=8, title=title)
        return figure_bytes(figure, suffix)


def _service_picture(rows: dict[str, Row], shared: str, suffix: str) -> bytes:
    """One rate has no curve, so each way of serving it gets a bar."""
    costs = [row["cost_per_month"] or 0 for row in rows.values()]
    with new_figure(12.0, 1.9 + 0.35 * len(rows)) as figure:
        add_captions(figure, shared, "A bar is the median, and its line reaches the 99th percentile.")
        panels = figure.subplots(1, 2 + any(costs), sharey=True)
        for axes, (time, name) in zip(panels, _LATENCIES.items(), strict=False):
            medians, tails = ([row[f"{time}_p{share}_ms"] for row in rows.values()] for share in (50, 99))
            axes.barh(list(rows), medians)
            axes.hlines(list(rows), medians, tails, color="0.15", linewidth=1)
            axes.set_xlabel(name.removeprefix("median "))
        if any(costs):
            panels[-1].barh(list(rows), costs, color=COLOURS[1])
            panels[-1].set_xlabel("cost per month")
        panels[0].invert_yaxis()
        return figure_bytes(figure, suffix)


def _load(row: Row) -> float:
    return row["request_rate"] or row["concurrency"] or row["batch"]


def _lines(rows: list[Row], varied: list[str]) -> dict[str, list[Row]]:
    rows = [dict.fromkeys(varied) | row for row in rows]
    names = [name for name in varied if name not in (*COUNTS, "request_rate", *_IMPLIED) and not follows(rows, name)]
    if len({(row["gpu"], row["precision"]) for row in rows}) == len({row["gpu"] for row in rows}):
        names = [name for name in names if name != "precision"]
    lines = defaultdict(list)
    for row in rows:
        # A format goes without saying where it is that of the precision.
        stated = {
            name: row[name] for name in names if row[name] and (name == "precision" or row[name] != row["precision"])
        }
        lines[printable(", ".join(filter(None, [gpus_text(row), keywords_text(stated)])))].append(row)
    return {label: sorted(own, key=_load) for label, own in lines.items()}


def _merit(rows: list[Row]) -> tuple[bool, float]:
    return any(row["pareto"] for row in rows), max(row[_PER_GPU] for row in rows)


def _draw(axes: Axes, lines: dict[str, list[Row]], column: str, has_front: bool) -> None:
    for index, (label, rows) in enumerate(lines.items()):
        if rows := [row for row in rows if row[column]]:
            per_user, values = ([row[name] for row in rows] for name in (_PER_USER, column))
            axes.plot(per_user, values, marker="o", markersize=3.5, label=label, **line_style(index))
            slow, quick = zip(*([1000 / ms for ms in row["token_range_ms"][::-1]] for row in rows), strict=True)
            axes.hlines(values, slow, quick, color=line_style(index)["color"], alpha=0.3, linewidth=0.8)
    axes.plot([], [], color="0.55", linewidth=0.8, label="90% interval")
    if has_front and (front := [row for rows in lines.values() for row in rows if row["pareto"]]):
        per_user, values = ([row[name] for row in front] for name in (_PER_USER, column))
        axes.scatter(per_user, values, s=70, facecolors="none", edgecolors="0.15", label="Pareto front")
    axes.set(xscale="log", yscale="log", xlabel="tokens/s per user", ylabel=_AXIS_NAMES[column])
    axes.margins(0.08)
    plain_ticks(axes.xaxis)
    plain_ticks(axes.yaxis)
