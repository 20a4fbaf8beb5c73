from dataclasses import fields, replace

import numpy as np
import pytest
from toy_language_rows import generation_row, training_row

from gpucast.dataset.language_splits import HeadRun
from gpucast.dataset.measurement import Measurement
from gpucast.leaderboard.details import detailed_cases
from gpucast.leaderboard.results import store_outcomes
from gpucast.leaderboard.scores import SplitResult, score
from gpucast.report.leaderboard import headline_markdown, scores_text, write_report


def outcome_of(rows, split="llm-model", **answers):
    run = HeadRun(name="fold0", train=np.arange(0), test=np.arange(len(rows)))
    return SplitResult(split, detailed_cases(rows, [run]), {n: {run.name: a} for n, a in answers.items()}, [*answers])


def errors_of(rows, **answers):
    return score(outcome_of(rows, **answers)).set_index(["method", "subset"])[["rows", "mape"]].T.to_dict("list")


LAYOUTS = [training_row(micro_batch=size, latency_ms=ms) for size, ms in ((1, 150), (2, 110), (4, 100))]


@pytest.mark.parametrize(
    ("step_ms", "fits", "lost"),
    [
        ([3, 2, 1], [1, 1, 1], 0),
        ([1, 2, 3], [1, 1, 1], 50),
        ([3, 2, 1], [1, 1, 0], 10),  # a layout that is said not to fit is never offered
        ([1, 2, 3], [0, 0, 0], 50),
        ([7, 7, 7], None, 20),  # a tie is a draw by lot
    ],
)
def test_the_time_lost_by_the_layout_ranked_first(step_ms, fits, lost):
    errors = errors_of(LAYOUTS, gnn={"latency_ms": step_ms, "fits": fits or [np.nan] * 3})
    assert errors["gnn", "all:best-layout"] == pytest.approx([1, lost])


def test_only_layouts_of_one_job_on_one_cluster_compete():
    first = LAYOUTS[0]
    rows = [
        first,
        first,
        training_row(hidden=128, micro_batch=2),
        replace(LAYOUTS[1], system="b"),
        replace(first, workload=replace(first.workload, accumulate=2)),
    ]
    assert not [subset for _, subset in errors_of(rows, gnn={"latency_ms": [1] * 5}) if "layout" in subset]


MEMORY = [
    training_row(latency_ms=10, peak_allocated_bytes=100),
    *(training_row("two", latency_ms=10) for _ in range(3)),
    training_row(status="oom", latency_ms=None),
]
OURS = {
    "latency_ms": [11] * 5,
    "latency_range_ms": [(9, 12)] * 3 + [(9, 9.5), (0, 0)],
    "peak_allocated_bytes": [92] * 5,
    "fits": [0, 1, 1, 1, 0],
}


def test_memory_and_verdicts_are_scored_where_they_are_known():
    errors = errors_of(MEMORY, gnn=OURS, trees={"latency_ms": [12] * 5})
    assert errors["gnn", "all"] == pytest.approx([4, 10])
    assert errors["gnn", "all:memory"] == pytest.approx([1, 8])
    assert [errors["gnn", name] for name in ("all:ran", "all-rows:ran", "one:oom")] == [[4, 50], [4, 25], [1, 0]]
    assert {subset for method, subset in errors if method == "trees"} == {"all", "all-rows", "one", "two"}


def test_both_means_cover_every_subset_and_each_row_is_scored_on_the_time_that_it_measured():
    rows = [
        generation_row(token_ms=10.0, latency_ms=99.0),
        replace(generation_row(latency_ms=5.0), source="argonne-amd"),
    ]
    errors = errors_of(rows, gnn={"token_ms": [11, 1], "latency_ms": [1, 10]})
    assert [errors["gnn", name] for name in ("all", "all-rows", "argonne-amd")] == [[2, 55], [2, 55], [1, 100]]


def test_every_output_names_the_details_in_words(tmp_path):
    first = {"token_ms": [1.1] * 3, "token_range_ms": [(1, 2)] * 3, "first_token_ms": [9] * 3}
    outcomes = [
        outcome_of(MEMORY, gnn=OURS, trees={"latency_ms": [12] * 5}),
        outcome_of(MEMORY, "llm-source", gnn=OURS),
        outcome_of([generation_row()] * 3, "generation-model", gnn=first),
    ]
    (tmp_path / "evaluation.json").write_text('{"version": 1, "settings": {}}')
    text = scores_text(store_outcomes(tmp_path, outcomes))
    write_report(tmp_path, outcomes)
    for shown in (text, (tmp_path / "index.html").read_text()):
        assert "uns that ran, but are said not to fit" in shown
        assert "The 90% interval of gnn holds 75.0% of the rows." in shown
    headline = {line.split(" | ")[0][2:]: line.split(" | ")[1:3] for line in headline_markdown(tmp_path).splitlines()}
    assert headline["LLM training: peak memory"] == ["8.0%", "-"]
    assert headline["LLM training: how many runs that ran are said not to fit"] == ["50.0% / 25.0% of those runs", "-"]
    assert headline["LLM training: a new framework and cluster"][1].endswith(" / 75%")
    assert headline["Generation: time to the first token"][0] == "50.0%"


def test_a_blinded_row_keeps_no_figure_but_the_parameter_count():
    figures = [each.name for each in fields(Measurement) if each.type in (float | None, int | None)]
    blinded = replace(training_row(), **dict.fromkeys(figures, 7)).blinded()
    assert [name for name in figures if getattr(blinded, name)] == ["parameters"]
