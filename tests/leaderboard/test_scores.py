from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from toy_measurements import toy_row

from gpucast.dataset.load import load_measurements
from gpucast.dataset.splits import split_runs
from gpucast.leaderboard.methods import find_methods
from gpucast.leaderboard.scores import SplitResult, list_cases, mean_scores, score, worst_groups
from gpucast.leaderboard.tasks import Task, published_answer
from gpucast.training.corpus import Corpus


def row(source, latency_ms, gpu="T4", gpus=1, number=0):
    return replace(toy_row(number, gpu, gpus), source=source, latency_ms=latency_ms)


def outcome_of(split, rows, roofline_ms=0.0, absent=(), **answers):
    """Each answer is given for all the rows, and the runs take their own."""
    runs = split_runs(split, rows)
    cases = list_cases(Corpus(rows, []), split, runs, np.zeros(len(rows)) + roofline_ms)
    whole = {name: each if isinstance(each, dict) else {"latency_ms": np.array(each)} for name, each in answers.items()}
    parts = {
        name: {run.name: {key: each[key][run.test] for key in each} for run in runs} for name, each in whole.items()
    }
    return SplitResult(split, cases, parts, [*answers, *absent])


def scores_of(*arguments, **keywords):
    return score(outcome_of(*arguments, **keywords)).set_index(["subset", "method"])


ROWS = [row("a", 10), row("a", 20), row("a", 40, "A40"), row("b", 100), row("b", 1, "RTX-3090")]


def test_all_and_groups_are_plain_means():
    scores = scores_of("gpu", ROWS, [1, 10, 30, 9.9, 0], gnn=[10.5, 26, 40, 50, 1])["mape"].xs("gnn", level=1)
    assert scores.to_dict() == pytest.approx(
        {
            **{"a": 35 / 3, "b": 50, "all": (35 / 3 + 50) / 2, "all-rows": (35 + 50) / 4},
            **{"t4": 85 / 3, "a6000": 0, "groups": 85 / 6},
            **{"t4-device-bound": 30, "a6000-device-bound": 0, "groups-device-bound": 15},
            **{"chip-t4-device-bound": 30, "chip-a6000-device-bound": 0, "chips-device-bound": 15},
        }
    )


def test_a_chip_counts_once_and_so_does_each_of_its_sources():
    scores = scores_of("gpu", ROWS, 10, gnn=[11, 26, 40, 50, 1], has_gaps=[10, np.nan, 40, 100, 1])["mape"]
    assert scores["t4-device-bound", "gnn"] == pytest.approx((10 + 30 + 50) / 3)
    assert scores["chip-t4-device-bound", "gnn"] == pytest.approx((20 + 50) / 2)
    assert scores["chips-device-bound", "gnn"] == pytest.approx((35 + 0) / 2)
    assert np.isnan(scores["chips-device-bound", "has_gaps"])
    assert scores["chips-device-bound-has_gaps-cases", "gnn"] == pytest.approx((30 + 0) / 2)


def test_energy_takes_no_part_in_the_means_of_times():
    rows = [replace(each, energy_j=1) for each in ROWS]
    plain, powered = (outcome_of("gpu", own, 10, gnn=[11, 26, 40, 50, 1]) for own in (ROWS, rows))
    for answer in powered.answers["gnn"].values():
        answer["energy_j"] = np.full(len(answer["latency_ms"]), 3.0)
    times, scores = (score(each).set_index("subset")["mape"] for each in (plain, powered))
    assert scores[times.index].equals(times)
    assert scores["chips-device-bound:energy"] == pytest.approx(200)


def test_seeds_give_a_mean_and_a_spread():
    outcomes = [outcome_of("gpu", ROWS, gnn=[10, 20, 40, step_ms, 1]) for step_ms in (110, 120, 130)]
    scores = mean_scores(outcomes).set_index("subset")
    assert scores.loc["b", ["rows", "seeds", "mape", "mape_spread"]].tolist() == pytest.approx([1, 3, 20, 10])


def test_a_partial_method_is_scored_only_beside_the_others_on_its_own_cases():
    scores = scores_of("gpu", ROWS, gnn=[11, 30, 44, 100, 1], has_gaps=[10, np.nan, 40, 100, 1], absent=["ring"])
    assert scores.loc["a", "has_gaps"]["rows"] == 2
    assert scores.loc[[("a", "has_gaps"), ("all", "has_gaps"), ("all", "ring")], "mape"].isna().all()
    assert scores.loc["a-has_gaps-cases", "mape"].to_dict() == pytest.approx({"gnn": 10, "has_gaps": 0})
    assert scores.loc["all-has_gaps-cases", "mape"].to_dict() == pytest.approx({"gnn": 5, "has_gaps": 0})
    assert scores.loc["all", "ring"]["rows"] == 0


@given(st.lists(st.booleans(), min_size=10, max_size=10))
@hypothesis_settings(max_examples=15)
def test_the_scores_of_a_subset_all_cover_the_same_rows(gaps):
    one, other = np.where(gaps, np.nan, 5.0).reshape(2, 5)
    scores = scores_of("gpu", ROWS, gnn=[5.0] * 5, one=one, other=other).dropna(subset="mape")
    assert (scores.groupby("subset")["rows"].nunique() == 1).all()


def test_a_method_that_ran_on_fold_one_has_only_its_subsets():
    rows = [row("a", 10, number=number) for number in range(11)]
    outcome = outcome_of("family", rows, gnn=[11.0] * 11, dippm=[12.0] * 11)
    outcome.answers["dippm"] = {"fold1": outcome.answers["dippm"]["fold1"]}
    assert score(outcome).groupby("method")["subset"].agg(set).to_dict() == {
        "gnn": {"a", "all", "all-rows", "a-fold1", "all-fold1", "all-rows-fold1"},
        "dippm": {"a-fold1", "all-fold1", "all-rows-fold1"},
    }


def test_several_gpus_are_scored_by_throughput_and_speed_up():
    rows = [row("a", 100), row("a", 200, gpus=16), row("a", 400, gpus=16, number=1), row("a", 1, "L4", number=2)]
    step_ms = np.array([0, 160, 800, 0.0])
    scores = scores_of(
        "scale",
        rows,
        gnn={"latency_ms": step_ms, "single_ms": np.full(4, 120.0), "latency_range_ms": np.outer(step_ms, [0.7, 1.3])},
    )
    assert scores.loc["a", "gnn"][["rows", "mape", "coverage_90"]].tolist() == pytest.approx([2, (25 + 50) / 2, 50])
    # The speed-ups are 16 * 120 / 160 against 16 * 100 / 200. The other row has no partner on one GPU.
    assert scores.loc["a-speedup", "gnn"][["rows", "mape"]].tolist() == pytest.approx([1, 50])


def test_the_worst_groups_come_first_and_small_ones_are_left_out():
    rows = [row("a", 10, number=number) for number in (0, 0, 0, 1, 1, 1, 2)] + [row("a", 1, "RTX-3090")]
    worst = worst_groups(outcome_of("gpu", rows, gnn=[11, 11, 11, 5, 5, 5, 99, 1.0]), "gnn").query("by == 'family'")
    assert list(worst["name"]) == ["kin1", "kin0"]
    assert list(worst["bias"]) == pytest.approx([-50, 10])


def test_neusights_published_predictions_get_their_known_errors(mirror):
    rows = [*load_measurements(["neusight"]), row("a", 1), row("a", 1, "A40")]
    corpus, (run,), (method,) = Corpus(rows, []), split_runs("neusight", rows), find_methods(["neusight-published"])
    answers = {method.name: {run.name: published_answer(corpus, Task(method, "neusight", run))}}
    cases = list_cases(corpus, "neusight", [run], np.zeros(len(rows)))
    scores = score(SplitResult("neusight", cases, answers, [method.name])).set_index("subset")
    assert scores["rows"].to_dict() == {"neusight": 42, "all": 42, "all-rows": 42, "no-switch": 36, "four-gpu": 11}
    assert scores["mape"][["no-switch", "four-gpu"]].tolist() == pytest.approx([8.4, 7.7], abs=0.05)
