import csv
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builtin_rows import QUICK, write_builtin_rows
from toy_measurements import toy_row

from gpucast.dataset.load import load_measurements
from gpucast.dataset.rows import rows_text
from gpucast.gnn.config import Config
from gpucast.gnn.setting import Setting
from gpucast.predictor.checkpoint import INDEX, load_checkpoint
from gpucast.predictor.intervals import ranges
from gpucast.training.corpus import build_corpus
from gpucast.training.sampling import row_weights
from gpucast.training.scoring import answer_rows
from gpucast.training.tracking import run_name

TRAIN = Path(__file__).parents[2] / "train.py"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_builtin_rows(tmp_path_factory.mktemp("data") / "rows.jsonl")


def digest(folder):
    return json.loads((folder / INDEX).read_text())["weights_sha256"]


def logged(folder):
    return [
        row for path in sorted(folder.rglob("metrics.csv")) for row in csv.DictReader(path.read_text().splitlines())
    ]


def test_training_learns_and_logs_to_csv_and_offline_wandb(cli, data, tmp_path):
    code, out, _ = cli("train", "--data", data, "--out", tmp_path, *QUICK, "epochs=10", "--wandb=offline")
    assert code == 0
    assert f"--checkpoint {tmp_path}" in out
    losses = [float(row["train_loss"]) for row in logged(tmp_path)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2
    (record,) = tmp_path.rglob("offline-run-*/*.wandb")
    for part in ("train", "validation"):
        assert f"{part}_mape_by_source/builtin".encode() in record.read_bytes()
        assert list(record.parent.rglob(f"{part}_predicted_against_measured*.png"))
    corpus = build_corpus(load_measurements([str(data)]))
    (kept,) = tmp_path.glob("training-*.jsonl")
    assert load_measurements([str(kept)]) == corpus.rows
    step_ms = answer_rows(load_checkpoint(tmp_path), corpus).step_ms
    assert np.median(np.abs(step_ms / corpus.latency_ms - 1)) < 0.25


def test_a_runs_name_shows_its_settings_and_differs_between_folders():
    config = Config(width=32, data=("/data/runs.jsonl",), workers=1)
    names = [run_name(config, Path(root, "default/member-0")) for root in ("/a", "/b")]
    assert [name[:-7] for name in names] == ["default/member-0 data=runs.jsonl width=32"] * 2
    assert names[0] != names[1]


def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(cli, data, tmp_path):
    settings = ["--data", str(data), *QUICK, "epochs=12"]
    broken = tmp_path / "broken"
    dies_once_saved = (
        "import os, lightning; from gpucast.cli.main import main; save = lightning.Trainer.save_checkpoint;"
        "lightning.Trainer.save_checkpoint = lambda *a, **k: (save(*a, **k), os._exit(9)); main()"
    )
    assert subprocess.run([sys.executable, "-c", dies_once_saved, "train", *settings, "--out", broken]).returncode == 9
    assert not (broken / INDEX).exists()
    assert cli("train", *settings, "--out", broken)[0] == 0
    assert Counter(row["epoch"] for row in logged(broken))["0"] == 1
    assert cli("train", *settings, "--out", tmp_path / "whole")[0] == 0
    assert digest(broken) == digest(tmp_path / "whole")

    code, _, error = cli("train", *settings, "seed=1", "--out", broken)
    assert code == 2
    assert "other settings" in error


@pytest.mark.parametrize(
    "tear", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:2000] + bytes(4096) + b[6096:]]
)
def test_a_torn_state_is_named_and_passed_over(cli, data, tmp_path, caplog, tear):
    command = ("train", "--data", data, *QUICK, "epochs=1", "--out", tmp_path)
    assert cli(*command)[0] == 0
    whole, state = digest(tmp_path), next(tmp_path.rglob("state.ckpt"))
    state.write_bytes(tear(state.read_bytes()))
    (tmp_path / INDEX).unlink()
    assert cli(*command)[0] == 0
    assert f"{state} is damaged" in caplog.text
    assert digest(tmp_path) == whole


def test_the_state_is_renamed_into_place_from_its_own_folder(cli, data, tmp_path, monkeypatch):
    renamed, replace_file = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda self, to: renamed.append((self, to)) or replace_file(self, to))
    assert cli("train", "--data", data, *QUICK, "epochs=2", "--out", tmp_path)[0] == 0
    assert [draft.parent == to.parent for draft, to in renamed if to.name == "state.ckpt"] == [True, True]


def test_a_grid_runs_each_seed_and_compares_the_settings(cli, data, tmp_path):
    grid = tmp_path / "grid.toml"
    grid.write_text("[grid]\nseed = [0, 1]\nlearning_rate = [0.01, 1e-7]\n")
    assert cli("train", "--config", grid, "--data", data, "--out", tmp_path / "out", *QUICK, "epochs=3")[0] == 0
    rows = list(csv.DictReader((tmp_path / "out/comparison.csv").read_text().splitlines()))
    assert [(row["setting"], row["seeds"]) for row in rows] == [
        ("learning_rate=0.01", "2"),
        ("learning_rate=1e-07", "2"),
    ]
    assert len({digest(path.parent) for path in tmp_path.rglob(INDEX)}) == 4


def test_two_processes_train_one_network_under_ddp(data, tmp_path):
    command = [sys.executable, TRAIN, "--data", data, "--out", tmp_path, *QUICK, "epochs=6", "devices=2"]
    subprocess.run(command, check=True)
    losses = [float(row["train_loss"]) for row in logged(tmp_path)]
    assert losses[-1] < losses[0]
    # This layer starts at zero, so the processes' weights came back.
    assert load_checkpoint(tmp_path).ensemble.members[0].weights["out.weight"].any()


def test_a_small_source_is_not_drowned():
    sizes = {"large": 10_000, "small": 100}
    cases = [(source, "infer", "T4", f"model{number}", "fp32") for source in sizes for number in range(sizes[source])]
    weights = row_weights(cases, 0.5)
    assert weights[:10_000].sum() / weights[10_000:].sum() == pytest.approx(10)


def test_rows_left_out_are_counted_with_their_reasons(data):
    row = next(row for row in load_measurements([str(data)]) if "resnet18" in row.recipe.model)
    rows = [
        replace(row, parameters=11_690_000),
        replace(row, parameters=12_000_000),
        replace(row, status="oom", latency_ms=None),
        replace(row, recipe=replace(row.recipe, model="timm:no_such_model")),
    ]
    corpus = build_corpus(rows)
    assert corpus.rows == rows[:1]
    for cause in ("parameter count", "oom", "no_such_model"):
        assert sum(cause in line for line in corpus.left_out_lines()) == 1


def test_seconds_in_a_milliseconds_column_are_refused(cli, tmp_path):
    path = tmp_path / "times.csv"
    path.write_text("model,gpu,batch,precision,latency_ms\nresnet50,t4,512,fp32,1.45\n")
    code, _, error = cli("train", "--data", path, "--out", tmp_path / "out")
    assert code == 2
    assert "seconds" in error


def test_repeats_count_as_their_root_and_each_gpu_of_a_source_counts_apart():
    row, on_another = (("timm", "infer", gpu, "resnet50", "fp32") for gpu in ("T4", "L4"))
    weights = row_weights([row] * 16 + [on_another], 1.0)
    assert weights[:16].sum() / weights[16] == pytest.approx(4)
    assert row_weights([row] * 16 + [on_another], 0.0)[:16].sum() == pytest.approx(17 / 2)


def test_a_users_interval_is_as_wide_as_the_errors_on_unseen_sources(cli, tmp_path):
    rows = [
        replace(row, source=source, latency_ms=factor * row.latency_ms)
        for source, factor in (("quick", 1), ("slow", 4))
        for row in (toy_row(number, "T4") for number in range(5, 11))
    ]
    path = tmp_path / "rows.jsonl"
    path.write_bytes(rows_text(rows))
    settings = [each for each in QUICK if each != "refit=false"]
    code, _, error = cli("train", "--data", path, "--out", tmp_path / "out", *settings, "epochs=1")
    assert code == 0, error
    predictor = load_checkpoint(tmp_path / "out")
    asked = predictor.uncertainty(Setting(rows[0].device, rows[0].workload), host_share=0)
    ((low, high),) = ranges(predictor.intervals, np.ones(1), [asked])
    # A network that saw one of the two sources is about four times off on the other.
    assert 1 / low == pytest.approx(high) and 3 < high < 6
