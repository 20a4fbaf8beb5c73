import hashlib
import json
from dataclasses import replace

import pytest

from gpucast.dataset.language_splits import language_runs, subset_of
from gpucast.dataset.rows import from_row
from gpucast.dataset.splits import split_runs

UNSEEN_GPUS = ["L4", "RTX-5090", "RTX-6000-Ada", "V100S-PCIe-32GB"]


def row(source, layers, gpu="A100", **more):
    """A row whose time is a placeholder: splits never look at it."""
    config = json.dumps({"num_hidden_layers": layers, "hidden_size": 64})
    keys = {"model": "transformers:gpt2", "config": config, "gpu": gpu, "source": source, "latency_ms": 1.0}
    return from_row(keys | {"architecture": f"{layers}/64/8"} | more)


def fold_of(key):
    return f"fold{int(hashlib.sha256(key.encode()).hexdigest(), 16) % 5}"


TRAINING = [
    *(row(source, layers, gpus=gpus) for source in ("vtrain", "fms") for layers in range(1, 20) for gpus in (8, 16)),
    row("fms", 1, status="oom", latency_ms=None),
]
GENERATION = [
    row("qwen", layers, gpu, prompt_tokens=8, output_tokens=8, engine="vllm")
    for layers in range(1, 20)
    for gpu in ("A100", "L40S", *UNSEEN_GPUS)
]


@pytest.mark.parametrize("salt", ["", "pepper"])
@pytest.mark.parametrize(
    ("split", "rows", "key"),
    [
        ("llm-model", TRAINING, lambda row: f"{row.source}/{json.loads(row.recipe.config)['num_hidden_layers']}/64"),
        ("generation-model", GENERATION, lambda row: row.architecture),
    ],
)
def test_each_row_is_tested_once_in_the_fold_of_its_model(split, rows, key, salt):
    runs = language_runs(split, rows, salt)
    assert sorted(index for run in runs for index in run.test) == list(range(len(rows)))
    for run in runs:
        assert {fold_of(salt + key(rows[index])) for index in run.test} == {run.name}
        assert run.name not in {fold_of(salt + key(rows[index])) for index in run.train}


def test_a_source_is_held_out_whole():
    runs = language_runs("llm-source", TRAINING)
    parts = [[{TRAINING[index].source for index in part} for part in (run.train, run.test)] for run in runs]
    assert parts == [[{"vtrain"}, {"fms"}], [{"fms"}, {"vtrain"}]]


@pytest.mark.parametrize("split", ["llm-model", "llm-source"])
def test_failed_runs_and_vtrains_cluster_are_only_tested(split):
    fitted = [TRAINING[index] for run in language_runs(split, TRAINING) for index in run.train]
    assert {(subset_of(row), row.status) for row in fitted} == {("vtrain-node", "ok"), ("fms", "ok")}


def test_the_unseen_gpus_reach_neither_the_head_nor_the_network():
    (run,) = language_runs("generation-gpu", GENERATION)
    assert {GENERATION[index].device.name for index in run.test} == set(UNSEEN_GPUS)
    assert {GENERATION[index].device.name for index in run.train} == {"A100-SXM4-40GB", "L40S"}
    steps = [row("timm", 1, gpu, gpus=gpus) for gpu in ("T4", "L40S", *UNSEEN_GPUS) for gpus in (1, 2)]
    (network,) = split_runs("generation-gpu", steps)
    seen = (*network.train, *network.validation, *network.head_train, *network.head_validation)
    assert {steps[index].device.name for index in seen} == {"T4", "L40S"}


def test_a_source_of_generation_is_held_out_with_all_its_parts():
    names = ("argonne", "argonne-amd", "aiconfigurator-serving", "aiconfigurator-experts", "qwen")
    rows = [replace(GENERATION[0], source=name) for name in names]
    runs = language_runs("generation-source", rows)
    assert [(run.test.tolist(), run.train.size) for run in runs] == [([2, 3], 3), ([0, 1], 3), ([4], 4)]


@pytest.mark.parametrize("split", ["llm-model", "llm-source", "generation-model", "generation-source"])
def test_four_splits_stand_on_the_network_of_cluster(split):
    steps = [row("timm", layers, gpus=gpus) for layers in range(1, 40) for gpus in (1, 2)]
    (run,), cluster = split_runs(split, steps), split_runs("cluster", steps)[0]
    assert (list(run.train), list(run.validation)) == (list(cluster.train), list(cluster.validation))


@pytest.mark.parametrize(
    ("gpus", "tensor", "subset"), [(64, 8, "playbook"), (128, 8, "playbook-large"), (16, 16, "playbook-large")]
)
def test_the_playbooks_large_runs_are_a_subset_of_their_own(gpus, tensor, subset):
    assert subset_of(row("playbook", 1, gpus=gpus, tensor_parallel=tensor)) == subset


@pytest.mark.parametrize(
    ("fields", "keywords", "subset"),
    [
        ({}, {}, "nvidia"),
        ({}, {"precision": "mixed-fp8"}, "fp8"),
        ({}, {"precision": "mixed-fp8", "context_parallel": 2}, "context"),
        ({"num_experts_per_tok": 2}, {"precision": "mixed-fp8", "context_parallel": 2}, "experts"),
        ({"num_experts_per_tok": 2}, {"lora": 8, "weights": "gptq"}, "qlora"),
        ({"quantization_config": {"load_in_4bit": True}}, {"lora": 8}, "qlora"),
    ],
)
def test_a_run_counts_in_the_first_kind_of_training_that_it_is_of(fields, keywords, subset):
    assert subset_of(row("nvidia", 1, config=json.dumps(fields), mode="train", gpus=2, **keywords)) == subset


def test_no_rows_give_no_runs():
    assert language_runs("llm-source", []) == language_runs("generation-gpu", GENERATION[:1]) == []
