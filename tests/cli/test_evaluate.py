import csv
import json
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
from toy_measurements import GPUS, WIDTHS, perceptron, toy_row

import gpucast
from gpucast.dataset.rows import to_row

SAMPLE = Path(__file__).parent.parent / "compat" / "results-v1"
MINE = """
def double(train, validation):
    print("chatter")
    return lambda test: 2 * (0.5 + 1.6 * test["compute_ms"]) * (1 + (test["gpus"] - 1) / 20)

def peek(train, validation):
    return lambda test: test["latency_ms"]

def short(train, validation):
    return lambda test: [1.0]

def nothing(train, validation):
    pass
"""


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(to_row(row)) + "\n" for row in rows))


def read_scores(folder):
    with (Path(folder) / "leaderboard.csv").open() as file:
        return {(row["split"], row["subset"], row["method"]): row for row in csv.DictReader(file)}


@pytest.fixture(autouse=True)
def workplace(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    rows = [toy_row(number, gpu) for number in range(len(WIDTHS) - 1) for gpu in GPUS[::2]]
    write_rows("runs.jsonl", [*rows, toy_row(2, "T4", 2), toy_row(2, "T4", 16)])
    Path("mine.py").write_text(MINE)


@pytest.fixture
def evaluate(cli):
    return lambda *arguments: cli("evaluate", "--data", "runs.jsonl", "workers=1", *arguments)


def test_a_partial_run_keeps_the_other_rows(evaluate):
    code, out, _ = evaluate("--split", "model", "--method", "gnn,flops,habitat", "--out", "mine", "epochs=1")
    assert code == 0
    assert "Cannot enter: habitat" in out
    first = read_scores("mine")
    assert ",".join(first["model", "all", "gnn"]) == (
        "split,subset,method,rows,mape,median_ape,within_10,kendall_tau,coverage_90,seeds,mape_spread"
    )
    assert float(first["model", "all", "flops"]["mape"]) < 0.1
    assert 0 <= float(first["model", "all", "gnn"]["coverage_90"]) <= 100

    assert evaluate("--split", "model,gpu", "--method", "roofline", "--out", "mine", "epochs=1")[0] == 0
    second = read_scores("mine")
    assert first.items() < second.items()
    assert {method for _, _, method in second.keys() - first.keys()} == {"roofline"}
    page = Path("mine/index.html").read_text()
    assert "The predictions of gnn" in page
    assert "Split: gpu" in page
    assert "image/svg" not in page


def test_seeds_are_averaged_and_the_quick_form_has_a_folder_of_its_own(evaluate):
    arguments = "--split", "model", "--method", "gnn", "--json", "epochs=1"
    alone = [json.loads(evaluate(*arguments, f"seed={seed}")[1])[0]["mape"] for seed in (0, 1)]
    both = json.loads(evaluate(*arguments, "--seeds", "2", "--quick")[1])[0]
    assert [both["seeds"], both["mape"]] == pytest.approx([2, statistics.mean(alone)], abs=0.011)
    assert both["mape_spread"] == pytest.approx(statistics.stdev(alone), abs=0.02) != 0
    assert sorted(" ± " in page.read_text().partition("<h2")[2] for page in Path("runs").glob("*/index.html")) == [
        0,
        0,
        1,
    ]


def test_version_1s_scores_on_unseen_gpus_are_kept_apart_from_todays(evaluate):
    Path("old").mkdir()
    Path("old/evaluation.json").write_text('{"version": 1, "settings": {"data": ["runs.jsonl"]}}')
    Path("old/leaderboard.csv").write_text((SAMPLE / "leaderboard.csv").read_text().replace("family,", "gpu,"))
    for _ in range(2):
        assert evaluate("--split", "gpu", "--method", "flops", "--out", "old")[0] == 0
    scores = read_scores("old")
    assert {method for split, _, method in scores if split == "gpu"} == {"flops"}
    assert [scores["gpu-v1", "all", method]["mape"] for method in ("gnn", "flops")] == ["1.0", "3.0"]


def test_version_2s_scores_are_kept_whole_beside_a_new_run(evaluate):
    stored = SAMPLE.with_name("results-v2")
    shutil.copytree(stored, "old")
    Path("old/evaluation.json").write_text('{"version": 2, "settings": {"data": ["runs.jsonl"]}}')
    assert evaluate("--split", "model", "--method", "flops", "--out", "old")[0] == 0
    assert read_scores(stored).items() < read_scores("old").items()
    assert Path("old/worst.csv").read_text() == (stored / "worst.csv").read_text()


def test_other_settings_never_touch_the_committed_figures(evaluate):
    shutil.copytree(SAMPLE, "results")
    arguments = "--split", "model", "--method", "roofline"
    code, _, err = evaluate(*arguments, "--out", "results")
    assert (code, "other settings" in err) == (2, True)
    assert evaluate(*arguments)[0] == evaluate(*arguments, "--salt", "a")[0] == 0
    assert len(list(Path("runs").glob("*/leaderboard.csv"))) == 2
    assert {p.name: p.read_bytes() for p in Path("results").iterdir()} == {
        p.name: p.read_bytes() for p in SAMPLE.iterdir()
    }


def test_a_users_method_is_scored_on_one_gpu_and_on_several(evaluate):
    code, out, err = evaluate("--split", "model,scale,neusight", "--method", "mine.py:double", "--json")
    errors = {(row["split"], row["subset"]): row["mape"] for row in json.loads(out)}
    assert code == 0
    assert "no rows for these splits: neusight" in err
    assert [errors["model", "lab"], errors["scale", "lab"], errors["scale", "lab-speedup"]] == [100, 50, 0]


def test_a_checkpoint_is_scored_as_it_predicts_and_names_stay_text(cli):
    rows = [replace(toy_row(3, "T4"), family="=<script>", source="<b>|") for _ in range(3)]
    module, example = perceptron(WIDTHS[3])
    predicted_ms = gpucast.predict(module, args=(example,), gpu="T4", mode="train", optimizer="sgd").latency_ms
    write_rows("slow.jsonl", [replace(row, latency_ms=2 * predicted_ms) for row in rows])
    code, out, _ = cli("evaluate", "--checkpoint", "packaged", "--data", "slow.jsonl", "--json", "--out", "scores")
    assert code == 0
    assert [(row["rows"], row["mape"]) for row in json.loads(out)] == [(3, pytest.approx(50, abs=0.1))] * 3
    page = Path("scores/index.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert ",'=<script>," in Path("scores/worst.csv").read_text()


def test_the_headline_comes_from_stored_results(cli):
    assert cli("evaluate", "--markdown", "--out", SAMPLE)[1].splitlines()[2:] == [
        "| Any model of a new family | 1.0% | 90% | 3.0% flops | family, all |"
    ]


def test_the_headline_shows_both_means_and_says_where_a_baseline_wins(cli):
    shutil.copytree(SAMPLE, "results")
    Path("results/leaderboard.csv").write_text(
        "split,subset,method,rows,mape,median_ape,within_10,kendall_tau,coverage_90\n"
        "neusight,all-rows,gnn,30,7,,,,\n"
        "neusight,all,gnn,30,8,,,,\n"
        "neusight,no-switch,gnn,20,9,,,,88\n"
        "cluster,all-speedup,gnn,1000,10,,,,\n"
        "cluster,all-speedup,ring,1000,12,,,,\n"
        "cluster,all-rows-speedup,gnn,1000,25,,,,\n"
        "cluster,all-rows-speedup,ring,1000,20,,,,\n"
    )
    assert cli("evaluate", "--markdown")[1].splitlines()[2:] == [
        "| NeuSight's transformers on new GPUs | 9.0% | 88% | - | neusight, no-switch |",
        "| Speed-up on a new cluster | 10.0% / 25.0% | - | 12.0% ring / 20.0% ring (wins) | cluster, all-speedup |",
    ]


def test_the_two_means_are_printed_together(evaluate):
    out = evaluate("--split", "scale", "--method", "mine.py:double")[1]
    assert [line.split()[0] for line in out.splitlines()[2:6]] == ["all", "all-rows", "all-speedup", "all-rows-speedup"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("evaluation.json", '{"version": 3, "settings": {}}', "Upgrade gpucast"),
        ("evaluation.json", '{"version": 1}', "damaged"),
        ("leaderboard.csv", "split,rows\nmodel,many\n", "damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_before_any_work(cli, name, text, cause):
    shutil.copytree(SAMPLE, "results")
    Path("results", name).write_text(text)
    code, _, err = cli("evaluate")
    assert (code, cause in err, Path("results", name).read_text()) == (2, True, text)


def test_someone_elses_page_is_not_overwritten(evaluate):
    Path("index.html").write_text("mine")
    assert evaluate("--out", ".")[0] == 2
    assert Path("index.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--split models", "Unknown split 'models'"),
        ("--method tree", "Unknown method 'tree'"),
        ("--split neusight", "no rows"),
        ("--checkpoint packaged --salt a", "--checkpoint needs --data"),
        ("--seeds 0", "--seeds must be a whole number"),
        ("--markdown", "Run an evaluation first"),
        ("--out mine.py", "is a file"),
        ("--method yours.py:double", "There is no file yours.py"),
        ("--method mine.py:doble", "Did you mean double"),
        ("--method mine.py:peek", "KeyError"),
        ("--method mine.py:short", "for each of its"),
        ("--method mine.py:nothing", "must return a function"),
    ],
)
def test_bad_input_gets_one_message(evaluate, arguments, cause):
    code, out, err = evaluate(*arguments.split())
    assert (code, out) == (2, "")
    assert cause in err
    assert not Path("runs").exists()
