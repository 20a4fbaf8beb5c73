"""What cannot run is refused, never ranked or priced, and an answer echoes what it priced."""

import re

import pytest
from quantised_models import DENSE, EXPERT, HIDDEN, LAYERS, SPARSE, STACKED, compressed, group, saved

import gpucast
from gpucast import GpucastError, predict, predict_generation

TRAIN = {"gpu": "H100", "mode": "train", "precision": "mixed-bf16", "seq_len": 128}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
WIDE = DENSE | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dense"), DENSE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpu": "P100"}, "compute capability of 7.5.*runs under transformers"),
        ({"gpu": "V100", "engine": "sglang"}, "compute capability of 7.5"),
        ({"gpu": "T4", "engine": "tensorrt-llm"}, "compute capability of 8.0.*vllm or sglang"),
        ({"gpu": "T4", "precision": "bf16"}, "Give fp16"),
        ({"gpu": "MI300X", "engine": "tensorrt-llm"}, "does not run on AMD"),
        ({"gpu": "MI100"}, "does not run on AMD"),
        ({"gpu": "A100", "engine": "tensorrt-llm", "weights": "fp8"}, "fp8 weights.*8.9"),
        ({"gpu": "H100", "engine": "tensorrt-llm", "weights": "nf4"}, "does not support nf4"),
        ({"gpu": "H100", "weights": "fp16", "precision": "bf16"}, "contradicts"),
    ],
)
def test_an_engine_or_a_format_is_refused_where_it_does_not_start(dense, options, cause):
    with pytest.raises(GpucastError, match=cause):
        predict_generation(dense, **options)


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"quant_method": "mxfp4"}, {"gpu": "T4"}, "mxfp4.*8.0"),
        (compressed(group(["Linear"], 8, "int", rows="int")), {"gpu": "B200"}, "int8 activations"),
        ({"load_in_4bit": True}, {"gpu": "H100", "gpus": 2}, "dividing a checkpoint of bitsandbytes"),
    ],
)
def test_a_checkpoint_is_refused_where_its_format_does_not_run(tmp_path, settings, options, cause):
    with pytest.raises(GpucastError, match=cause):
        predict_generation(saved(tmp_path, DENSE, settings), **options)


def test_what_cannot_run_is_an_error_row_without_rank_price_or_front(dense):
    prices = {"gtx1080ti": 0.01, "mi300x": 2, "h100": 3}
    table = predict_generation(dense, gpu=list(prices), engine=["vllm", "tensorrt-llm"], prices=prices)
    failed = table[table["error"].notna()]
    assert list(failed.index) == [3, 4, 5]
    assert {*zip(failed["gpu"], failed["engine"], strict=True)} == {
        ("GTX-1080-Ti", "vllm"),
        ("GTX-1080-Ti", "tensorrt-llm"),
        ("MI300X", "tensorrt-llm"),
    }
    assert not failed["pareto"].any() and failed[["price_per_hour", "cost_per_million_tokens"]].isna().all(axis=None)


def test_a_split_may_not_cut_quantised_blocks(tmp_path):
    model = saved(tmp_path, SPARSE, BLOCKS)
    assert predict_generation(model, gpu="H100", gpus=2).fits
    cause = "192 of the 768 columns.*blocks of 128 do not divide.*degrees that suit these weights are 1, 2"
    with pytest.raises(GpucastError, match=cause):
        predict_generation(model, gpu="H100", gpus=4)
    with pytest.raises(GpucastError, match=cause):
        predict(model, gpu="H100", precision="bf16", seq_len=64, gpus=4, tensor_parallel=4)


def test_awq_divides_experts_more_finely_than_dense_layers(tmp_path, dense):
    assert predict_generation(saved(tmp_path, SPARSE), gpu="H100", gpus=4, weights="awq").fits
    with pytest.raises(GpucastError, match="704 of the 2,816"):
        predict_generation(dense, gpu="H100", gpus=4, weights="awq")


def test_a_row_that_does_not_fit_has_no_cost(dense):
    steps = gpucast.sweep(dense, gpu="L4", batch=[1, 2**20], seq_len=128, samples=10**7, prices={"L4": 1})
    tokens = predict_generation(dense, gpu="L4", engine="transformers", batch=[1, 2**20], prices={"L4": 1})
    for table, costs in (
        (steps, ["cost_per_million_samples", "cost_per_epoch"]),
        (tokens, ["cost_per_million_tokens"]),
    ):
        assert list(table["fits"]) == [True, False]
        assert list(table[costs].notna().any(axis=1)) == [True, False]


def test_a_refusal_needs_more_memory_than_there_is(dense):
    for options in ({"engine": "transformers"}, {"prompt_tokens": 11 * 2**20}):
        most = predict_generation(dense, gpu="L4", **options).max_batch
        answer = predict_generation(dense, gpu="L4", batch=most + max(most // 50, 1), **options)
        needed, has = re.search(r"needs ([\d.]+) GiB.* has ([\d.]+) GiB", answer.warnings[0]).groups()
        assert not answer.fits and float(needed) > float(has)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gpus": 4, "strategy": "tensor", "tensor_parallel": 2}, "all 4 GPUs.*tensor_parallel is 2"),
        ({"gpus": 4, "strategy": "pipeline", "pipeline_parallel": 2}, "pipeline_parallel is 2"),
        ({"gpus": 9, "strategy": "hsdp"}, "9 replicas do not fill"),
        ({"gpus": 12, "strategy": "hsdp"}, "12 replicas do not fill"),
        ({"weights": "fp16"}, "contradicts"),
    ],
)
def test_keywords_that_contradict_each_other_are_refused(dense, options, cause):
    with pytest.raises(GpucastError, match=cause):
        predict(dense, **TRAIN, **options)


def test_hsdp_within_one_node_shards_among_all_its_gpus(dense):
    hsdp, fsdp = (predict(dense, **TRAIN, gpus=6, strategy=name) for name in ("hsdp", "fsdp"))
    assert hsdp.peak_allocated_bytes == fsdp.peak_allocated_bytes


def test_the_settings_are_those_that_were_priced(dense):
    idle = predict(dense, gpu="H100", seq_len=128, recompute="full", sequence_parallel=True, micro_batches=1)
    assert idle.settings == {}
    assert predict(dense, **TRAIN, gpus=2, pipeline_parallel=2, batch=16).settings["micro_batches"] == 8
    assert predict("resnet18", gpu="H100", seq_len=128).seq_len is None
    assert predict_generation(dense, gpu="H100", attention="explicit").settings == {}


@pytest.mark.parametrize("samples", [{"batch": 7, "accumulate": 3}, {"batch": 1}])
def test_a_remedy_keeps_the_samples_or_says_that_it_does_not(tmp_path, samples):
    model = saved(tmp_path, DENSE | {"hidden_size": 8192, "intermediate_size": 32768})
    question = TRAIN | {"gpu": "L4", **samples}
    asked = predict(model, **question)
    changed = predict(model, **question | asked.fits_with[0])
    assert changed.fits and changed.samples_per_step == asked.samples_per_step
    assert f"It fits with gpus {changed.gpus}" in asked.warnings[0]


@pytest.mark.parametrize("options", [{"weights": "fp8", "seq_len": 2048, "batch": 8}, {"seq_len": 2**17}])
def test_utilisation_divides_by_the_peak_of_the_arithmetic_that_ran(tmp_path, options):
    step = predict(saved(tmp_path, WIDE), gpu="RTX 4090", precision="bf16", fused_kernels=True, **options)
    tokens = step.batch * step.seq_len
    blocks = 2 * tokens * LAYERS * 4096 * (2 * 4096 + 2 * 256 + 3 * 14336)
    others = 2 * tokens * (4096 * 512 + LAYERS * 4096 * step.seq_len)  # the head, and half of attention's scores
    least_ms = (blocks / (330.4 if "weights" in options else 165.2) + others / 165.2) / 1e9
    assert step.mfu == pytest.approx(least_ms / step.latency_ms, rel=0.01) and step.mfu < 1


@pytest.mark.parametrize("targets", ["gate_proj,up_proj,down_proj", ()])
def test_peft_puts_adapters_on_stacked_experts(tmp_path, targets):
    pytest.importorskip("peft", minversion="0.22")
    model, rank = saved(tmp_path, SPARSE), 8
    added = predict(model, **TRAIN, lora=rank, lora_targets=targets).parameters - predict(model, **TRAIN).parameters
    # The gate and the value share one stack, whose adapter has twice the rank.
    experts = STACKED * (2 * rank * (HIDDEN + 2 * EXPERT) + rank * (EXPERT + HIDDEN))
    attention_and_router = rank * (2 * 2 * HIDDEN + 2 * (HIDDEN + 256) + HIDDEN + STACKED)
    assert added == LAYERS * (experts + (0 if targets else attention_and_router))


def test_sizes_past_the_limits_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr("gpucast.models.load._build_once", None)
    with pytest.raises(GpucastError, match="batch has too many values"):
        gpucast.layouts("llama-3.1-8b", gpu="H100", gpus=8, batch=range(1, 10**9))
    with pytest.raises(GpucastError, match="4,096 layers, and the limit in generation is 256"):
        predict_generation(saved(tmp_path, DENSE | {"num_hidden_layers": 4096}), gpu="H100")


def test_a_class_of_transformers_is_built_under_any_model_type(tmp_path, dense):
    renamed = saved(
        tmp_path, DENSE | {"model_type": "house_model", "architectures": ["LlamaForCausalLM"], "auto_map": {}}
    )
    assert predict_generation(renamed, gpu="H100").token_ms == predict_generation(dense, gpu="H100").token_ms
