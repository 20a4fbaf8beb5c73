import pickle
from dataclasses import replace

import numpy as np
import pytest
from toy_measurements import GPUS, toy_corpus, toy_kernel

from gpucast.dataset.splits import fold
from gpucast.gnn.config import Config
from gpucast.leaderboard import linear, runner, tasks
from gpucast.leaderboard.methods import find_methods
from gpucast.leaderboard.runner import run_splits
from gpucast.training import fit, scoring
from gpucast.training.corpus import Corpus, build_corpus

CONFIG = Config(data=("toy",), workers=1, width=8, head_width=8)


def run(splits, methods, corpus=None, config=CONFIG, salt=""):
    return run_splits(corpus or toy_corpus(), splits, find_methods(methods), config, salt)


@pytest.mark.parametrize(("split", "key", "salt"), [("model", "architecture", ""), ("family", "family", "pepper")])
def test_no_test_model_family_or_graph_reaches_training(seen, split, key, salt):
    corpus = toy_corpus()
    (outcome,) = run([split], ["gnn", "roofline"], salt=salt)
    folds = [int(name[-1]) for name in outcome.cases["run"].unique()]
    assert len(folds) == len(seen.networks) == len(seen.tables) > 0
    for number, network, table in zip(folds, seen.networks, seen.tables, strict=True):
        test = corpus.where(lambda row, number=number: fold(getattr(row, key), salt) == number)
        assert network.rows
        assert not {row.family for row in test.rows} & {row.family for row in (*network.rows, *table)}
        trained = {graph.identity for graph in network.graphs} | {row.graph_id for row in table}
        assert not {graph.identity for graph in test.graphs} & trained


def test_no_test_gpu_reaches_training(seen):
    (outcome,) = run(["gpu"], ["gnn", "roofline"])
    tested = outcome.cases.groupby("run")["device"].agg(set).tolist()
    assert tested == [{"T4", "RTX-A6000", "V100S-PCIe-32GB"}, {"A100-SXM4-40GB"}]
    for gpus, network, table in zip(tested, seen.networks, seen.tables, strict=True):
        assert {row.device.name for row in network.rows} == {row.gpu for row in table} == set(GPUS) - gpus


def test_a_test_source_gets_no_terms_from_its_kernels(seen):
    steps = toy_corpus().where(lambda row: row.workload.gpus == 1)
    kernels = build_corpus([toy_kernel("T4", size) for size in (64, 4096)])

    def predicted(source):
        rows = [replace(row, source=source if row.system == "T4" else "timm") for row in steps.rows]
        (outcome,) = run(
            ["source"], ["gnn", "trees", "flops"], Corpus(rows + kernels.rows, steps.graphs + kernels.graphs)
        )
        return [outcome.predicted(method)["value"] for method in outcome.methods]

    np.testing.assert_array_equal(predicted(kernels.rows[0].source), predicted("another"))


def with_kernels(gpus):
    steps, kernels = toy_corpus(), build_corpus([toy_kernel(gpu, size, "fp16") for gpu in gpus for size in (64, 4096)])
    return Corpus(steps.rows + kernels.rows, steps.graphs + kernels.graphs)


def test_the_splits_by_gpu_fit_once_for_the_same_rows(seen):
    corpus = with_kernels(["T4", "RTX-3090"])
    *_, kernel = run(["gpu", "gpu-probed", "kernel"], ["gnn", "roofline", "trees"], corpus)
    # The A100 has no kernel table, so probing it leaves the training rows as they were.
    assert len(seen.networks) == 3
    assert len(seen.tables) == 4
    assert list(kernel.cases["device"]) == ["T4", "T4"]
    assert ["matmul-16-bit-over-50us" in names for names in kernel.cases["subsets"]] == [False, True]
    assert all(kernel.predicted(method)["value"].gt(0).all() for method in ("gnn", "roofline", "trees"))


@pytest.mark.parametrize("split", ["gpu", "gpu-probed", "kernel"])
def test_only_gpu_probed_shows_a_method_the_rates_of_unseen_gpus(seen, monkeypatch, split):
    known = []

    def answer_rows(predictor, corpus, indices=None):
        rows = corpus.rows if indices is None else corpus.take(indices).rows
        known.extend(row.device.achieved_fp16_tflops > 0 for row in rows)
        return scoring.answer_rows(predictor, corpus, indices)

    def roofline(train, validation):
        known.extend(validation["achieved_fp16_tflops"] > 0)
        return lambda test: known.extend(test["achieved_fp16_tflops"] > 0) or test["roofline_ms"]

    monkeypatch.setattr(tasks, "answer_rows", answer_rows)
    monkeypatch.setattr(fit, "answer_rows", answer_rows)
    monkeypatch.setattr(linear, "roofline", roofline)
    corpus = with_kernels(GPUS[:1])
    rows = [replace(row, device=replace(row.device, achieved_fp16_tflops=50.0)) for row in corpus.rows]
    run([split], ["gnn", "roofline"], Corpus(rows, corpus.graphs))
    assert set(known) == {split == "gpu-probed"}


def test_our_networks_go_first_and_the_slow_baselines_last(seen, monkeypatch):
    order = []

    def stop(function, jobs, workers):
        order.extend(job[2][0].method.name for job in jobs)
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "run_all", stop)
    with pytest.raises(KeyboardInterrupt):
        run(["model", "gpu", "scale"], ["gnn", "gnn-no-edges", "dippm", "trees"])
    assert order == [*["gnn"] * 4, "trees", "trees", "habitat", "gnn-no-edges", "dippm"]


def test_cluster_and_scale_share_a_network_and_keep_their_test_rows_from_the_head(seen):
    cluster, _ = run(["cluster", "scale"], ["gnn", "ring"])
    assert len(seen.networks) == 1
    assert {row.workload.gpus for row in seen.networks[0].rows} == {1}
    assert {row.workload.gpus for row in seen.heads[-1]} == {2}
    tested = [len(part) for _, part in cluster.cases.groupby("run")]
    # Each run fits first without its validation rows, and then with them.
    assert [len(rows) for rows in seen.heads[1:-2:2]] == [12 - count for count in tested]


@pytest.mark.parametrize(("split", "methods"), [("model", 9), ("gpu", 8), ("scale", 5)])
def test_no_answer_changes_with_a_test_rows_measured_time(seen, monkeypatch, tmp_path, split, methods):
    corpus = toy_corpus()
    tested = corpus.runs(split)[-1]
    rows = [
        replace(row, latency_ms=7 * row.latency_ms) if i in tested.test else row for i, row in enumerate(corpus.rows)
    ]
    (before,) = run([split], [])
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "other"))
    (after,) = run([split], [], Corpus(rows, corpus.graphs))
    assert len(before.answers) == methods
    assert not np.allclose(before.cases["value"], after.cases["value"])
    for method, answers in before.answers.items():
        assert method == "power-limit" or np.isfinite(answers[tested.name]["latency_ms"]).all()
        np.testing.assert_equal(answers[tested.name], after.answers[method][tested.name], method)


def test_finished_runs_are_kept_until_their_data_or_settings_change(seen):
    corpus, asked = toy_corpus(), (["model"], ["gnn", "roofline"])
    (first,) = run(*asked)
    (again,) = run(*asked, config=replace(CONFIG, members=5))
    assert (len(seen.networks), len(seen.tables)) == (1, 1)
    np.testing.assert_array_equal(first.predicted("gnn"), again.predicted("gnn"))

    run(*asked, config=replace(CONFIG, seed=1))
    assert (len(seen.networks), len(seen.tables)) == (2, 1)
    run(*asked, Corpus([replace(row, latency_ms=2 * row.latency_ms) for row in corpus.rows], corpus.graphs))
    assert (len(seen.networks), len(seen.tables)) == (3, 2)


def test_a_damaged_answer_is_made_again_from_the_kept_network(seen, tmp_path):
    (first,) = run(["model"], ["gnn"])
    for path in (tmp_path / "leaderboard").iterdir():
        if path.is_file():
            path.write_bytes(path.read_bytes()[:40])
    (again,) = run(["model"], ["gnn"])
    assert len(seen.networks) == 1
    np.testing.assert_allclose(first.predicted("gnn"), again.predicted("gnn"))


def test_jobs_can_be_sent_to_a_worker(seen, monkeypatch):
    def through_a_pipe(function, jobs, workers):
        return (function(*pickle.loads(pickle.dumps(job))) for job in jobs)

    monkeypatch.setattr(runner, "run_all", through_a_pipe)
    outcomes = run(["gpu", "scale"], ["gnn", "flops"])
    assert all(outcome.predicted("gnn")["value"].notna().all() for outcome in outcomes)
