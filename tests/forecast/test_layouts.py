import csv
import json

import pytest
import torch
from torch import nn

import gpucast

QUESTION = {"gpu": "L4", "gpus": 4, "global_batch": 16}
LAYOUT = ["tensor_parallel", "pipeline_parallel", "sequence_parallel", "strategy", "recompute", "batch"]


def test_no_layout_of_a_full_sweep_is_faster_and_each_row_is_what_predict_gives(llama):
    found = gpucast.layouts(llama, **QUESTION)
    assert found["fits"].all()
    assert found["latency_ms"].is_monotonic_increasing
    assert not found.duplicated([*LAYOUT, "virtual_stages"]).any()
    assert set(found["virtual_stages"]) > {1}
    found = found[found["virtual_stages"] == 1].reset_index()
    assert set(found["batch"] * found["accumulate"] * found["data_parallel"]) == {16}
    assert set(found["tensor_parallel"] * found["pipeline_parallel"] * found["data_parallel"]) == {4}

    step = QUESTION | {"mode": "train", "precision": "mixed-bf16"}
    axes = [1, 2, 4], [1, 2, 4], [False, True], ["ddp", "zero1", "zero2", "fsdp"], ["none", "full"], [1, 2, 4, 8, 16]
    every = gpucast.sweep(llama, **step, **dict(zip(LAYOUT, axes, strict=True)))
    assert 0 < every["fits"].sum() < every["error"].isna().sum()
    assert found["latency_ms"][0] == pytest.approx(every[every["fits"] & ~every["tight"]]["latency_ms"].min(), rel=1e-4)
    for row in found[::10].to_dict("records"):
        alone = gpucast.predict(llama, **step, **{name: row[name] for name in LAYOUT})
        assert (alone.latency_ms, alone.fits) == (pytest.approx(row["latency_ms"], rel=1e-4), True)


def test_a_keyword_narrows_the_search_or_holds_for_every_layout(llama):
    found = gpucast.layouts(llama, **QUESTION, tensor_parallel=[2, 4], recompute="full", fused_kernels=True, tokens=1e9)
    assert (set(found["tensor_parallel"]), set(found["recompute"])) == ({2, 4}, {"full"})
    assert all(settings["fused_kernels"] for settings in found["settings"])
    assert list(found["epoch_s"]) == pytest.approx(list(1e9 / found["tokens_per_s"]), rel=1e-3)


def test_a_module_without_blocks_gets_the_layouts_that_it_can_run():
    with torch.device("meta"):
        found = gpucast.layouts(nn.Linear(64, 64), args=(torch.empty(2, 64),), gpu="V100", gpus=2)
    assert (set(found["pipeline_parallel"]), set(found["recompute"])) == ({1}, {"none"})
    assert set(found["precision"]) == {"mixed-fp16"}
    assert "global batch of 16" in found.attrs["warnings"][0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu": "RTX 3070", "gpus": 1}, "No layout fits. The smallest, with .* It fits with .*gpus 8"),
        ({"tensor_parallel": 3, "gpus": 6}, "No layout can run.*heads"),
        ({"batch": 3}, "No layout can run.*multiple of"),
        ({"accumulate": 2}, "leave it out"),
        ({"strategy": "zero"}, "Unknown strategy"),
        ({"batch": "max"}, "batch must be"),
        ({"gpus": [4, 0]}, "gpus must be"),
        ({"gpus": range(1, 300)}, "299 clusters"),
        ({"deadline_hours": 0.001, "tokens": "1B"}, "the quickest run.*deadline_hours is 0.001"),
        ({"global_batch": 0}, "global_batch must be"),
        ({"bach": 1}, "Did you mean batch"),
    ],
)
def test_it_says_why_there_is_no_layout(llama, options, cause):
    with pytest.raises(gpucast.GpucastError, match=cause):
        gpucast.layouts(llama, **QUESTION | options)


def test_several_clusters_are_ranked_by_cost_within_a_deadline(llama, cli):
    prices, job = (
        {"L4": 0.1, "H100": 30},
        {"global_batch": 16, "tokens": "1B", "strategy": "fsdp", "pipeline_parallel": 1},
    )
    found = gpucast.layouts(llama, gpu=list(prices), gpus=[1, 2, 4], prices=prices, **job)
    alone = gpucast.layouts(llama, gpu="H100", gpus=4, **job)
    assert found["cost_per_epoch"].is_monotonic_increasing and found["gpu"][0] == "L4"
    assert list(found.query("gpu == 'H100-SXM' and gpus == 4")["latency_ms"]) == pytest.approx(
        list(alone["latency_ms"])
    )
    hours = 1.01 * alone["epoch_s"][0] / 3600
    in_time = gpucast.layouts(llama, gpu=list(prices), gpus=[1, 2, 4], prices=prices, deadline_hours=hours, **job)
    assert set(zip(in_time["gpu"], in_time["gpus"], strict=True)) == {("H100-SXM", 4)}
    code, out, _ = cli(
        "layouts", llama, "--gpu", "l4,h100", "--gpus", "2,4", "--strategy", "fsdp", "--pipeline-parallel", 1
    )
    assert (
        code == 0 and "--gpu h100 --gpus 4" in out and len([line for line in out.splitlines() if " fsdp " in line]) == 5
    )


def test_the_command_prints_a_command_for_the_best_and_writes_files(cli, llama, tmp_path):
    flags = "--gpu g6.12xlarge --gpus 4 --global-batch 16 --pipeline-parallel 1,2 --strategy zero1 --top 3"
    code, out, _ = cli(
        "layouts", llama, *flags.split(), "--out", tmp_path / "rows.csv", "--plot", tmp_path / "layouts.svg"
    )
    assert code == 0
    assert "LlamaForCausalLM, 4,096 tokens per sample" in out
    assert "one node, link pcie4" in out
    best = next(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    again = json.loads(cli(*out.partition("  gpucast ")[2].splitlines()[0].split(), "--json")[1])
    assert again["latency_ms"] == pytest.approx(float(best["latency_ms"]), rel=1e-4)
    assert "The fastest 3 of" in (tmp_path / "layouts.svg").read_text()
