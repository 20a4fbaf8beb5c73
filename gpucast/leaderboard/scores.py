"""From predictions to the leaderboard's rows. No method is scored on fewer rows than its rivals in a subset."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpucast import metrics
from gpucast.dataset.measurement import OUTPUTS, range_name
from gpucast.dataset.pairing import single_gpu_ms
from gpucast.dataset.splits import Run
from gpucast.dataset.subsets import averaged_subsets, is_reported, subsets
from gpucast.leaderboard.details import DETAILS, detail_of, layout_scores, measured_outputs, with_details, wrong_share
from gpucast.leaderboard.methods import SEVERAL_GPUS
from gpucast.leaderboard.store import Answer, merged
from gpucast.training.corpus import Corpus

SCORES = ("mape", "median_ape", "within_10", "kendall_tau", "coverage_90")
_KEYS = ("split", "subset", "method", "rows")
# Each score is a mean over `seeds`, and `mape_spread` is the standard deviation of theirs.
COLUMNS = (*_KEYS, *SCORES, "seeds", "mape_spread")
WORST_COLUMNS = ("split", "method", "by", "name", "rows", "mape", "bias")
CHECKPOINT_SPLIT = "checkpoint"

_WORST_SHOWN = 8
# The error of fewer rows would say little, and would come near to giving away a measurement.
_LEAST_ROWS_OF_A_GROUP = 3


@dataclass(frozen=True)
class SplitResult:
    split: str
    cases: pd.DataFrame  # the test rows of all its runs, in order
    answers: dict[str, dict[str, Answer]]  # by method and run
    methods: list[str]  # those to report; the other answers only mark cases

    def predicted(self, method: str) -> pd.DataFrame:
        """Tabulate a method's answers. `value` is what the split ranks by, and `X:low` and `X:high` bound column X."""
        cases, by_run = self.cases, self.cases.groupby("run").indices
        answer = merged(len(cases), [(by_run[run], own) for run, own in self.answers[method].items()])
        table = pd.DataFrame({name: answer.get(name, np.nan) for name in (*OUTPUTS, "fits", "tight")}, cases.index)
        for name in OUTPUTS:
            table[_ends(name)] = answer.get(range_name(name), np.nan)
        # Which time is scored follows from which were measured, and from none of their values.
        whole, token = (table[[name, *_ends(name)]].to_numpy() for name in ("latency_ms", "token_ms"))
        values = np.where(cases[["token_ms"]].notna(), token, whole)
        table["speedup"] = np.nan
        if self.split in SEVERAL_GPUS:
            values = 1000 * cases[["samples"]].to_numpy() / values[:, [0, 2, 1]]
            table["speedup"] = cases["replicas"] * answer.get("single_ms", np.nan) / table["latency_ms"]
        table[["value", *_ends("value")]] = values
        return table


def list_cases(corpus: Corpus, split: str, runs: Sequence[Run], roofline_ms: np.ndarray) -> pd.DataFrame:
    """Tabulate the test rows. `value` is the samples per second on several GPUs, and otherwise the step's time."""
    indices = np.concatenate([run.test for run in runs])
    rows = [corpus.rows[index] for index in indices]
    owners = [run for run in runs for _ in run.test]
    cases = pd.DataFrame(
        {
            "run": [run.name for run in owners],
            "source": [row.source for row in rows],
            "family": [row.family for row in rows],
            "device": [row.device.name for row in rows],
            "replicas": [row.workload.replicas for row in rows],
            "samples": [row.workload.batch * row.workload.accumulate * row.workload.replicas for row in rows],
            "subsets": [
                with_details(subsets(split, run, row, ms), row)
                for run, row, ms in zip(owners, rows, roofline_ms[indices], strict=True)
            ],
            **measured_outputs(rows),
        }
    )
    step_ms = corpus.latency_ms[indices]
    if split not in SEVERAL_GPUS:
        return cases.assign(value=step_ms, speedup=np.nan)
    alone = [row for row in corpus.rows if row.workload.gpus == 1 and not row.is_operator]
    single_ms = np.array(single_gpu_ms(rows + alone)[: len(rows)], float)
    return cases.assign(value=1000 * cases["samples"] / step_ms, speedup=cases["replicas"] * single_ms / step_ms)


def score(outcome: SplitResult) -> pd.DataFrame:
    """A method that answers only some rows of a subset gets no score there, and `rows` says how many.

    Those rows form the subset `SUBSET-METHOD-cases`, in which every method is scored.
    """
    cases, split = outcome.cases, outcome.split
    predicted = {method: outcome.predicted(method) for method in outcome.answers}
    members = _members(cases)
    means = _means(split, cases, members)
    rows = [
        (split, "all", method, 0, *[math.nan] * len(SCORES)) for method in outcome.methods if method not in predicted
    ]
    everywhere = [method for method in predicted if len(outcome.answers[method]) == cases["run"].nunique()]

    def add(chosen: dict[str, np.ndarray], shown: set[str], suffix: str) -> None:
        for method in (method for method in outcome.methods if method in predicted):
            for name, figures in _score_subsets(cases, predicted[method], _entered(predicted[method], chosen), means):
                # A method that ran on one fold has that fold's subsets.
                if name in shown and is_reported(name) and (method in everywhere or name.endswith("-fold1")):
                    rows.append((split, name + suffix, method, *figures))

    add(members, {*members, *means}, "")
    for method in everywhere:
        asked = {name: part for name, part in members.items() if not detail_of(name)}
        answered = {name: part[_has(predicted[method], name, part)] for name, part in asked.items()}
        gaps = {name for name, part in asked.items() if len(answered[name]) < len(part)}
        for name, parts in means.items():
            gaps |= {name} if gaps.intersection(parts) else set()
        if gaps:
            add({name: part for name, part in answered.items() if len(part)}, gaps, f"-{method}-cases")
    return pd.DataFrame(rows, columns=(*_KEYS, *SCORES))


def mean_scores(outcomes: Sequence[SplitResult]) -> pd.DataFrame:
    """Return the rows of the leaderboard. The outcomes of one split are those of different seeds."""
    by_line = pd.concat(map(score, outcomes)).groupby(list(_KEYS), sort=False)
    return by_line.mean().assign(seeds=by_line.size(), mape_spread=by_line["mape"].std()).reset_index()


def worst_groups(outcome: SplitResult, method: str) -> pd.DataFrame:
    """List the families and devices with the largest mean error. `bias` is the median error with its sign."""
    errors = (100 * (outcome.predicted(method)["value"] / outcome.cases["value"] - 1)).dropna()
    rows = []
    for by in ("family", "device"):
        groups = [
            (outcome.split, method, by, name, len(part), part.abs().mean(), part.median())
            for name, part in errors.groupby(outcome.cases[by])
            if len(part) >= _LEAST_ROWS_OF_A_GROUP
        ]
        rows += sorted(groups, key=lambda group: -group[5])[:_WORST_SHOWN]
    return pd.DataFrame(rows, columns=WORST_COLUMNS)


def _means(split: str, cases: pd.DataFrame, members: dict[str, np.ndarray]) -> dict[str, list[str]]:
    """Map each subset that is a mean of others to those others. One may be a mean of earlier means."""
    means = averaged_subsets(split, set(cases["source"]), (name for name in members if not detail_of(name)))
    return means | {
        f"{mean}:{detail}": [f"{name}:{detail}" for name in parts]
        for mean, parts in means.items()
        for detail in DETAILS
    }


def _entered(predicted: pd.DataFrame, members: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A method has no score, not even an empty one, for a quantity that it does not predict."""
    is_timed = predicted["value"].notna().any() or predicted["energy_j"].isna().all()
    return {
        name: rows
        for name, rows in members.items()
        if (_has(predicted, name, rows).any() if detail_of(name) else is_timed)
    }


def _quantity(subset: str) -> str:
    if detail := detail_of(subset):
        return DETAILS[detail].column
    return "speedup" if subset.endswith("-speedup") else "value"


def _has(table: pd.DataFrame, subset: str, rows: np.ndarray) -> np.ndarray:
    return ~np.isnan(table[_quantity(subset)].to_numpy()[rows])


def _members(cases: pd.DataFrame) -> dict[str, np.ndarray]:
    listed = defaultdict(list)
    for index, names in enumerate(cases["subsets"]):
        for name in names:
            listed[name].append(index)
    # A row without a one-GPU partner has no measured speed-up, and few rows have every detail.
    measured = {name: np.array(rows)[_has(cases, name, np.array(rows))] for name, rows in listed.items()}
    return {name: rows for name, rows in measured.items() if len(rows)}


def _score_subsets(
    cases: pd.DataFrame, predicted: pd.DataFrame, members: dict[str, np.ndarray], means: dict[str, list[str]]
) -> Iterator[tuple[str, list[Any]]]:
    """Yield each subset with its row count and scores."""
    found = {name: _figures(cases, predicted, name, rows) for name, rows in members.items()}
    for name, parts in means.items():
        if present := [found[part] for part in parts if part in found]:
            table = pd.DataFrame(present)
            # A source of one row has no rank correlation, and should not take the mean's with it.
            scores = table.iloc[:, 1:].mean() * (1 if table[1].notna().all() else math.nan)
            found[name] = [int(table[0].sum()), *scores]
    yield from found.items()


def _figures(cases: pd.DataFrame, predicted: pd.DataFrame, subset: str, rows: np.ndarray) -> list[Any]:
    answered = int(_has(predicted, subset, rows).sum())
    if answered < len(rows):
        return [answered, *[math.nan] * len(SCORES)]
    quantity = _quantity(subset)
    if quantity == "fits":
        return [answered, wrong_share(detail_of(subset), predicted.iloc[rows]), *[math.nan] * (len(SCORES) - 1)]
    if detail_of(subset) == "best-layout":
        return [*layout_scores(cases.iloc[rows], predicted.iloc[rows]), math.nan, math.nan]
    pair = predicted[quantity].to_numpy()[rows], cases[quantity].to_numpy()[rows]
    scores = [each(*pair) for each in (metrics.mape, metrics.median_ape, metrics.within_10, metrics.kendall_tau)]
    return [answered, *scores, _coverage(predicted.iloc[rows], quantity, pair[1])]


def _ends(column: str) -> list[str]:
    return [f"{column}:low", f"{column}:high"]


def _coverage(predicted: pd.DataFrame, quantity: str, measured: np.ndarray) -> float:
    low, high = predicted.reindex(columns=_ends(quantity)).to_numpy().T
    return math.nan if np.isnan(low).any() else metrics.coverage(low, high, measured)
