"""An answer says what it assumed, and gives a language model's rates, budgets and costs."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import gpucast
from gpucast.forecast.request import Feed, layer_names
from gpucast.predictor.checkpoint import load_checkpoint, save_checkpoint

with torch.device("meta"):
    MODULE = {"model": nn.Sequential(nn.Linear(2048, 8192), nn.Linear(8192, 2048)), "args": (torch.empty(512, 2048),)}
TRAINING = MODULE | {"mode": "train", "precision": "bf16"}


def test_the_usual_node_is_assumed_and_named(cli):
    assumed = gpucast.predict(**TRAINING, gpu="H100", gpus=16)
    assert (assumed.gpus_per_node, assumed.link, assumed.network) == (8, "nvlink", "infiniband-3200g")
    assert assumed == gpucast.predict(**TRAINING, gpu="H100", gpus=16, network="infiniband-3200g")
    assert assumed.latency_ms < gpucast.predict(**TRAINING, gpu="H100", gpus=16, network="infiniband-100g").latency_ms
    assert "ddp on 2 nodes of 8 GPUs, link nvlink, network infiniband-3200g" in str(assumed)
    assert gpucast.predict(**TRAINING, gpu="H100", gpus=8).network is None


def test_a_sweep_gives_each_gpu_its_own_node():
    table = gpucast.sweep(**TRAINING, gpu=["H100", "p5.48xlarge", "GH200", "MI300X"], gpus=16)
    assert list(table["network"]) == ["infiniband-3200g", "efa-3200g", "infiniband-800g", "roce-3200g"]
    assert list(table["gpus_per_node"]) == [8, 8, 4, 8]
    assert list(table["link"]) == ["nvlink"] * 3 + ["infinity-fabric"]


def test_an_instance_is_paid_for_whole(tmp_path):
    (tmp_path / "prices.csv").write_text("gpu,price_per_hour,gpus\np5.48xlarge,55,8\nH100,3,1\n")
    question = TRAINING | {"gpus": 12, "samples": 10**6, "prices": tmp_path / "prices.csv"}
    rented = gpucast.predict(**question, gpu="p5.48xlarge")
    assert rented.cost_per_epoch == pytest.approx(2 * 55 * rented.epoch_s / 3600)
    assert any("4 of the 8 GPUs of a p5.48xlarge" in warning for warning in rented.warnings)
    assert gpucast.predict(**question, gpu="a3-highgpu-8g").price_per_hour == 36


def test_a_batch_with_a_global_batch_is_the_micro_batch():
    question = TRAINING | {"gpu": "A100", "gpus": 4, "batch": 8}
    assert gpucast.predict(**question, global_batch=96) == gpucast.predict(**question, accumulate=3)
    with pytest.raises(gpucast.GpucastError, match="multiple of 32"):
        gpucast.predict(**question, global_batch=100)
    with pytest.raises(gpucast.GpucastError, match="leave accumulate out"):
        gpucast.predict(**question, global_batch=96, accumulate=2)


def test_the_largest_micro_batch_divides_the_global_batch():
    [row] = gpucast.sweep(**TRAINING, gpu="T4", batch="max", global_batch=3 * 2**20).itertuples()
    assert (row.fits, row.samples_per_step) == (True, 3 * 2**20)
    assert row.batch <= row.max_safe_batch < 1.5 * row.batch


def test_a_sweep_passes_over_degrees_that_do_not_divide_the_gpus():
    table = gpucast.sweep(**TRAINING, gpu="A100", gpus=[2, 3], pipeline_parallel=[1, 2])
    assert list(table["error"].notna()) == [False, False, False, True]
    assert "multiple of 2" in table["error"][3]


@pytest.mark.parametrize("typed", ["q_proj,v_proj", "v_proj, q_proj", ["q_proj", "v_proj"], ("v_proj,q_proj",)])
def test_lora_targets_have_one_form(typed):
    assert layer_names(typed) == ("q_proj", "v_proj")


@pytest.mark.parametrize(("typed", "count"), [("300B", 300 * 10**9), ("1.4t", 14 * 10**11), (15e12, 15 * 10**12)])
def test_a_budget_is_read_as_people_write_it(typed, count):
    assert Feed(tokens=typed).tokens == count


def test_a_budget_of_tokens_needs_a_model_that_takes_them():
    with pytest.raises(gpucast.GpucastError, match="give samples"):
        gpucast.predict(**MODULE, gpu="A100", tokens="1B")


def test_utilisation_is_the_needed_arithmetic_over_the_dense_peak():
    forward = 2 * 512 * 2 * 2048 * 8192
    inferring = gpucast.predict(**MODULE, gpu="A100", precision="bf16")
    assert inferring.mfu == pytest.approx(forward / (inferring.latency_ms / 1000) / 312e12)
    # The input needs no gradient, which spares the first layer one of its two backward products.
    training = gpucast.predict(**TRAINING, gpu="A100", gpus=2, accumulate=4)
    assert training.mfu == pytest.approx(4 * 2.5 * forward / (training.latency_ms / 1000) / 312e12)


def test_a_result_shows_its_summary_in_a_notebook_and_has_a_dict():
    class Printer:
        text = (shown := []).append

    prediction = gpucast.predict(**MODULE | {"model": nn.ReLU(), "args": (torch.zeros(4096, 4096),)}, gpu="T4")
    prediction._repr_pretty_(Printer, False)
    assert "limit: memory bandwidth" in Printer.shown[0]
    assert json.loads(json.dumps(prediction.to_dict()))["limit"] == "memory"


@pytest.mark.parametrize(
    ("filters", "reason"),
    [
        ({"fits": True, "batch": 2**23}, "none fits in memory"),
        ({"max_latency_ms": 1e-3}, "Sequential on H100-SXM at a batch of 512, takes"),
        ({"deadline_hours": 1e-9, "samples": 10**6, "fits": True}, "deadline_hours is 1e-09"),
    ],
)
def test_a_sweep_that_is_filtered_to_nothing_says_why(filters, reason):
    table = gpucast.sweep(**MODULE, gpu=["T4", "H100"], **filters)
    assert table.empty
    assert reason in table.attrs["warnings"][0]


def test_a_language_model_states_its_class_and_length_and_counts_tokens(llama):
    p = gpucast.predict(llama, gpu="H100", mode="train", precision="mixed-bf16", batch=2, tokens=10**6)
    assert (p.model_class, p.seq_len, p.size) == ("LlamaForCausalLM", 4096, None)
    assert p.tokens_per_s == pytest.approx(8192_000 / p.latency_ms)
    assert p.epoch_s == pytest.approx(123 * p.latency_ms / 1000)


@pytest.mark.parametrize(("options", "per_weight"), [({}, 6), ({"recompute": "full"}, 6), ({"lora": 16}, 4)])
def test_utilisation_follows_megatrons_formula(llama, options, per_weight):
    p = gpucast.predict(llama, gpu="H100", mode="train", precision="mixed-bf16", **options)
    weights = 4 * (4 * 4096**2 + 3 * 4096 * 11008) + 4096 * 32000
    per_token = per_weight * weights + 6 * 4 * 4096 * 4096  # causal attention skips half of its scores
    assert p.mfu == pytest.approx(per_token * p.tokens_per_s / 989e12, rel=0.03 if "lora" in options else 0.001)


def test_lora_targets_are_one_value_in_a_sweep_unless_they_are_a_list_of_lists(cli, llama):
    question = {"gpu": "H100", "mode": "train", "precision": "mixed-bf16"}
    plain = gpucast.predict(llama, **question).parameters
    table = gpucast.sweep(llama, **question, lora=8, lora_targets=[["q_proj", "v_proj"], "q_proj"])
    assert list(table["parameters"] - plain) == [2 * 4 * 8 * 8192, 4 * 8 * 8192]
    flags = "--gpu h100 --mode train --precision mixed-bf16 --lora none,8 --lora-targets q_proj,v_proj --json"
    without, adapted = json.loads(cli("sweep", llama, *flags.split())[1])
    assert "needs lora" in without["error"]
    assert adapted["parameters"] == table["parameters"][0]


def test_a_gpu_and_a_style_that_only_taught_the_schedule_are_named(tmp_path):
    predictor = load_checkpoint()
    scope = replace(predictor.scope, devices={}, styles=[], language_runs={"H100-SXM": ["compiled training"]})
    save_checkpoint(replace(predictor, scope=scope), tmp_path)
    question = {"gpu": "H100", "mode": "train", "precision": "bf16", "compile": True, "checkpoint": tmp_path}
    others = " ".join(gpucast.predict(**MODULE, **question).warnings)
    assert "H100-SXM but language models" in others
    assert "no compiled training but that of language models" in others
