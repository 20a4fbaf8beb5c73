import itertools
from dataclasses import replace

import numpy as np
import pytest

from gpucast.dataset.language_models import model_keys
from gpucast.dataset.measurement import Measurement
from gpucast.generation import Generation
from gpucast.hardware.catalogue import find_device
from gpucast.leaderboard.generation_baselines import fit_fitted_roofline, fit_roofline, fit_trees
from gpucast.leaderboard.generation_work import sizes_of
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload


def row(model="llama-3.1-8b", batch=1, gpu="H100", **requests):
    return Measurement(
        source="example",
        system="desk",
        **model_keys(model),
        workload=Workload(batch=batch, precision="bf16"),
        device=find_device(gpu),
        generation=Generation(**requests),
    )


@pytest.mark.parametrize(
    ("model", "billions", "active_billions"),
    [
        ("llama-3.1-8b", 8.03, 8.03),
        ("gpt-j-6b", 6.05, 6.05),
        ("mixtral-8x7b", 46.7, 12.9),
        ("qwen2-57b-a14b", 57.4, 14.2),
        ("llama-4-maverick", 400, 17.1),
        ("deepseek-v3", 671, 37.5),
    ],
)
def test_the_formulas_give_the_published_sizes(model, billions, active_billions):
    sizes = sizes_of(Recipe(model=model))
    shared = sizes.shared_weights + 2 * sizes.hidden * sizes.vocabulary
    assert (shared + sizes.expert_weights) / 1e9 == pytest.approx(billions, rel=0.01)
    assert (shared + sizes.routed_share * sizes.expert_weights) / 1e9 == pytest.approx(active_billions, rel=0.01)


def test_the_raw_roofline_reads_the_weights_and_the_cache():
    unknown = replace(row(), recipe=Recipe(model="hf:somebody/something"))
    (first_ms, token_ms, latency_ms), none = fit_roofline([])([row(batch=4, output_tokens=200), unknown]).T
    read_bytes = 2 * 7.505e9 + 4 * (1024 + 100) * 2**17  # all weights but the embedding, and 128 KiB a cached token
    assert token_ms == pytest.approx(read_bytes / (1e6 * find_device("H100").memory_gbps), rel=0.001)
    assert latency_ms == pytest.approx(first_ms + 199 * token_ms)
    assert np.isnan(none).all()


def test_a_batch_beyond_the_cache_runs_in_waves():
    *_, latency_ms = fit_roofline([])([row(batch=batch, gpu="L4", prompt_tokens=8000) for batch in (32, 64)])
    assert latency_ms[1] == pytest.approx(2 * latency_ms[0])


def test_at_a_rate_the_requests_at_once_follow_littles_law():
    (first_ms, token_ms, latency_ms), swamped = fit_roofline([])(
        [row(request_rate=n, requests=1000) for n in (5, 500)]
    ).T
    full_ms = fit_roofline([])([row(batch=round(1 + 5 * latency_ms / 1000), steady=True)])[1, 0]
    assert token_ms == pytest.approx(full_ms, rel=0.02)
    assert swamped[0] > 100 * first_ms


@pytest.mark.parametrize("fit", [fit_fitted_roofline, fit_trees])
def test_a_fit_carries_a_slow_machine_over_to_another_model(fit):
    def timed(models):
        rows = [
            row(model, batch, prompt_tokens=prompt)
            for model, batch, prompt in itertools.product(models, (1, 4, 16), (128, 512, 2048))
        ]
        return rows, 2 * fit_roofline([])(rows)[1] + 3

    train, token_ms = timed(["llama-3.2-3b", "qwen3-8b", "qwen2.5-14b"])
    test, expected_ms = timed(["llama-3.1-8b"])
    predict = fit([replace(each, token_ms=time_ms) for each, time_ms in zip(train, token_ms, strict=True)])
    assert predict(test)[1] == pytest.approx(expected_ms, rel=0.1)
