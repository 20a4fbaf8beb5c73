"""From predictions to the leaderboard's rows. No method is scored on fewer rows than its rivals in a subset."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpucast import metrics
from gpucast.dataset.language_splits import EXTRA_SUBSETS
from gpucast.dataset.pairing import single_gpu_ms
from gpucast.dataset.splits import Run
from gpucast.dataset.subsets import averaged_subsets, is_reported, subsets
from gpucast.leaderboard.details import DETAILS, detail_of, layout_scores, wrong_share
from gpucast.leaderboard.methods import SEVERAL_GPUS
from gpucast.leaderboard.store import Answer
from gpucast.training.corpus import Corpus

SCORES = ("mape", "median_ape", "within_10", "kendall_tau", "coverage_90")
_KEYS = ("split", "subset", "method", "rows")
# Each score is a mean over `seeds`, and `mape_spread` is the standard deviation of theirs.
COLUMNS = (*_KEYS, *SCORES, "seeds", "mape_spread")
WORST_COLUMNS = ("split", "method", "by", "name", "rows", "mape", "bias")
CHECKPOINT_SPLIT = "checkpoint"

_INTERVALS = {"value": ["low", "high"], "first_token_ms": ["first_token_low_ms", "first_token_high_ms"]}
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
        """For each case: the scored quantity, its interval, and the speed-up or the fields that `DETAILS` score."""
        runs = self.cases.groupby("run", sort=False).size()
        parts = [self.answers[method].get(run) or Answer.of(np.full(rows, np.nan)) for run, rows in runs.items()]
        whole = Answer(*np.concatenate(parts, axis=1))
        step_ms, single_ms, low_ms, high_ms, *_ = whole
        if self.split not in SEVERAL_GPUS:
            return pd.DataFrame({"value": step_ms, "low": low_ms, "high": high_ms, "speedup": np.nan} | whole._asdict())
        rates = {"value": step_ms, "low": high_ms, "high": low_ms}
        table = pd.DataFrame({name: 1000 * self.cases["samples"] / ms for name, ms in rates.items()})
        return table.assign(speedup=self.cases["replicas"] * single_ms / step_ms)


def list_cases(corpus: Corpus, split: str, runs: Sequence[Run], roofline_ms: np.ndarray) -> pd.DataFrame:
    """`value` is what the split scores: samples per second on several GPUs, and otherwise the step's time."""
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
            "subsets": [subsets(split, *each) for each in zip(owners, rows, roofline_ms[indices], strict=True)],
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
    """The rows of the leaderboard. The outcomes of one split are those of different seeds."""
    by_line = pd.concat(map(score, outcomes)).groupby(list(_KEYS), sort=False)
    return by_line.mean().assign(seeds=by_line.size(), mape_spread=by_line["mape"].std()).reset_index()


def worst_groups(outcome: SplitResult, method: str) -> pd.DataFrame:
    """The families and devices with the largest mean error. `bias` is the median error with its sign."""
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
    """The subsets that are means of others, each with those others. One may be a mean of earlier means."""
    means = averaged_subsets(split, set(cases["source"]) - set(EXTRA_SUBSETS), members)
    return means | {f"all:{detail}": [f"{name}:{detail}" for name in means["all"]] for detail in DETAILS}


def _entered(predicted: pd.DataFrame, members: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A method that predicts only times has no score, not even an empty one, for anything else."""
    return {name: rows for name, rows in members.items() if not detail_of(name) or _has(predicted, name, rows).any()}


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
    """Each subset with its row count and scores."""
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
        return [answered, wrong_share(cases.iloc[rows], predicted.iloc[rows]), *[math.nan] * (len(SCORES) - 1)]
    if detail_of(subset) == "best-layout":
        return [*layout_scores(cases.iloc[rows], predicted.iloc[rows]), math.nan, math.nan]
    pair = predicted[quantity].to_numpy()[rows], cases[quantity].to_numpy()[rows]
    scores = [each(*pair) for each in (metrics.mape, metrics.median_ape, metrics.within_10, metrics.kendall_tau)]
    return [answered, *scores, _coverage(predicted.iloc[rows], quantity, pair[1])]


def _coverage(predicted: pd.DataFrame, quantity: str, measured: np.ndarray) -> float:
    if quantity not in _INTERVALS:
        return math.nan
    low, high = predicted[_INTERVALS[quantity]].to_numpy().T
    return math.nan if np.isnan(low).any() else metrics.coverage(low, high, measured)
