"""A recorded run as a page, with its phases against time above what it used."""

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from gpucast.forecast.phrases import duration
from gpucast.io.text import printable
from gpucast.recorder.attribution import resource_series
from gpucast.recorder.recording import Recording
from gpucast.recorder.tree import Part
from gpucast.report.page import LIMIT_COLOURS, inline_figure, new_figure, render_page
from gpucast.report.phases import phase_columns, phase_note
from gpucast.report.time_tree import tree_rows

_MOST_ROWS = 24
_MOST_RANKS = 8
_PIXELS = 1500
_SERIES_POINTS = 400


def phases_page(run: Recording, root: Part, depth: int | None, rank: int | None) -> str:
    figures, columns, ranks = root.figures, phase_columns(root), len(set(run.ranks()))
    cards = {
        "wall time": duration(root.seconds),
        "mostly limited by": root.limit,
        "CPU cores busy": f"{figures['cpu_seconds'] / (root.seconds or 1):.2f}",
        "peak memory": f"{figures['peak_memory_bytes'] / 2**30:,.2f} GiB",
    }
    return render_page(
        "phases.html",
        title=run.name if rank is None else f"{run.name}, rank {rank}",
        cards=cards | ({"ranks": ranks} if ranks > 1 else {}),
        warnings=run.warnings,
        tree=tree_rows(root, columns, note=phase_note),
        columns=columns,
        colours=LIMIT_COLOURS,
        open_levels=3 if depth is None else depth,
        timeline=_timeline(run, root, rank),
    )


def _timeline(run: Recording, root: Part, rank: int | None) -> Markup:
    phases = [(path, part) for path, part in root.walk() if not part.filler]
    longest = {path for path, _ in sorted(phases, key=lambda phase: -phase[1].seconds)[:_MOST_ROWS]}
    phases = [phase for phase in phases if phase[0] in longest]
    end_s = max(run.seconds, 1e-3)
    # Counters tick a hundred times a second, so narrower bins would show only the ticks.
    edges_s = np.linspace(0, end_s, int(np.clip(end_s / 0.2, 1, _SERIES_POINTS)) + 1)
    series = resource_series(run, edges_s)
    heights = [0.26 * len(phases) + 0.05] + [0.62] * len(series)
    with new_figure(10, sum(heights) + 1.0) as figure:
        top, *panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        top.set_xlim(0, end_s)
        if phases:
            _draw_phases(top, run, phases, rank)
        else:
            top.set_axis_off()
        for axes, (label, values) in zip(panels, series.items(), strict=True):
            axes.stairs(values, edges_s, fill=True, color="#4a5560", alpha=0.55)
            axes.set_ylabel(label, rotation=0, ha="right", va="center")
        figure.align_ylabels()
        figure.axes[-1].set_xlabel("seconds")
        return inline_figure(figure, "The phases against time, with the use of each resource below")


def _draw_phases(axes: Axes, run: Recording, phases: list[tuple[str, Part]], rank: int | None) -> None:
    """A row for each phase and a stripe in it for each rank. Phases narrower than a pixel show as a paler colour."""
    span_ranks = run.ranks()[run.spans["process"]]
    ranks = np.unique(span_ranks) if rank is None else [rank]
    stripes = [span_ranks == one for one in ranks] if len(ranks) <= _MOST_RANKS else [span_ranks >= 0]
    indices = {text: index for index, text in enumerate(run.path_texts())}
    edges_s = np.linspace(*axes.get_xlim(), _PIXELS + 1)
    for row, (path, part) in enumerate(phases):
        in_phase = run.spans["path"] == indices[path]
        image = np.empty((len(stripes), _PIXELS, 4))
        image[..., :3] = to_rgb(LIMIT_COLOURS[part.limit])
        image[..., 3] = [_coverage(run.spans[in_phase & stripe], edges_s) for stripe in stripes]
        axes.imshow(image, aspect="auto", interpolation="none", extent=(0, edges_s[-1], row + 0.38, row - 0.38))
        if part.figures["open"]:
            axes.annotate("open", (edges_s[-1], row), (3, 0), textcoords="offset points", va="center", color="C3")
    labels = [printable(path) for path, _ in phases]
    axes.set_yticks(range(len(phases)), [label if len(label) <= 28 else "..." + label[-25:] for label in labels])
    axes.set_ylim(len(phases) - 0.5, -0.5)
    axes.grid(False)
    keys = [Patch(color=LIMIT_COLOURS[name], label=name) for name in dict.fromkeys(part.limit for _, part in phases)]
    axes.legend(handles=keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=len(keys), borderaxespad=0)


def _coverage(spans: np.ndarray, edges_s: np.ndarray) -> np.ndarray:
    def time_since(moments_s: np.ndarray) -> np.ndarray:
        moments_s = np.sort(moments_s)
        passed = np.searchsorted(moments_s, edges_s)
        return passed * edges_s - np.concatenate([[0], np.cumsum(moments_s)])[passed]

    return (np.diff(time_since(spans["start_s"]) - time_since(spans["end_s"])) / np.diff(edges_s)).clip(0, 1)
