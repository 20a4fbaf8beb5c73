"""What is scored beside a run's time: its other outputs, whether it fits, and the choice of a layout.

Each is a subset of its own, such as `fms:memory`, so that every figure of the leaderboard is in percent.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpucast import metrics
from gpucast.dataset.language_splits import HeadRun, subset_of
from gpucast.dataset.measurement import OUTPUTS, Measurement
from gpucast.dataset.subsets import generation_subsets


class Detail(NamedTuple):
    column: str  # of the cases and of the predictions
    title: str
    measure: str = ""  # the words after its figure, where that is no error of a quantity


SCORED_OUTPUTS = {name: output for name, output in OUTPUTS.items() if output.score}
DETAILS = {output.score: Detail(name, f"Error of the {output.title}") for name, output in SCORED_OUTPUTS.items()} | {
    "ran": Detail("fits", "Runs that ran, but are said not to fit", " of those runs"),
    "tight": Detail("fits", "Runs that ran, but are said to be tight", " of those runs"),
    "oom": Detail("fits", "Runs that ran out of memory, but are said to fit and not to be tight", " of those runs"),
    "best-layout": Detail("value", "How much slower the layout ranked first ran than the best one measured", " slower"),
}


def detail_of(subset: str) -> str:
    """Return the key in `DETAILS`, or nothing for a subset that scores the time itself."""
    _, colon, detail = subset.rpartition(":")
    return detail if colon and detail in DETAILS else ""


def detailed_cases(rows: Sequence[Measurement], runs: Sequence[HeadRun], every_fit: bool = True) -> pd.DataFrame:
    """Tabulate the test rows of these runs, in order.

    Args:
        rows: Those that the runs index.
        runs: Of one split.
        every_fit: Whether `fits` is judged on every row, or only on those that record their memory.
    """
    tested = [rows[index] for run in runs for index in run.test]
    contests = _contests(tested)
    return pd.DataFrame(
        {
            "run": [run.name for run in runs for _ in run.test],
            "source": [subset_of(row) for row in tested],
            "family": [row.family for row in tested],
            "device": [row.device.name for row in tested],
            "subsets": list(map(_subsets, tested, contests)),
            "value": np.array([row.scored_ms for row in tested], float),
            **measured_outputs(tested),
            "fits": [float(row.status == "ok") if every_fit or records_memory(row) else math.nan for row in tested],
            "contest": contests,
            "layout": pd.factorize(pd.Series([row.workload for row in tested]))[0],
        }
    )


def measured_outputs(rows: Sequence[Measurement]) -> dict[str, np.ndarray]:
    """Return a column for each output, and one for the power limit that the energy is compared with."""
    columns = {name: np.array([getattr(row, name) for row in rows], float) for name in OUTPUTS}
    return columns | {"power_limit_w": np.array([row.device.tdp_w for row in rows])}


def with_details(subsets: list[str], row: Measurement, *others: str) -> list[str]:
    """Return the subsets of a row's time, and the same ones for each output that it measured and for `others`."""
    details = [output.score for name, output in SCORED_OUTPUTS.items() if getattr(row, name) is not None]
    plain = [name for name in subsets if not name.endswith("-speedup")]
    return subsets + [f"{name}:{detail}" for detail in (*details, *others) for name in plain]


def records_memory(row: Measurement) -> bool:
    return row.status == "oom" or row.peak_allocated_bytes is not None


def wrong_share(detail: str, predicted: pd.DataFrame) -> float:
    """Return the percentage of these cases whose verdict on memory is the one that `DETAILS` describes."""
    fits, tight = predicted["fits"] == 1, predicted["tight"] == 1
    return 100 * float({"ran": ~fits, "tight": tight, "oom": fits & ~tight}[detail].mean())


def layout_scores(cases: pd.DataFrame, predicted: pd.DataFrame) -> list[float]:
    """Return the count of contests, and the mean, the median and the share within 10% of what the chosen layouts lost.

    As `gpucast layouts` does, a method ranks first the quickest of the layouts that it says will fit, and not tightly.
    Where several tie, their mean counts, since a source may list its best layout first.
    """
    layouts = (
        cases.assign(predicted=predicted["value"], refused=2 * (predicted["fits"] == 0) + (predicted["tight"] == 1))
        .groupby(["contest", "layout"], as_index=False)[["value", "predicted", "refused"]]
        .mean()  # a layout may have been measured twice
    )
    offered = layouts[layouts["refused"] == layouts.groupby("contest")["refused"].transform("min")]
    first = offered[np.isclose(offered["predicted"], offered.groupby("contest")["predicted"].transform("min"))]
    pair = first.groupby("contest")["value"].mean(), layouts.groupby("contest")["value"].min()
    return [len(pair[0]), metrics.mape(*pair), metrics.median_ape(*pair), metrics.within_10(*pair)]


def _subsets(row: Measurement, contest: int) -> list[str]:
    verdicts = [*(["oom"] if row.status == "oom" else ["ran", "tight"]), *["best-layout"] * (contest >= 0)]
    return with_details(["all-rows", subset_of(row), *generation_subsets(row)], row, *verdicts)


def _contests(rows: Sequence[Measurement]) -> list[int]:
    """Number the rows so that the layouts of one job on one cluster share a number. A row without a rival gets -1."""
    jobs: dict[Hashable, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        workload = row.workload
        if row.latency_ms and workload.mode == "train" and workload.gpus > 1:
            cluster = subset_of(row), row.system, row.device.name, workload.gpus, workload.link, workload.network
            global_batch = workload.batch * workload.accumulate * workload.replicas
            jobs[cluster, row.recipe, workload.precision, workload.lora, global_batch].append(index)
    contests = [-1] * len(rows)
    for number, members in enumerate(jobs.values()):
        if len({rows[index].workload for index in members}) > 1:
            for index in members:
                contests[index] = number
    return contests
