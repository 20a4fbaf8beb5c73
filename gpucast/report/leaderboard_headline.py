"""The few scores that stand for the whole leaderboard, in words that a newcomer knows."""

import math
import re

import pandas as pd

from gpucast.leaderboard.details import DETAILS, detail_of
from gpucast.leaderboard.methods import OURS
from gpucast.leaderboard.scores import CHECKPOINT_SPLIT

# A title, and the split and subset behind it. A mean over sources brings the mean over rows with it.
_HEADLINES = (
    ("Image model that was never measured", "model", "timm-gpu-infer"),
    ("Any model that was never measured", "model", "all"),
    ("Energy of a model that was never measured", "model", "all:energy"),
    ("Image model of a new family", "family", "timm-gpu-infer"),
    ("Any model of a new family", "family", "all"),
    ("GPU known by its spec sheet, long steps", "gpu", "chips-device-bound"),
    ("GPU known by its spec sheet, any step", "gpu", "all"),
    ("Energy on a GPU known by its spec sheet", "gpu", "all:energy"),
    ("GPU known by its kernels, long steps", "gpu-probed", "chips-device-bound"),
    ("One 16-bit matmul on a new GPU", "kernel", "matmul-16-bit-over-50us"),
    ("Someone else's script and machine, long steps", "source", "all-device-bound"),
    ("Someone else's script and machine, any step", "source", "all"),
    ("NeuSight's transformers on new GPUs", "neusight", "no-switch"),
    ("Speed-up on a new cluster", "cluster", "all-speedup"),
    ("Speed-up above 8 GPUs", "scale", "all-speedup"),
    ("LLM training: a new model size", "llm-model", "all"),
    ("LLM training: peak memory", "llm-model", "all-rows:memory"),
    ("LLM training: how many runs that ran are said not to fit", "llm-model", "all:ran"),
    ("LLM training: how many runs that ran out of memory are said to have room", "llm-model", "all-rows:oom"),
    ("LLM training: the layout ranked first, against the best one measured", "llm-model", "all-rows:best-layout"),
    ("LLM training: a new framework and cluster", "llm-source", "all"),
    ("Generation: a new model", "generation-model", "all"),
    ("Generation: time to the first token", "generation-model", "all-rows:first-token"),
    ("Generation: energy", "generation-model", "all:energy"),
    ("Generation: peak memory", "generation-model", "all-rows:memory"),
    ("Generation: someone else's engine and machine", "generation-source", "all"),
    ("Generation: a GPU known by its spec sheet", "generation-gpu", "all"),
    ("Your measurements", CHECKPOINT_SPLIT, "all"),
    ("Your measurements: time to the first token", CHECKPOINT_SPLIT, "all-rows:first-token"),
    ("Your measurements: peak memory", CHECKPOINT_SPLIT, "all-rows:memory"),
)
HEADLINE_COLUMNS = ["Question", "Our error", "In the 90% interval", "Best baseline", "Split, subset"]


def headlines(scores: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Pair each title with its scores. A split that has no headline subset, as in a user's data, shows `all`."""
    found = []
    for split, scored in scores[scores["mape"].notna()].groupby("split", sort=False):
        present = set(scored["subset"])
        wanted = [(title, subset) for title, name, subset in _HEADLINES if name == split]
        shown = [(title, subset) for title, subset in wanted if subset in present]
        if not shown and "all" in present:
            shown = [(f"The {split} split", "all")]
        for title, subset in shown:
            found.append((title, scored[scored["subset"].isin([subset, re.sub("^all", "all-rows", subset)])]))
    return found


def headline_cells(scores: pd.DataFrame) -> list[list[str]]:
    """Return a line for each title. A cell with two figures has the mean over sources, and then that over rows."""
    lines = []
    for title, both in headlines(scores):
        means = [_cells(rows.set_index("method")) for _, rows in both.groupby("subset", sort=False)]
        ours, *cells = (" / ".join(filter(None, each)) or "-" for each in zip(*means, strict=True))
        split, subset = both[["split", "subset"]].iloc[0]
        measure = DETAILS[detail].measure if (detail := detail_of(subset)) and ours != "-" else ""
        lines.append([title, ours + measure, *cells, f"{split}, {subset}"])
    return lines


def _cells(by_method: pd.DataFrame) -> tuple[str, str, str]:
    """Return our error, the share of rows within our interval, and the best baseline's error. Each may be empty."""
    error, coverage = (by_method[column].get(OURS, math.nan) for column in ("mape", "coverage_90"))
    rivals = by_method["mape"].drop([OURS, "gnn-no-edges"], errors="ignore")
    best = f"{rivals.min():.1f}% {rivals.idxmin()}" + " (wins)" * bool(rivals.min() < error) if len(rivals) else ""
    return f"{error:.1f}%" * (not math.isnan(error)), f"{coverage:.0f}%" * (not math.isnan(coverage)), best
