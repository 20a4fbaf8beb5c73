import csv
import gc
import json
import random
import weakref
from dataclasses import asdict

import pytest
import torch
from torch import nn

import gpucast
from gpucast.forecast import traced_model as subject
from gpucast.forecast.choice import StepChoice
from gpucast.graph.backend import BACKENDS

X = torch.zeros(32, 64)


def perceptron(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def test_each_row_is_what_predict_gives():
    lists = {"gpu": ["L4", "H100"], "batch": [16, 64], "gpus": [1, 16], "strategy": ["ddp", "dp", "fsdp", "pipeline"]}
    table = gpucast.sweep("resnet50", mode="train", **lists)
    assert len(table) == 32
    for row in table.to_dict("records"):
        expected = asdict(gpucast.predict("resnet50", mode="train", **{name: row[name] for name in lists}))
        for name in ("latency_ms", "latency_range_ms", "samples_per_s", "peak_device_bytes", "scaling_efficiency"):
            assert row[name] == pytest.approx(expected[name], rel=1e-4)
        assert row["warnings"] == expected["warnings"]


def test_a_model_is_captured_once_for_each_precision(monkeypatch):
    captures, build_graph = [], subject.build_graph
    monkeypatch.setattr(subject, "build_graph", lambda *a, **k: captures.append(a) or build_graph(*a, **k))
    table = gpucast.sweep(["resnet18", "resnet1800"], gpu="all", batch=[1, 8], precision=["fp32", "amp-fp16"])
    assert table["gpu"].nunique() > 50
    assert sum(recipe.model == "resnet18" for recipe, _ in captures) == 2
    assert len(captures) <= 2 + 2 * 2 * len(BACKENDS)  # what fails is tried for each batch and back end


def test_max_is_the_largest_batch_that_is_not_tight():
    for row in gpucast.sweep("resnet18", gpu=["t4", "a100"], batch="max", mode="train").itertuples():
        assert row.fits and not row.tight
        assert gpucast.predict("resnet18", gpu=row.gpu, batch=row.batch + 1, mode="train").tight


def test_what_fails_is_a_row_with_its_reason():
    table = gpucast.sweep(["no_such_model", "resnet18"], gpu=["l4", "a100"], gpus=2, link="nvlink", fits=True)
    reasons = {(row.model, row.gpu[:4]): row.error for row in table[table["error"].notna()].itertuples()}
    assert "Unknown model" in reasons.pop(("no_such_model", "L4")) == reasons.pop(("no_such_model", "A100"))
    assert "no NVLink" in reasons.pop(("resnet18", "L4"))
    assert not reasons
    assert table["latency_ms"].notna().sum() == 1


def test_filters():
    question = {"gpu": ["t4", "h100"], "batch": [1, 256, 2**17], "samples": 10**7}
    every = gpucast.sweep("resnet18", **question)
    limit_ms, limit_s = every["latency_ms"].median(), every["epoch_s"].median()
    for wish, kept in (
        ({"fits": True}, every["fits"]),
        ({"max_latency_ms": limit_ms}, every["latency_ms"] <= limit_ms),
        ({"deadline_hours": limit_s / 3600}, every["epoch_s"] <= limit_s),
    ):
        assert 0 < kept.sum() < len(every)
        assert list(gpucast.sweep("resnet18", **question, **wish)["latency_ms"]) == list(every[kept]["latency_ms"])


def test_costs_and_their_ranking():
    prices = {"t4": 0.5, "h100": 50.0}
    table = gpucast.sweep("resnet18", gpu=["h100", "l4", "t4"], batch=256, gpus=2, prices=prices, samples=512_000)
    assert list(table["gpu"]) == ["T4", "H100-SXM", "L4"]
    t4 = table.iloc[0]
    assert t4["cost_per_epoch"] == pytest.approx(1000 * t4["latency_ms"] / 3_600_000 * 2 * 0.5)
    assert t4["cost_per_million_samples"] == pytest.approx(t4["cost_per_epoch"] / 0.512)
    assert list(table["pareto"]) == [True, True, False]
    assert "no price" in table.iloc[2]["warnings"][-1]
    by_speed = gpucast.sweep("resnet18", gpu=["t4", "h100", "l4"], batch=256, rank="throughput")
    assert list(by_speed["gpu"]) == ["H100-SXM", "L4", "T4"]


@pytest.mark.parametrize("seed", range(20))
def test_the_front_is_what_nothing_beats(seed):
    draw = random.Random(seed).randint
    shared = {"error": None, "mode": "infer", "gpus": 1, "price_per_hour": None, "pareto": False}
    rows = [shared | {"samples_per_s": draw(1, 6), "latency_ms": draw(1, 6), "fits": draw(0, 4)} for _ in range(15)]
    points = {(row["samples_per_s"], -row["latency_ms"]) for row in rows if row["fits"]}
    for row in StepChoice().ordered(rows, has_prices=False):
        own = row["samples_per_s"], -row["latency_ms"]
        beaten = any(rate >= own[0] and quick >= own[1] for rate, quick in points - {own})
        assert row["pareto"] == (bool(row["fits"]) and not beaten)


def test_a_search_lets_each_module_go():
    alive = []

    def candidates():
        for width in range(1, 9):
            gc.collect()
            assert sum(earlier() is not None for earlier in alive) <= 1
            module = perceptron(width)
            alive.append(weakref.ref(module))
            yield module

    table = gpucast.sweep(candidates(), args=(X,), gpu="l4")
    assert list(table["flops"]) == [2 * 32 * 74 * width for width in range(1, 9)]
    named = gpucast.sweep({"good": perceptron(4), "bad": nn.Linear(3, 3)}, args=(X,), gpu="l4")
    assert list(named[named["error"].notna()]["model"]) == ["bad"]


def test_the_command_scales_writes_and_plots(cli, tmp_path):
    arguments = "sweep resnet18 --gpu a100 --gpus 1,8,128 --mode train --batch 32 --network ethernet-10g"
    code, out, _ = cli(*arguments.split(), "--plot", tmp_path / "p.png", "--out", tmp_path / "rows.json")
    assert code == 0
    for text in ("samples/s", "of linear", "exposed ms", "beyond the 64"):
        assert text in out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    efficiencies = [row["scaling_efficiency"] for row in json.loads((tmp_path / "rows.json").read_text())]
    assert 1 == efficiencies[0] > efficiencies[1] > efficiencies[2]


@pytest.mark.parametrize("more", ["", "--batch 1,8", "--prices prices.csv", "--global-batch 64 --gpus 1,2"])
def test_each_kind_of_plot_names_its_gpus(cli, tmp_path, monkeypatch, more):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prices.csv").write_text("gpu,price\nt4,1\nl4,2\n")
    assert cli("sweep", "resnet18", "--gpu", "t4,l4", "--plot", "p.svg", *more.split())[0] == 0
    assert "<!-- L4 -->" in (tmp_path / "p.svg").read_text()


def test_the_plot_names_what_it_leaves_out(cli, tmp_path):
    (tmp_path / "prices.csv").write_text("gpu,price\nt4,1\n")
    flags = "--gpu t4,l4 --batch 8,65536 --prices", tmp_path / "prices.csv", "--plot", tmp_path / "p.svg"
    assert cli("sweep", "resnet18", *flags[0].split(), *flags[1:])[0] == 0
    assert "L4, for lack of a price; 2 of the rows, for lack of memory" in (tmp_path / "p.svg").read_text()


def test_text_in_csv_is_no_formula(cli):
    rows = list(csv.DictReader(cli("sweep", "resnet18", "=HYPERLINK(1)", "--gpu", "t4", "--csv")[1].splitlines()))
    assert [row["model"] for row in rows] == ["resnet18", "'=HYPERLINK(1)"]
    assert float(rows[0]["latency_low_ms"]) < float(rows[0]["latency_ms"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("resnet1800 --gpu t4", "Unknown model"),
        ("resnet18 --gpu t4,h10", "H100"),
        ("resnet18 --gpu t4 --batch 1,0", "batch must be"),
        ("resnet18 --gpu t4 --gpus 1,two", "gpus must be"),
        ("resnet18 --gpu t4 --precision fp32,half", "amp-fp16"),
        ("resnet18 --gpu t4 --link pcie,nvlnk", "nvlink"),
        ("resnet18 --gpu t4 --rank cost", "needs prices"),
        ("resnet18 --gpu t4 --deadline-hours 1", "needs samples"),
        ("resnet18 --gpu t4 --plot x.txt", ".png"),
    ],
)
def test_bad_input_gets_one_message(cli, arguments, cause):
    code, out, error = cli("sweep", *arguments.split())
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert cause in error


def test_a_misspelt_keyword_and_too_many_points_are_refused():
    with pytest.raises(gpucast.GpucastError, match="Did you mean batch"):
        gpucast.sweep("resnet18", gpu="t4", batches=[1])
    with pytest.raises(gpucast.GpucastError, match="limit"):
        gpucast.sweep("resnet18", gpu="t4", batch=range(1, 10**12))


@pytest.mark.parametrize("axis", [{"model": ["resnet18"] * 500}, {"size": range(1, 501)}, {"seq_len": range(1, 501)}])
def test_the_limit_counts_every_axis(axis):
    with pytest.raises(gpucast.GpucastError, match="250,000 points"):
        gpucast.sweep(**{"model": "resnet18", "gpu": "t4", "batch": range(1, 501)} | axis)
