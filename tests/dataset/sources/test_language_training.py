"""The importers of language-model training, against counts and values that were read from the files apart from them."""

import functools
import json
from collections import Counter

import pytest

from gpucast.dataset.fetch import fetch
from gpucast.dataset.language_models import has_experts
from gpucast.dataset.load import load_language_training, load_measurements
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.sources import (
    csc_language,
    cudnn_llama,
    fms,
    litgpt,
    llm_foundry,
    modalities,
    nvidia,
    playbook,
    prime_rl,
    qwen_tuning,
    vtrain,
)
from gpucast.dataset.sources.nvidia.model_zoo import flops_per_token

pytestmark = pytest.mark.usefixtures("mirror")


@functools.cache
def rows_of(module):
    return [row for row in module.SOURCE.read(fetch(module.SOURCE.repositories)) if isinstance(row, Measurement)]


def describe(row):
    fields, workload = json.loads(row.recipe.config), row.workload
    return {
        **{name: getattr(workload, name) for name in workload.__dataclass_fields__},
        "gpu": row.device.name,
        "system": row.system,
        "shape": (fields["num_hidden_layers"], fields["hidden_size"]),
        "seq_len": row.recipe.seq_len,
        "attention": row.recipe.attention,
        "even_routing": row.timing.even_routing,
    }


def select(module, **wanted):
    return [row for row in rows_of(module) if wanted.items() <= describe(row).items()]


@pytest.mark.parametrize(
    ("module", "statuses"),
    [
        (llm_foundry, {"ok": 300}),
        (vtrain, {"ok": 1549}),
        (playbook, {"ok": 1745}),
        (modalities, {"ok": 177}),
        (fms, {"ok": 221, "oom": 79}),
        (cudnn_llama, {"ok": 24}),
        (prime_rl, {"ok": 37, "oom": 1}),
        (nvidia, {"ok": 377}),
        (qwen_tuning, {"ok": 48}),
        (litgpt, {"ok": 17, "oom": 6}),
        (csc_language, {"ok": 40}),
    ],
)
def test_row_counts(module, statuses):
    rows = rows_of(module)
    assert Counter(row.status for row in rows) == statuses
    assert all((row.latency_ms is None) == (row.status == "oom" or module is litgpt) for row in rows)
    assert all((row.workload.network is None) == (row.workload.nodes == 1) for row in rows)
    assert all(row.timing.tuned == (module is nvidia) for row in rows)
    assert all(row.workload.framework in (None, *row.workload.able_frameworks) for row in rows)


MPT_7B = {"shape": (32, 4096), "seq_len": 2048, "gpus": 8}
MISTRAL = {"system": "transformers-4.48", "shape": (32, 4096), "precision": "bf16"}
NODE, CLUSTER = {"system": "node"}, {"system": "cluster"}
DGX, DGX_LATER = {"system": "dgx-cloud-25.02"}, {"system": "dgx-cloud-25.05"}
LLAMA_8B = {"shape": (32, 4096), "gpus": 8, "context_parallel": 2, "accumulate": 32}
QWEN_30B, QWEN_235B = {"shape": (48, 2048)}, {"shape": (94, 4096), "system": "model-zoo", "tensor_parallel": 2}
QWEN_7B = {"shape": (32, 4096), "seq_len": 2048, "accumulate": 8, "lora": 64}


@pytest.mark.parametrize(
    ("module", "wanted", "step_ms"),
    [
        (llm_foundry, MPT_7B | {"gpu": "H100-SXM", "batch": 6, "accumulate": 1, "recompute": "none"}, 1154.6),
        (llm_foundry, MPT_7B | {"gpu": "A100-SXM4-80GB", "batch": 6, "accumulate": 2, "recompute": "none"}, 5295.1),
        (llm_foundry, MPT_7B | {"gpu": "A100-SXM4-40GB", "batch": 12, "accumulate": 4, "recompute": "full"}, 26716.7),
        (vtrain, NODE | {"gpus": 2, "batch": 8, "accumulate": 2, "shape": (24, 1024), "pipeline_parallel": 2}, 372.16),
        (vtrain, NODE | {"gpus": 8, "batch": 2, "accumulate": 8, "shape": (16, 1024), "tensor_parallel": 4}, 457.697),
        (vtrain, CLUSTER | {"batch": 6, "accumulate": 128, "tensor_parallel": 8, "pipeline_parallel": 32}, 62636.8),
        (playbook, {"shape": (16, 2048), "gpus": 8, "batch": 2, "accumulate": 16, "strategy": "ddp"}, 3264.6),
        (playbook, {"shape": (32, 4096), "gpus": 16, "tensor_parallel": 4, "batch": 4, "strategy": "zero1"}, 8989.2),
        (playbook, {"shape": (80, 8192), "gpus": 64, "pipeline_parallel": 16, "accumulate": 256}, 24638.2),
        (modalities, {"gpu": "A100-SXM-64GB", "shape": (32, 2560), "gpus": 8, "batch": 2, "strategy": "fsdp"}, 858.8),
        (modalities, {"system": "leonardo", "shape": (32, 2560), "gpus": 128, "batch": 1, "strategy": "fsdp"}, 1275.3),
        (modalities, {"gpu": "H100-SXM-64GB", "shape": (32, 4096), "gpus": 64, "batch": 2, "strategy": "fsdp"}, 1039),
        (fms, MISTRAL | {"gpus": 1, "batch": 4, "lora": None}, 5349.5),
        (fms, MISTRAL | {"gpus": 2, "batch": 2, "lora": None, "strategy": "fsdp"}, 2949.8),
        (fms, MISTRAL | {"gpus": 1, "batch": 4, "lora": 16}, 4928.8),
        (fms, {"gpu": "L40", "gpus": 1, "batch": 4, "lora": 16, "precision": "fp16"}, 1000 / 0.16628),
        (cudnn_llama, {"gpu": "B200", "batch": 12, "seq_len": 1024, "attention": "flash2"}, 144.96),
        (cudnn_llama, {"gpu": "B200", "seq_len": 16384, "attention": "cudnn"}, 284.98),
        (cudnn_llama, {"gpu": "H200", "batch": 6, "seq_len": 2048}, 239.96),
        (llm_foundry, {"precision": "mixed-fp8", "shape": (32, 2560), "seq_len": 2048}, 983040 / 244.692),
        (fms, MISTRAL | {"gpus": 1, "batch": 4, "weights": "nf4", "framework": "transformers"}, 4556.5),
        (fms, MISTRAL | {"gpus": 1, "batch": 4, "weights": "nf4", "precision": "amp-bf16"}, 5642.3),
        (fms, {"system": "liger", "gpus": 1, "batch": 16, "lora": None, "fused_kernels": True}, 18372.7),
        (prime_rl, QWEN_30B | {"gpu": "H200", "fused_kernels": False, "attention": "flash3"}, 7173.2),
        (nvidia, DGX | LLAMA_8B | {"precision": "mixed-bf16", "framework": "megatron"}, 12780),
        (nvidia, DGX | LLAMA_8B | {"precision": "mixed-fp8"}, 9440),
        (nvidia, DGX | {"shape": (4, 6144), "gpus": 32, "expert_parallel": 8, "accumulate": 128}, 10700),
        (nvidia, DGX | {"shape": (21, 16384), "gpus": 96, "pipeline_parallel": 3, "virtual_stages": 7}, 8870),
        (nvidia, DGX | {"shape": (32, 4096), "seq_len": 4096, "gpus": 8, "pipeline_parallel": 1}, 1320),
        (nvidia, DGX_LATER | {"gpu": "H100-SXM", "shape": (64, 6144), "pipeline_parallel": 8}, 15933),
        (nvidia, DGX_LATER | {"gpu": "GB200", "gpus": 512, "shape": (64, 6144), "pipeline_parallel": 1}, 7324),
        (nvidia, DGX_LATER | {"gpu": "GB200", "gpus": 256, "accumulate": 64, "gpus_per_node": 64}, 16580),
        (nvidia, QWEN_30B | {"system": "bridge-26.06", "gpus": 16, "expert_parallel": 16}, 29701),
        (nvidia, {"system": "bridge-26.04.01", "shape": (36, 2880), "gpu": "B200", "precision": "mixed-bf16"}, 6038),
        (nvidia, {"system": "bridge-25.09", "strategy": "fsdp", "shape": (80, 8192)}, 128 * 8192 / (64 * 3.986)),
        (nvidia, {"system": "bridge-25.09", "tensor_parallel": 2, "virtual_stages": 5}, 128 * 8192 / (64 * 3.546)),
        (nvidia, QWEN_30B | {"system": "automodel", "batch": 4, "accumulate": 16, "framework": "torch"}, 21773),
        (nvidia, {"system": "automodel", "gpus": 1, "shape": (32, 4096), "lora": 16}, 10510),
        (nvidia, {"system": "nemo-24.07", "shape": (32, 4096), "gpus": 8}, 128 * 4096 / (8 * 16.934)),
        (nvidia, QWEN_235B | {"expert_parallel": 16, "pipeline_parallel": 8, "virtual_stages": 4}, 19700),
        (qwen_tuning, QWEN_7B | {"weights": None}, 5200),
        (qwen_tuning, QWEN_7B | {"weights": "gptq", "framework": "deepspeed"}, 7000),
        (qwen_tuning, {"gpus": 4, "strategy": "zero3", "seq_len": 8192}, 161500),
        (csc_language, {"gpu": "MI250X-GCD", "gpus": 1, "accumulate": 64}, 128 / 0.02177),
    ],
)
def test_spot_values(module, wanted, step_ms):
    assert pytest.approx(step_ms, rel=1e-4) in [row.latency_ms for row in select(module, **wanted)]


@pytest.mark.parametrize(
    ("wanted", "step_ms", "gibibytes"),
    [
        ({"gpu": "RTX-A6000", "seq_len": 8192}, 2460, 31.2),
        ({"gpu": "H100-SXM", "gpus": 1, "seq_len": 16384}, 1280, 52.8),
        ({"gpu": "B200", "gpus": 8, "seq_len": 16384}, 3740, 54.6),
    ],
)
def test_prime_rls_plain_steps(wanted, step_ms, gibibytes):
    (row,) = select(prime_rl, fused_kernels=False, accumulate=2, **wanted)
    assert (row.latency_ms, row.peak_reserved_bytes / 2**30) == pytest.approx((step_ms, gibibytes), rel=0.005)


def test_autocast_gave_sharded_full_tuning_master_weights():
    """Adam's two moments, the weights and the gradients, all in float32, were resident."""
    rows = select(fms, precision="mixed-bf16", lora=None)
    assert {(row.system, row.workload.strategy) for row in rows} == {("transformers-4.44", "fsdp"), ("liger", "fsdp")}
    assert 72_434_657_280 in [row.peak_allocated_bytes for row in rows]


def test_the_foundrys_models_have_the_parameters_that_it_reports():
    for row in rows_of(llm_foundry):
        fields = json.loads(row.recipe.config)
        hidden, embeddings = fields["hidden_size"], fields["vocab_size"] + fields["n_positions"]
        count = fields["num_hidden_layers"] * (12 * hidden**2 + 13 * hidden) + (embeddings + 2) * hidden
        assert count == pytest.approx(row.parameters, rel=0.001)


def test_these_rows_are_never_among_the_networks():
    assert len(load_language_training(["cudnn"])) == 24
    assert load_measurements(["cudnn"]) == []


def test_modalities_models_have_the_parameters_that_its_utilisation_implies():
    """Leonardo's table gives 58.47% of 312 TFLOP/s for this run, by PaLM's formula without the embedding."""
    (row,) = select(modalities, system="leonardo", shape=(32, 2560), gpus=8, batch=2, strategy="fsdp")
    fields, flops_per_token = json.loads(row.recipe.config), 0.5847 * 312e9 * row.latency_ms / (2 * 4096)
    implied = (flops_per_token - 12 * 32 * 2560 * 4096) / 6
    assert 32 * 2560 * (4 * 2560 + 2 * fields["intermediate_size"]) == pytest.approx(implied, rel=0.001)


def test_litgpt_gives_only_its_peaks():
    rows = select(litgpt, shape=(32, 4096), batch=1, seq_len=1304)
    assert [row.peak_allocated_bytes for row in rows] == [21_300_000_000, 14_140_000_000, 13_840_000_000]


@pytest.mark.parametrize(("step_ms", "tflops"), [(19700, 245), (24200, 200), (29000, 167)])
def test_megatrons_formula_gives_the_rates_that_the_model_zoo_lists_beside_its_times(step_ms, tflops):
    (row,) = [row for row in select(nvidia, system="model-zoo") if row.latency_ms == step_ms]
    assert flops_per_token(row.recipe) * 2048 * 4096 / (256 * step_ms * 1e9) == pytest.approx(tflops, rel=0.01)


def test_only_four_of_nvidias_runs_with_experts_had_real_routing():
    real = [row for row in select(nvidia, even_routing=False) if has_experts(row.recipe)]
    assert [row.workload.context_parallel for row in real] == [1, 2, 4, 8]
    (even,) = select(nvidia, even_routing=True, seq_len=16384)
    assert real[0].latency_ms / even.latency_ms == pytest.approx(295 / 237)


def test_nvidias_models_train_in_full_width():
    assert not any("quantization_config" in row.recipe.config for row in rows_of(nvidia))


def test_each_of_fms_models_names_only_layers_that_it_has():
    targets = {(row.recipe.model.endswith("gpt_bigcode"), row.workload.lora_targets) for row in select(fms, lora=16)}
    assert targets == {(True, ("c_attn",)), (False, ("q_proj", "k_proj", "v_proj", "o_proj"))}
