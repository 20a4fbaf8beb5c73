import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from toy_language_rows import SEQ_LEN, generation_row, toy_language, training_row
from toy_measurements import toy_corpus

import gpucast
from gpucast.dataset.language_splits import language_runs
from gpucast.dataset.rows import to_row
from gpucast.gnn.config import Config
from gpucast.leaderboard import language, runner
from gpucast.leaderboard.language import LanguageRows
from gpucast.leaderboard.methods import find_methods
from gpucast.leaderboard.scores import score
from gpucast.training import generation_head as generation
from gpucast.training import schedule
from gpucast.training.corpus import Corpus

pytest.importorskip("transformers")
CONFIG = Config(data=("toy",), workers=1, width=8, head_width=8)
SPLITS = ["llm-model", "llm-source", "generation-model", "generation-gpu"]


@pytest.fixture(autouse=True)
def quick_fits(monkeypatch):
    toy_language()  # before a test moves the cache
    monkeypatch.setattr(schedule, "ITERATIONS", 2)
    monkeypatch.setattr(generation, "_ITERATIONS", 3)


def run(splits, methods, rows=None, corpus=None):
    corpus = toy_corpus() if corpus is None else corpus
    return runner.run_splits(corpus, splits, find_methods(methods), CONFIG, language=rows or toy_language())


def test_only_unseen_gpus_need_a_network_beside_that_of_cluster(seen, monkeypatch):
    def through_a_pipe(function, jobs, workers):
        return (function(*pickle.loads(pickle.dumps(job))) for job in jobs)

    monkeypatch.setattr(runner, "run_all", through_a_pipe)
    _, *outcomes = run(["cluster", *SPLITS], ["gnn"])
    assert {row.source for network in seen.networks for row in network.rows} == {"lab"}
    assert not any(row.generation for network in seen.networks for row in network.rows)
    gpus = [{row.device.name for row in network.rows} for network in seen.networks]
    assert ["V100S-PCIe-32GB" in each for each in gpus] == [True, False]
    subsets = [set(score(outcome).dropna(subset="mape")["subset"]) for outcome in outcomes]
    assert {"all", "all:ran", "all:oom", "all:best-layout"} <= subsets[0] & subsets[1]
    assert {"all", "all:first-token", "all:memory"} <= subsets[2]

    monkeypatch.setattr(language, "with_schedule", None)
    again = run(SPLITS, ["gnn"])
    for first, second in zip(outcomes, again, strict=True):
        assert first.predicted("gnn").equals(second.predicted("gnn"))


@pytest.mark.parametrize("split", ["llm-model", "generation-model"])
def test_no_answer_changes_with_a_test_rows_measurements(seen, split):
    rows = toy_language()
    tested = language_runs(split, rows.of(split))[0]

    def slowed(row):
        return replace(row, **{name: 7 * ms for name in ("latency_ms", "token_ms") if (ms := getattr(row, name))})

    changed = [slowed(row) if index in tested.test else row for index, row in enumerate(rows.of(split))]
    other = (
        replace(rows, generation=changed)
        if changed[0].generation
        else LanguageRows(Corpus(changed, rows.training.graphs))
    )
    (before,), (after,) = run([split], []), run([split], [], other)
    assert {"gnn", "trees"} < set(before.answers)
    assert not np.allclose(before.predicted("gnn")["value"], after.predicted("gnn")["value"])
    for method, answers in before.answers.items():
        assert method == "power-limit" or np.isfinite(answers[tested.name]["latency_ms"]).all()
        np.testing.assert_equal(answers[tested.name], after.answers[method][tested.name], method)


def test_the_rule_of_thumb_needs_no_network():
    (outcome,) = run(["llm-source"], ["utilisation-40", "utilisation-fitted"], corpus=Corpus([], []))
    parameters = 2 * 256 * 64 + 2 * (7 * 64**2 + 2 * 64) + 64
    at_peak_ms = 6 * parameters * 2**16 * SEQ_LEN / (2 * 312e9)
    assert outcome.predicted("utilisation-40")["value"][0] == pytest.approx(at_peak_ms / 0.4)
    # The other source has the same runs, so its median utilisation puts as many above their times as below.
    ratios = (outcome.predicted("utilisation-fitted")["value"] / outcome.cases["value"]).dropna()
    assert (ratios > 1).sum() == (ratios < 1).sum()


def test_our_method_says_that_it_needs_rows_for_its_network():
    with pytest.raises(gpucast.GpucastError, match="to train the network on"):
        run(["llm-model"], ["gnn"], corpus=Corpus([], []))


def test_a_checkpoint_is_scored_on_a_users_training_and_generation_as_it_predicts(cli, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(training_row().recipe.config) | {"model_type": "llama"}))
    asked = {"mode": "train", "precision": "mixed-bf16", "gpus": 2, "tensor_parallel": 2, "global_batch": 2**16}
    step = gpucast.predict(f"hf:{config}", gpu="A100", seq_len=SEQ_LEN, batch=4, **asked)
    tokens = gpucast.predict_generation(f"hf:{config}", gpu="A100", prompt_tokens=16, output_tokens=8)
    measured = {"latency_ms": 2 * step.latency_ms, "peak_allocated_bytes": 4 * step.peak_allocated_bytes}
    rows = [
        training_row(micro_batch=4, tensor_parallel=2, **measured),
        training_row(status="oom", latency_ms=None),
        generation_row(token_ms=tokens.token_ms / 2, first_token_ms=5 * tokens.first_token_ms),
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(to_row(row)) + "\n" for row in rows))
    arguments = "--checkpoint", "packaged", "--data", tmp_path / "rows.jsonl", "--out", tmp_path / "out"
    code, out, error = cli("evaluate", *arguments, "--json")
    assert code == 0, error
    errors = {row["subset"]: row["mape"] for row in json.loads(out) if not row["subset"].startswith("all")}
    wanted = {
        "one": 50,
        "one:memory": 75,
        "one:ran": 0,
        "one:tight": 0,
        "one:oom": 100,
        "lab": 100,
        "lab:first-token": 80,
    }
    assert errors == pytest.approx(wanted, abs=0.1)
