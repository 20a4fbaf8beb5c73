"""The leaderboard as a page, as Markdown and as plain text, each made from a folder of results."""

import base64
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from gpucast.errors import GpucastError
from gpucast.io.files import write_atomically
from gpucast.io.text import printable
from gpucast.leaderboard.details import DETAILS, detail_of
from gpucast.leaderboard.methods import METHODS, NAMES, OURS
from gpucast.leaderboard.results import (
    PAGE_FILE,
    SCORES_FILE,
    VERSION_1_SPLITS,
    examined_methods,
    read_folder_settings,
    read_scores,
    read_worst,
    records,
)
from gpucast.leaderboard.scores import CHECKPOINT_SPLIT, SplitResult
from gpucast.report.leaderboard_headline import HEADLINE_COLUMNS, headline_cells, headlines
from gpucast.report.leaderboard_plots import headline_png, scatter_png
from gpucast.report.page import render_page

HEADLINE_FILE = "headline.png"

_ABOUT = {
    "model": "Architectures that training never saw, a fifth of all. Their relatives are in training.",
    "family": "Whole families that training never saw: each of five folds in turn, pooled.",
    "gpu": "Chips that training never saw: each of three folds in turn. Device-bound rows have a roofline of 10 ms or "
    "more.",
    "gpu-probed": "As gpu, but the chips' single kernels are in training, and their achieved matmul rates are given.",
    "kernel": "The single kernels of the GPUs that gpu holds out, predicted by the same networks.",
    "source": "Sources of measurements that training never saw, asked as a user would: each of three folds in turn.",
    "neusight": "NeuSight's transformers on the H100, L4 and A100 80GB, with neither those chips nor those labels in "
    "training.",
    "cluster": "Several GPUs, on a combination of source, GPU, link and network that training never saw. The errors "
    "are those of throughput, and of the speed-up over one GPU.",
    "scale": "More than 8 GPUs, after training on 8 or fewer. The errors are those of throughput, and of the speed-up "
    "over one GPU.",
    "llm-model": "Training of language models, on sizes that were not fitted to: each of five folds in turn, pooled.",
    "llm-source": "Training of language models, under a framework and on a cluster that were not fitted to.",
    "generation-model": "Token generation, by models that were not fitted to: each of five folds in turn, pooled. The "
    "error is that of the time per token where it was measured, and otherwise that of the whole request.",
    "generation-source": "Token generation in each source in turn, with no term of that source or its hosts.",
    "generation-gpu": "Token generation on the L4, RTX 5090, RTX 6000 Ada and V100S, known only by their spec sheets.",
    **dict.fromkeys(VERSION_1_SPLITS.values(), "From an earlier gpucast, which held out four groups of GPUs in turn."),
    CHECKPOINT_SPLIT: "A checkpoint on the given measurements. Any that it was trained on flatter it.",
}


class _Grid(NamedTuple):
    """Mean errors, by subset and method."""

    title: str
    counted: str  # what the column of counts holds
    methods: list[str]
    lines: list[dict[str, Any]]
    absent: list[str]  # the methods that cannot enter


def write_report(folder: Path, outcomes: Sequence[SplitResult]) -> None:
    """Draw these outcomes, and make the page anew from all that the folder holds."""
    for outcome in outcomes:
        for method in examined_methods(outcome):
            write_atomically(_picture_path(folder, outcome.split, method), scatter_png(outcome, method))
    scores, worst = read_scores(folder), read_worst(folder)
    errors = {
        title: rows.pivot_table("mape", "method", "subset", sort=False)
        for title, rows in headlines(scores)
        if not detail_of(rows["subset"].iloc[0])
    }
    if errors:
        write_atomically(folder / HEADLINE_FILE, headline_png(errors))
    sections = []
    for split, rows in scores.groupby("split", sort=False):
        paths = {method: _picture_path(folder, split, method) for method in rows["method"].unique()}
        groups = worst[worst["split"] == split].groupby(["method", "by"], sort=False)
        sections.append(
            {
                "split": split,
                "about": _ABOUT.get(split, ""),
                "grids": [_grid(part, detail) for detail, part in _by_detail(rows)],
                "coverage": _coverage_text(rows),
                "pictures": {method: _inline(path) for method, path in paths.items() if path.is_file()},
                "worst": [(method, by, records(part)) for (method, by), part in groups],
                "scores": records(rows[rows["mape"].notna()]),
            }
        )
    page = render_page(
        "leaderboard.html",
        settings=read_folder_settings(folder),
        headline=[HEADLINE_COLUMNS, *headline_cells(scores)],
        picture=_inline(folder / HEADLINE_FILE) if errors else "",
        sections=sections,
        methods={
            name: " ".join(method.about for method in METHODS if method.name == name)
            for name in NAMES
            if name in set(scores["method"]) and CHECKPOINT_SPLIT not in set(scores["split"])
        },
    )
    write_atomically(folder / PAGE_FILE, page)


def headline_markdown(folder: Path) -> str:
    if not (folder / SCORES_FILE).is_file():
        raise GpucastError(
            f"There is no {folder / SCORES_FILE}. Run an evaluation first, or name its folder with --out."
        )
    lines = [HEADLINE_COLUMNS, ["---", "---:", "---:", "---", "---"], *headline_cells(read_scores(folder))]
    return "\n".join(f"| {' | '.join(_as_markdown(cell) for cell in line)} |" for line in lines)


def scores_text(scores: pd.DataFrame) -> str:
    """Write a table for each split: every score of a single method, or the mean errors of several."""
    blocks = []
    scores = scores.assign(subset=scores["subset"].map(printable), method=scores["method"].map(printable))
    for split, whole in scores.groupby("split", sort=False):
        blocks += [_block(str(split), detail, rows) for detail, rows in _by_detail(whole)]
    return "\n\n".join(blocks)


def _block(split: str, detail: str, rows: pd.DataFrame) -> str:
    grid = _grid(rows, detail)
    if len(grid.methods) == 1 and not detail:
        table = rows[rows["method"] == grid.methods[0]].drop(columns=["split", "method"])
        if (table["seeds"] == 1).all():
            table = table.drop(columns=["seeds", "mape_spread"])
        lines = [f"{split}: {grid.methods[0]}, errors and shares in %", table.to_string(index=False, na_rep="-")]
    else:
        cells = [[line["subset"], line["rows"], *(text for text, _ in line["cells"])] for line in grid.lines]
        table = pd.DataFrame(cells, columns=["subset", grid.counted, *grid.methods])
        lines = [
            f"{split}: {grid.title[0].lower()}{grid.title[1:]} in %",
            table.to_string(index=False) if cells else "",
        ]
        lines.append(_coverage_text(rows))
    return "\n".join(filter(None, [*lines, f"Cannot enter: {', '.join(grid.absent)}" * bool(grid.absent)]))


def _by_detail(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Group the rows by the key of its title. The single chips have a table of their own."""
    tables = rows["subset"].map(detail_of).mask(rows["subset"].str.match("chip-[^:]*-device-bound[^:]*$"), "chips")
    return [(str(detail), part) for detail, part in rows.groupby(tables, sort=False)]


def _coverage_text(rows: pd.DataFrame) -> str:
    ours = rows[(rows["method"] == OURS) & rows["subset"].str.fullmatch("all-rows(:first-token)?")]
    shares = ours["coverage_90"].dropna()
    return f"The 90% interval of {OURS} holds {shares.iloc[0]:.1f}% of the rows." if len(shares) else ""


def _grid(rows: pd.DataFrame, detail: str) -> _Grid:
    answered = rows.groupby("method", sort=False)["rows"].max()
    ranks = {name: index for index, name in enumerate(NAMES)}
    names = sorted(answered.index, key=lambda name: ranks.get(name, len(ranks)))
    methods = [name for name in names if answered[name]]
    lines = []
    for subset, part in rows[rows["method"].isin(methods)].groupby("subset", sort=False):
        found = {row.method: row for row in part.itertuples()}
        cells = [_cell(found.get(method), part["mape"].min()) for method in methods]
        lines.append({"subset": subset, "rows": f"{part['rows'].max():,}", "cells": cells})
    # The means come first, and the subsets of one fold or of one method's cases last.
    lines.sort(
        key=lambda line: (
            line["subset"].endswith(("-cases", "-fold1")),
            not re.match(r"(all|chips|groups)([-:]|$)", line["subset"]),
        )
    )
    title = f"{DETAILS[detail].title}," if detail in DETAILS else "Mean error" + " on each chip" * bool(detail)
    counted = "jobs" if detail == "best-layout" else "rows"
    return _Grid(title, counted, methods, lines, [name for name in names if not answered[name]])


def _cell(row: Any, least: float) -> tuple[str, bool]:
    """Return a cell's text, and whether it is the best of its line."""
    if row is None or not row.rows:
        return "-", False
    if math.isnan(row.mape):
        return f"only {row.rows:,} rows", False
    return f"{row.mape:.1f}" + f" ± {row.mape_spread:.1f}" * (row.mape_spread > 0), row.mape == least


def _as_markdown(text: str) -> str:
    return re.sub(r"([\\|*_<\[`])", r"\\\1", printable(text))


def _picture_path(folder: Path, split: str, method: str) -> Path:
    return folder / (re.sub(r"[^\w-]", "-", split if method == OURS else f"{split}-{method}") + ".png")


def _inline(path: Path) -> str:
    return "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
