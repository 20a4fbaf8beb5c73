import json

import pytest

from gpucast.dataset.user_measurements import read_measurements
from gpucast.errors import GpucastError

RESULT = {
    **{"date": "20260101-120000", "backend": "openai-chat", "model_id": "Qwen/Qwen3-32B-FP8", "num_prompts": 200},
    **{"request_rate": 0.3, "burstiness": 0.25, "max_concurrency": None, "duration": 700.5, "completed": 200},
    **{"total_input_tokens": 800_123, "total_output_tokens": 100_045, "request_goodput": None},
    **{"mean_ttft_ms": 1900.0, "median_ttft_ms": 1750.0, "p99_ttft_ms": 4800.0, "mean_tpot_ms": 180.0},
}


def read(tmp_path, **changes):
    (path := tmp_path / "result.json").write_text(json.dumps(RESULT | changes))
    (row,) = read_measurements(path, "H100")
    return row


def test_a_run_at_a_rate_keeps_its_load_and_its_median(tmp_path):
    row = read(tmp_path)
    requests = row.generation
    assert (row.recipe.model, row.first_token_ms, row.token_ms) == ("Qwen/Qwen3-32B-FP8", 1750, 180)
    assert (requests.prompt_tokens, requests.output_tokens, requests.length_spread) == (4001, 500, 0.99)
    assert (requests.request_rate, requests.requests, requests.gap_variation) == (0.3, 200, 2)
    assert (requests.engine, requests.steady, requests.first_token_statistic) == ("vllm", False, "median")


@pytest.mark.parametrize("no_rate", ["inf", float("inf")])
def test_a_concurrency_and_a_flood(tmp_path, no_rate):
    kept_full = read(tmp_path, request_rate=no_rate, max_concurrency=16, total_output_tokens=100_000)
    assert (kept_full.workload.batch, kept_full.generation.steady, kept_full.generation.length_spread) == (16, True, 0)
    flood = read(tmp_path, request_rate=no_rate)
    assert (flood.workload.batch, flood.generation.is_batch, flood.latency_ms, flood.token_ms) == (
        200,
        True,
        700_500,
        None,
    )


def test_metadata_says_how_the_server_ran(tmp_path):
    row = read(tmp_path, gpus="4", engine="sglang", kv_cache="fp8", cuda_graphs="False", model_id="org/ours")
    assert (row.workload.gpus, row.recipe.model) == (4, "hf:org/ours")
    assert (row.generation.engine, row.generation.kv_cache, row.generation.cuda_graphs) == ("sglang", "fp8", False)


def test_a_run_that_lost_requests_has_failed(tmp_path):
    assert read(tmp_path, failed=20).status == "failed"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"completed": 0}, "completed must be"),
        ({"total_output_tokens": "many"}, "total_output_tokens must be"),
        ({"mean_tpot_ms": [1]}, "mean_tpot_ms must be"),
        ({"ramp_up_strategy": "linear"}, "ramped up"),
        ({"model_id": None}, "no model"),
        ({"gpus": "four"}, "gpus must be"),
    ],
)
def test_a_bad_result_is_refused_by_its_key(tmp_path, changes, message):
    with pytest.raises(GpucastError, match=f"result.json.*{message}"):
        read(tmp_path, **changes)
