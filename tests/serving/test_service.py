"""Questions about a service: rates, tails, replicas, the engines' own settings, and the commands that start them."""

import json
import math
import shlex

import pytest
from serving_models import config_file

from gpucast import GpucastError, predict_generation
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.serving.engines import settings_of

LAYERS, HIDDEN, INNER, KV_WIDTH = 2, 4096, 14336, 8 * 128
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": 32000}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
ATTENTION_WEIGHTS, MLP_WEIGHTS = 2 * HIDDEN * (HIDDEN + KV_WIDTH), 3 * HIDDEN * INNER
ENGINES = ["vllm", "sglang", "tensorrt-llm"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return config_file(tmp_path_factory.mktemp("dense"), "grouped", **SIZES)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return config_file(tmp_path_factory.mktemp("experts"), "experts", **SIZES)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("output_tokens", [1, 2])
@pytest.mark.parametrize("load", [{"batch": 500}, {"concurrency": 32}, {"request_rate": "max"}, {"request_rate": 1e6}])
def test_short_answers_keep_within_the_peak(dense, engine, output_tokens, load):
    p = predict_generation(dense, gpu="H100", engine=engine, output_tokens=output_tokens, **load)
    prompt_flops = 2 * LAYERS * (ATTENTION_WEIGHTS + MLP_WEIGHTS) * p.prompt_tokens
    assert 0.05 < p.tokens_per_s / output_tokens * prompt_flops / 989e12 <= 1


def test_the_wait_rises_with_the_rate_and_has_no_bound_above_the_capacity(dense):
    capacity = predict_generation(dense, gpu="L4", request_rate=1).max_request_rate
    rates = [share * capacity for share in (0.001, 0.5, 0.9, 1.1)]
    table = predict_generation(dense, gpu="L4", request_rate=rates)
    assert table["max_request_rate"].tolist() == pytest.approx([capacity] * 4)
    assert table["requests_per_s"].tolist() == pytest.approx([*rates[:3], capacity])
    assert table["keeps_up"].tolist() == [True, True, True, False]
    for column in ("first_token_ms", "first_token_p99_ms", "token_ms"):
        assert table[column].is_monotonic_increasing
    assert (table["first_token_p50_ms"] < table["first_token_p99_ms"])[1:3].all()
    assert table["first_token_ms"][3] == table["latency_ms"][3] == math.inf
    assert f"At most {capacity:.3g} requests" in table["warnings"][3][0]
    alone = predict_generation(dense, gpu="L4", concurrency=1)
    assert table["latency_ms"][0] == pytest.approx(alone.latency_ms, rel=0.02)


def test_a_benchmark_above_the_capacity_waits_for_half_its_backlog(dense):
    capacity = predict_generation(dense, gpu="L4", request_rate=1).max_request_rate
    p = predict_generation(dense, gpu="L4", request_rate=2 * capacity, requests=8000)
    assert p.first_token_ms == pytest.approx(1000 * 8000 / 2 * (1 / capacity - 1 / p.request_rate), rel=0.15)
    assert p.requests_per_s == pytest.approx(capacity, rel=0.05)


def test_json_has_null_for_a_wait_without_a_bound(cli, dense):
    code, out, error = cli("generation", dense, "--gpu", "L4", "--request-rate", 1e5, "--json")
    assert code == 0, error
    assert json.loads(out, parse_constant=pytest.fail)["first_token_ms"] is None


@pytest.mark.parametrize("percentile", [None, 99])
def test_min_is_the_fewest_replicas_that_keep_the_limit(dense, percentile):
    column = "first_token_p99_ms" if percentile else "first_token_ms"
    capacity = predict_generation(dense, gpu="L4", request_rate=1).max_request_rate
    limit_ms = getattr(predict_generation(dense, gpu="L4", request_rate=0.4 * capacity), column)
    asked = {"gpu": "L4", "request_rate": 3 * capacity, "prices": {"L4": 0.5}}
    table = predict_generation(dense, replicas="min", max_first_token_ms=limit_ms, percentile=percentile, **asked)
    ((replicas, month),) = table[["replicas", "cost_per_month"]].itertuples(index=False)
    assert (replicas, month) == (8, 8 * 0.5 * 730)
    fewer, enough = (getattr(predict_generation(dense, replicas=count, **asked), column) for count in (7, 8))
    assert enough <= limit_ms < fewer
    assert predict_generation(dense, replicas="min", **asked).replicas == 4


def test_a_limit_that_no_replicas_keep_is_explained(dense):
    table = predict_generation(dense, gpu="L4", request_rate=5, replicas="min", max_first_token_ms=0.01, percentile=90)
    assert table.empty
    assert "the quickest first token at p90" in table.attrs["warnings"][0]


def test_max_is_the_highest_rate_that_keeps_the_limit(dense):
    capacity = predict_generation(dense, gpu="L4", request_rate=1).max_request_rate
    limit_ms = predict_generation(dense, gpu="L4", request_rate=0.6 * capacity).token_p99_ms
    [rate] = predict_generation(dense, gpu="L4", request_rate="max", max_token_ms=limit_ms, percentile=99)[
        "request_rate"
    ]
    assert rate == pytest.approx(0.6 * capacity, rel=0.04)
    assert predict_generation(dense, gpu="L4", request_rate="max").request_rate == pytest.approx(0.95 * capacity, 0.01)


def test_replicas_share_a_concurrency(dense):
    one, four = (predict_generation(dense, gpu="L4", concurrency=8 * count, replicas=count) for count in (1, 4))
    assert (four.token_ms, four.tokens_per_s_per_gpu) == pytest.approx((one.token_ms, one.tokens_per_s))
    assert predict_generation(dense, gpu="L4", concurrency=100, max_running=8, replicas="min").replicas == 13


def test_requests_beyond_the_engines_cap_wait_their_turn(dense):
    asked = {"gpu": "A100-80GB", "prompt_tokens": 128, "output_tokens": 128}
    full, flooded = (predict_generation(dense, concurrency=count, **asked) for count in (256, 1024))
    assert (flooded.running, flooded.keeps_up, flooded.max_batch > 1024) == (256, False, True)
    assert flooded.first_token_ms == pytest.approx(3 * full.latency_ms, rel=0.2)
    assert "max_running allows 256" in flooded.warnings[0]
    assert predict_generation(dense, concurrency=1024, max_running=1024, **asked).keeps_up


def test_unequal_requests_drift_apart_and_an_opening_burst_lifts_the_mean(dense):
    asked = {"gpu": "H100", "concurrency": 64}
    equal, unequal = (predict_generation(dense, length_spread=spread, **asked) for spread in (0, 0.5))
    assert unequal.first_token_p50_ms < equal.first_token_p50_ms
    burst = predict_generation(dense, length_spread=0.5, requests=320, **asked)
    assert burst.first_token_p99_ms > unequal.first_token_p99_ms
    assert burst.first_token_ms > burst.first_token_p50_ms


def test_a_shared_prefix_is_prefilled_and_kept_once(dense):
    asked = {"gpu": "L4", "concurrency": 1, "output_tokens": 100}
    whole, shared = (predict_generation(dense, prompt_tokens=4000, shared_prefix_tokens=n, **asked) for n in (0, 3600))
    assert shared.first_token_ms < whole.first_token_ms / 2
    assert shared.token_ms == pytest.approx(whole.token_ms)
    token_bytes = LAYERS * 2 * KV_WIDTH * 2
    assert shared.max_batch == (shared.pool_bytes / token_bytes - 3600) // (400 + 100 + 8)


@pytest.mark.parametrize(
    ("engine", "gpu", "expected"),
    [
        ("vllm", "H100", (8192, 1024, 0.92, 512)),
        ("vllm", "A100-80GB", (2048, 256, 0.92, 512)),
        ("vllm", "L4", (2048, 256, 0.92, 512)),
        ("sglang", "H100", (8192, 2048, 0.83, 256)),
        ("sglang", "L40S", (4096, 2048, 0.85, 32)),
        ("sglang", "RTX-4090", (4096, 2048, 0.72, 48)),
    ],
)
def test_each_engine_has_its_own_defaults_on_each_gpu(engine, gpu, expected):
    assert settings_of(Generation(engine=engine), find_device(gpu), 1)[:4] == pytest.approx(expected, abs=0.007)


@pytest.mark.parametrize(
    ("model", "keywords", "logged_tokens"),
    [
        ("qwen3-30b-a3b", {"weights": "int4", "max_running": 64}, 55_360),
        ("llama-3.1-8b", {}, 41_408),
    ],
)
def test_the_cache_on_a_small_card_is_that_of_vllms_logs(model, keywords, logged_tokens):
    p = predict_generation(model, gpu="RTX 4090", prompt_tokens=1900, output_tokens=100, memory_share=0.9, **keywords)
    assert p.max_batch * 2000 == pytest.approx(logged_tokens, rel=0.15)
    assert p.reserved_bytes == pytest.approx(0.9 * find_device("RTX 4090").usable_memory_bytes)


def test_an_engine_needs_room_for_its_longest_request(dense):
    usual, longest = (predict_generation(dense, gpu="L4", max_context=tokens) for tokens in (None, 2**22))
    assert (usual.fits, usual.max_context, longest.fits) == (True, 1024 + 256, False)


def test_sglang_keeps_the_whole_context_of_gemmas_windowed_layers(tmp_path):
    model = config_file(tmp_path, "alternating")
    vllm, sglang = (predict_generation(model, gpu="L4", engine=name, prompt_tokens=10**5) for name in ENGINES[:2])
    assert sglang.kv_cache_bytes == pytest.approx(2 * vllm.kv_cache_bytes, rel=0.001)


def test_the_flags_turn_cuda_graphs_off_and_on(cli, dense):
    def token_ms(*flags):
        asked = ("generation", dense, "--gpu", "L40S", "--engine", "sglang", "--batch", 40, "--host", 0.1, "--json")
        return json.loads(cli(*asked, *flags)[1])["token_ms"]

    assert token_ms("--cuda-graphs") < token_ms() == token_ms("--no-cuda-graphs")


def test_serving_across_nodes_costs_time(dense):
    one, two = (predict_generation(dense, gpu="H100", gpus=8, gpus_per_node=count, concurrency=32) for count in (8, 4))
    assert two.token_parts_ms["communication"] > 3 * one.token_parts_ms["communication"]
    assert "across nodes" in " ".join(two.warnings)


def test_whole_experts_take_the_same_memory_and_wait_for_the_fullest_gpu(experts):
    shares, whole = (predict_generation(experts, gpu="H100", gpus=8, expert_parallel=count) for count in (1, 8))
    assert whole.memory_bytes["weights"] == shares.memory_bytes["weights"]
    # One token reaches two of the eight experts, so a GPU reads a whole one, and not an eighth of each.
    assert whole.token_parts_ms["kernels"] > LAYERS * 2 * MLP_WEIGHTS / 3350e6
    assert whole.token_parts_ms["kernels"] > shares.token_parts_ms["kernels"]


def test_data_parallel_attention_copies_its_weights_and_divides_the_requests(experts):
    asked = {"gpu": "H100", "batch": 64}
    one = predict_generation(experts, **asked)
    four = predict_generation(experts, gpus=4, expert_parallel=4, data_parallel_attention=True, **asked)
    assert one.memory_bytes["weights"] - four.memory_bytes["weights"] == 3 / 4 * LAYERS * 8 * 2 * MLP_WEIGHTS
    assert four.kv_cache_bytes == one.kv_cache_bytes / 4
    assert four.token_parts_ms["communication"] > 0


def test_whole_experts_need_not_divide_into_quantised_blocks(tmp_path):
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    model = config_file(tmp_path, "experts", **SIZES | {"intermediate_size": 1536}, **blocks)
    with pytest.raises(GpucastError, match="blocks of 128"):
        predict_generation(model, gpu="H100", gpus=8)
    assert predict_generation(model, gpu="H100", gpus=8, expert_parallel=8).fits


def test_images_add_their_tokens_and_their_tower(tmp_path):
    layers = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 4}
    parts = {
        "text_config": layers | {"model_type": "llama"},
        "vision_config": layers | {"image_size": 336, "patch_size": 14},
    }
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "image_token_index": 99} | parts))
    image_tokens = (336 // 14) ** 2 + 2
    seen = predict_generation(f"hf:{path}", gpu="T4", prompt_tokens=100, images=2)
    text = predict_generation(f"hf:{path}", gpu="T4", prompt_tokens=100 + 2 * image_tokens)
    assert (seen.prompt_tokens, seen.kv_cache_bytes) == (100, text.kv_cache_bytes)
    assert seen.token_ms == pytest.approx(text.token_ms)
    assert seen.first_token_ms > text.first_token_ms
    assert "text alone" in " ".join(text.warnings)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--max-model-len 1920|--data-parallel-size 2|--enable-expert-parallel|--max-num-seqs 32"),
        ("sglang", "--tp-size 2|--ep-size 2|--enable-dp-attention|--max-running-requests 64"),
        ("tensorrt-llm", "--max_seq_len 1920|--ep_size 2|enable_attention_dp: true|--max_batch_size 32"),
    ],
)
def test_the_launch_line_starts_what_the_answer_assumed(experts, engine, flags):
    layout = {"gpus": 2, "expert_parallel": 2, "data_parallel_attention": True, "max_running": 64}
    load = {"request_rate": 6, "replicas": 3, "length_spread": 0.5}
    p = predict_generation(experts, gpu="H100", engine=engine, **layout, **load)
    assert all(flag in p.launch for flag in flags.split("|")), p.launch
    words = shlex.split(p.benchmark)
    assert [words[words.index(flag) + 1] for flag in ("--request-rate", "--random-range-ratio")] == ["2", "0.5"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"request_rate": 2, "concurrency": 2}, "but not both"),
        ({"request_rate": 0}, "request_rate must be a number above 0"),
        ({"request_rate": "min"}, "request_rate must be"),
        ({"request_rate": "max", "replicas": "min"}, "One keyword is sought"),
        ({"requests": 10}, "Give one of these too"),
        ({"concurrency": 2, "requests": 10**6}, "requests must be"),
        ({"length_spread": 1}, "length_spread must be"),
        ({"shared_prefix_tokens": 1024}, "must be fewer"),
        ({"max_context": 1000}, "the longest request has 1,280"),
        ({"memory_share": 90}, "memory_share must be"),
        ({"percentile": 99}, "Give max_first_token_ms"),
        ({"percentile": 80, "max_token_ms": 9}, "50, 90, 95 or 99"),
        ({"engine": "transformers", "request_rate": 1}, "Leave request_rate out"),
        ({"images": 1}, "no vision tower"),
        ({"gpus": 2, "expert_parallel": 2}, "for a mixture of experts"),
        ({"gpus": 4, "expert_parallel": 2}, "1 or all of its GPUs"),
    ],
)
def test_bad_input_is_refused_by_name(dense, options, message):
    with pytest.raises(GpucastError, match=message):
        predict_generation(dense, gpu="H100", **options)


def test_the_plot_of_rates_has_the_latencies(cli, dense, tmp_path):
    code, out, error = cli(
        "generation", dense, "--gpu", "L4,H100", "--request-rate", "1,4,16", "--plot", tmp_path / "a.svg"
    )
    assert code == 0, error
    assert "p99" in out
    assert all(text in (tmp_path / "a.svg").read_text() for text in ("requests per second", "99th percentile", "L4"))
