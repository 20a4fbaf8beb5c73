import json
import math
from dataclasses import replace

import pandas as pd
import pytest
import torch
from builtin_rows import write_builtin_rows
from pages import ROOT
from torch import nn
from torch_geometric.loader import DataLoader
from toy_measurements import GPUS, WIDTHS, toy_corpus, toy_row

import gpucast
from gpucast.dataset.rows import rows_text


def column(data, name):
    return data.x[:, data.node_columns.index(name)]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        x = x.relu()
        return x + self.second(self.first(x))


@pytest.fixture
def toy_file(tmp_path):
    rows = [row for row in toy_corpus().rows if row.workload.gpus == 1]
    path = tmp_path / "toy.jsonl"
    path.write_bytes(rows_text(replace(row, energy_j=row.device.tdp_w * row.latency_ms / 2000) for row in rows))
    return path


def test_a_module_becomes_its_operators_and_their_dataflow():
    data = gpucast.to_pyg(Residual(), args=(torch.zeros(4, 8),), gpu="T4")
    assert data.validate()
    assert data.x.shape == (4, len(data.node_columns))
    assert column(data, "kind_matmul").tolist() == [0, 1, 1, 0]
    assert sorted(data.edge_index.T.tolist()) == [[0, 1], [0, 3], [1, 2], [2, 3]]
    assert column(data, "log1p_flops_per_sample")[1].item() == pytest.approx(math.log1p(2 * 8 * 16))
    hardware = dict(zip(data.hardware_columns, data.hardware[0].tolist(), strict=True))
    workload = dict(zip(data.workload_columns, data.workload[0].tolist(), strict=True))
    assert (hardware["log1p_tdp_w"], workload["log1p_batch"]) == pytest.approx((math.log(71), math.log(5)))
    assert (workload["precision_fp32"], workload["mode_train"], data.y) == (1, 0, None)


def test_merging_keeps_every_node_and_every_kind_of_edge():
    whole, merged = (gpucast.to_pyg("resnet18", gpu="A100", mode="train", merge=merge) for merge in (False, True))
    assert merged.num_nodes < whole.num_nodes == merged.repeats.sum()
    torch.testing.assert_close(merged.repeats @ merged.x, whole.x.sum(0), rtol=1e-4, atol=1e-3)
    pairs = [set(map(tuple, data.op[data.edge_index].T.tolist())) for data in (whole, merged)]
    assert pairs[0] == pairs[1]


def test_a_dataset_batches_its_measurements_and_shares_their_graphs(toy_file, capsys):
    dataset = gpucast.LatencyDataset(data=toy_file)
    assert "Capturing models" in capsys.readouterr().err
    assert len(dataset) == len(dataset.table) == len(WIDTHS) * len(GPUS)
    assert dataset[0].x is dataset[1].x
    assert not torch.equal(dataset[0].hardware, dataset[1].hardware)
    batch = next(iter(DataLoader(dataset[4:], batch_size=3)))
    assert batch.y.tolist() == pytest.approx([toy_row(1, gpu).latency_ms for gpu in GPUS[:3]])
    assert batch.gpu == list(GPUS[:3]) == dataset[4:].table["gpu"][:3].tolist()
    assert batch.workload.shape == (3, len(batch.workload_columns))
    assert batch.energy_j[0].item() == pytest.approx(35 * batch.y[0].item() / 1000)


def test_its_folds_are_the_leaderboards(toy_file):
    dataset = gpucast.LatencyDataset(data=toy_file, transform=lambda data: data.update({"seen": True}), log=False)
    folds = dataset.split("gpu")
    assert [set(fold.test.table["gpu"]) for fold in folds] == [{"T4", "RTX-A6000", "V100S-PCIe-32GB"}, {GPUS[2]}]
    for train, validation, test in [*folds, *dataset.split("family")]:
        keys = [set(zip(part.table["gpu"], part.table["graph_id"], strict=True)) for part in (train, validation, test)]
        assert not keys[2] & (keys[0] | keys[1])
        assert test[0].seen and test[0].y > 0
    with pytest.raises(gpucast.GpucastError, match="Only a whole dataset"):
        dataset[:8].split("gpu")
    with pytest.raises(gpucast.GpucastError, match="split"):
        dataset.split("kernel")


def test_a_root_keeps_the_graphs_for_the_next_time(tmp_path, monkeypatch):
    rows = write_builtin_rows(tmp_path / "rows.jsonl", ["resnet10t"])
    first = gpucast.LatencyDataset(tmp_path / "root", rows, log=False)
    monkeypatch.setattr("gpucast.training.corpus.build_graph", None)
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "another"))
    again = gpucast.LatencyDataset(tmp_path / "root", rows, log=False)
    assert torch.equal(first[0].edge_index, again[0].edge_index)


def test_a_method_that_takes_datasets_sees_no_test_measurement(toy_file, tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "import gpucast\n"
        "def fit(train: gpucast.LatencyDataset, validation):\n"
        "    assert train[0].y > 0\n"
        "    def predict(test):\n"
        "        assert test[0].y is None and 'energy_j' not in test[0] and 'energy_j' not in test.table\n"
        "        return {'latency_ms': [1.0] * len(test), 'energy_j': [0.1] * len(test)}\n"
        "    return predict\n"
    )
    method = f"{tmp_path / 'mine.py'}:fit"
    code, out, error = cli(
        *("evaluate", "--split", "family", "--data", toy_file, "--method", method, "--out", tmp_path / "out", "--json")
    )
    assert code == 0, error
    scores = {row["subset"]: row["mape"] for row in json.loads(out)}
    rows = pd.read_json(toy_file, lines=True)
    assert scores["lab"] == pytest.approx(100 * (1 / rows["latency_ms"] - 1).abs().mean(), abs=0.01)
    assert scores["lab:energy"] == pytest.approx(100 * (0.1 / rows["energy_j"] - 1).abs().mean(), abs=0.01)


def test_energy_is_scored_beside_the_power_limit_and_trees(toy_file, tmp_path, cli, seen):
    methods = "--method", "gnn,trees,power-limit", "--out", tmp_path / "out", "--json", "workers=1"
    code, out, error = cli("evaluate", "--split", "family", "--data", toy_file, *methods)
    assert code == 0, error
    scores = pd.DataFrame(json.loads(out)).dropna(subset="mape").groupby("subset")["method"].agg(set)
    assert (scores["all"], scores["all:energy"]) == ({"gnn", "trees"}, {"gnn", "trees", "power-limit"})


def test_the_example_trains_and_enters_the_leaderboard(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, rows = ROOT / "docs/examples/my_gnn.py", write_builtin_rows(tmp_path / "builtin.jsonl")
    assert len(example.read_text().splitlines()) <= 40
    code, out, error = cli(
        "evaluate", "--split", "model", "--data", rows, "--method", f"{example}:fit,roofline", "--json"
    )
    assert code == 0, error
    scores = {row["method"]: row["mape"] for row in json.loads(out) if row["subset"] == "all"}
    assert scores["my_gnn.py:fit"] < scores["roofline"]
