import pytest
from quantised_models import ATTENTION, DENSE, EXPERTS, HIDDEN, MLP, SPARSE, TABLE, compressed, group, saved

from gpucast import GpucastError, predict, predict_generation
from gpucast.models.build import config_fields
from gpucast.models.quantisation import quantisation_of
from gpucast.models.recipe import Recipe

AWQ, GPTQ = ({"quant_method": method, "bits": 4, "group_size": 128} for method in ("awq", "gptq"))
PACKED = 4 + 20 / 128  # a 16-bit scale and a 4-bit zero for each 128 weights
ALL = ["Linear"]
FP8_LAYERS = {f"model.layers.{n}.self_attn.{name}_proj": {"quant_algo": "FP8"} for n in (0, 1) for name in "qkvo"}


def weight_bytes(model, **options):
    """As generation and `predict` count them, which must agree."""
    served = predict_generation(model, gpu="H100", **options).memory_bytes["weights"]
    stepped = predict(model, gpu="H100", precision="bf16", seq_len=64, **options).memory_bytes["weights"]
    assert stepped == pytest.approx(served, rel=1e-3)
    return served


@pytest.mark.parametrize(
    ("settings", "named", "attention_bits", "mlp_bits"),
    [
        (AWQ | {"group_size": 32, "zero_point": True}, "int4", 4.625, 4.625),
        (GPTQ | {"bits": 8, "group_size": -1}, "int8", 8, 8),
        (GPTQ | {"dynamic": {"-:.*self_attn.*": {}}}, "int4", 16, PACKED),
        (GPTQ | {"dynamic": {r"+:.*\.self_attn\.": {"bits": 8, "group_size": 64}}}, "int4+int8", 8.375, PACKED),
        (
            GPTQ | {"modules_in_block_to_quantize": [["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]},
            "int4",
            16,
            PACKED,
        ),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "nf4", 4.5, 4.5),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp", "gate"]}, "fp8", 8, 16),
        (compressed(group(ALL, 4, "int", 128), ignore=[r"re:.*\.(q|k|v|o)_proj$"]), "int4", 16, 4.125),
        (compressed(group(ALL, 4, "float", 16), group(["re:.*self_attn.*"], 8, "float")), "fp4+fp8", 8, 4.5),
        (compressed(group(["re:.*mlp.*"], 4, "float", 32)), "fp4", 16, 4.25),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn*", "model.layers.1.self_attn*"]}, "fp4", 16, 4.5),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": FP8_LAYERS}, "fp8", 8, 16),
    ],
)
def test_each_module_has_the_format_that_the_config_gives_it(tmp_path, settings, named, attention_bits, mlp_bits):
    model = saved(tmp_path, DENSE, settings)
    assert weight_bytes(model) == pytest.approx(4 * TABLE + (ATTENTION * attention_bits + MLP * mlp_bits) / 8, rel=2e-3)
    assert predict_generation(model, gpu="H100").weights == named
    assert predict(model, gpu="H100", precision="bf16", seq_len=64).settings == {"weights": named}


def test_a_head_is_quantised_only_where_the_config_says_so(tmp_path):
    shed_bytes = weight_bytes(saved(tmp_path, DENSE, GPTQ)) - weight_bytes(
        saved(tmp_path, DENSE, GPTQ | {"lm_head": True})
    )
    assert shed_bytes == TABLE * (16 - PACKED) / 8


@pytest.mark.parametrize(
    ("settings", "narrow_experts"),
    [
        (compressed(group([r"re:.*experts\.\d+\.(gate|up|down)_proj$"], 8, "float")), EXPERTS),
        (compressed(group([r"re:.*block_sparse_moe\.experts\.\d+\.w2"], 8, "float")), EXPERTS / 3),
        (compressed(group(ALL, 8, "float"), ignore=["re:.*self_attn.*", r"re:.*mlp\.(gate|up|down)_proj.*"]), EXPERTS),
    ],
)
def test_stacked_experts_answer_to_the_names_that_they_were_saved_under(tmp_path, settings, narrow_experts):
    assert weight_bytes(saved(tmp_path, SPARSE)) - weight_bytes(saved(tmp_path, SPARSE, settings)) == narrow_experts


def test_modelopts_own_file_gives_the_weights_and_the_cache(tmp_path):
    beside = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    model = saved(tmp_path, DENSE, hf_quant_config=beside)
    assert weight_bytes(model) == pytest.approx(4 * TABLE + ATTENTION + MLP, rel=2e-3)
    own, wide = predict_generation(model, gpu="H100"), predict_generation(model, gpu="H100", kv_cache="bf16")
    assert (own.kv_cache, wide.kv_cache, wide.kv_cache_bytes) == ("fp8", "bf16", 2 * own.kv_cache_bytes)
    assert predict_generation(model, gpu="H100", engine="transformers").kv_cache == "bf16"


def test_8_bit_activations_halve_the_arithmetic_of_a_prefill(tmp_path):
    wide = DENSE | {"hidden_size": 4 * HIDDEN, "intermediate_size": 16 * HIDDEN}
    both, weights_only = (
        predict(
            saved(tmp_path, wide, compressed(group(ALL, 8, "int", rows=rows))),
            gpu="A100",
            precision="bf16",
            batch=8,
            fused_kernels=True,
        )
        for rows in ("int", None)
    )
    assert 0.45 < both.latency_ms / weights_only.latency_ms < 0.8


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"quant_method": "hqq", "bits": 4}, "hqq"),
        (GPTQ | {"bits": 3}, "gptq.*3-bit"),
        ({"quant_algo": "W4A4_NEW"}, "W4A4_NEW"),
        (compressed(group(ALL, 8, "float"), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
    ],
)
def test_an_unknown_format_is_refused_by_name_unless_another_is_given(tmp_path, settings, named):
    model = saved(tmp_path, DENSE, settings)
    for function in (predict, predict_generation):
        with pytest.raises(GpucastError, match=f"{named}.*Give weights"):
            function(model, gpu="H100")
    assert weight_bytes(model, weights="awq") == pytest.approx(4 * TABLE + (ATTENTION + MLP) * PACKED / 8, rel=2e-3)


def test_a_pattern_that_is_no_regular_expression_is_named(tmp_path):
    with pytest.raises(GpucastError, match=r"invalid pattern '\(q'"):
        predict_generation(saved(tmp_path, DENSE, compressed(group(ALL, 8, "float"), ignore=["re:(q"])), gpu="H100")


def test_16_bit_weights_stand_in_for_a_configs_own(tmp_path):
    assert weight_bytes(saved(tmp_path, DENSE, AWQ), weights="bf16") == weight_bytes(saved(tmp_path, DENSE))


def test_a_config_whose_formats_are_priced_adds_no_warning(tmp_path):
    step = {"gpu": "H100", "precision": "bf16", "seq_len": 64}
    warnings = predict(saved(tmp_path, DENSE, AWQ), **step).warnings
    assert warnings == predict(saved(tmp_path, DENSE), weights="awq", **step).warnings


def test_only_frozen_weights_stay_quantised_in_training(tmp_path):
    model, step = saved(tmp_path, DENSE, AWQ), {"gpu": "H100", "mode": "train", "precision": "bf16", "seq_len": 64}
    whole, adapted = predict(model, **step), predict(model, lora=1, **step)
    assert whole.memory_bytes["weights"] == pytest.approx(2 * whole.parameters, rel=1e-3)
    assert "weights" not in whole.settings and "widened" in " ".join(whole.warnings)
    assert adapted.settings["weights"] == "int4" and adapted.memory_bytes["weights"] < whole.parameters


def test_bitsandbytes_leaves_stacked_experts_whole_under_transformers_alone(tmp_path):
    model, whole_bytes = saved(tmp_path, SPARSE), 4 * TABLE + ATTENTION * 4.127 / 8 + 2 * EXPERTS
    tuned = predict(model, gpu="H100", mode="train", precision="bf16", seq_len=64, lora=1, weights="nf4")
    eager, served = (
        predict_generation(model, gpu="H100", weights="nf4", engine=each) for each in ("transformers", "vllm")
    )
    assert tuned.memory_bytes["weights"] == pytest.approx(whole_bytes, rel=0.02)
    assert eager.memory_bytes["weights"] == pytest.approx(whole_bytes, rel=0.002)
    assert served.memory_bytes["weights"] < whole_bytes / 3


@pytest.mark.parametrize("engine", ["sglang", "transformers"])
def test_more_prompts_get_no_earlier_first_token_from_bitsandbytes(tmp_path, engine):
    model = saved(tmp_path, DENSE | {"hidden_size": 4 * HIDDEN, "intermediate_size": 16 * HIDDEN})
    table = predict_generation(model, gpu="B200", engine=engine, weights="nf4", batch=range(1, 9))
    assert table["first_token_ms"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("name", "expected", "cache"),
    [
        ("Qwen/Qwen3-32B-FP8", ("fp8", 8, 128), None),
        ("RedHatAI/Qwen3-32B-FP8-dynamic", ("fp8", 8, 1), None),
        ("Qwen/Qwen3-32B-AWQ", ("int4", PACKED, 128), None),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int8", ("int8", 8 + 24 / 128, 128), None),
        ("hugging-quants/Meta-Llama-3.1-70B-Instruct-AWQ-INT4", ("int4", PACKED, 128), None),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", ("int4", 4.125, 128), None),
        ("nvidia/Llama-3.1-70B-Instruct-FP8", ("fp8", 8, 1), "fp8"),
        ("nvidia/DeepSeek-R1-0528-NVFP4", ("fp4", 4.5, 16), "fp8"),
    ],
)
def test_a_built_in_name_takes_the_hubs_endings(name, expected, cache):
    found = quantisation_of(config_fields(Recipe(model=name)))
    assert (found.default.format, found.default.bits, found.default.group_inputs, found.cache) == (*expected, cache)


def test_an_ending_can_widen_a_model_or_name_a_format_that_is_unknown():
    assert quantisation_of(config_fields(Recipe(model="unsloth/gpt-oss-20b-BF16"))) is None
    assert "gguf" in quantisation_of(config_fields(Recipe(model="Qwen/Qwen3-8B-GGUF"))).unknown


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("meta-llama/Meta-Llama-3-8B-Instruct", 8192),
        ("llama-3.1-8b", 131_072),
        ("Qwen/Qwen3-30B-A3B-Instruct-2507-FP8", 262_144),
        ("Qwen/Qwen2.5-7B-Instruct", 32_768),
    ],
)
def test_an_alias_has_its_own_context(name, tokens):
    assert config_fields(Recipe(model=name))["max_position_embeddings"] == tokens
