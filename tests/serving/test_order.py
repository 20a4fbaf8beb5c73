"""The order of physics in generation, on models that are wide enough for their weights to matter."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from serving_models import config_file

from gpucast import predict_generation
from gpucast.hardware.catalogue import find_device

LAYERS, HIDDEN, INNER, VOCABULARY = 2, 4096, 14336, 32000
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
KINDS = {"grouped": 1, "window": 1, "experts": 2}  # with the feed-forward layers that one token passes in a block


def starts(question):
    """Whether the engine runs on the GPU with those weights."""
    gpu, engine = question["gpu"], question["engine"]
    without_fp8 = {"vllm": (), "sglang": ("T4",)}.get(engine, ("T4", "A100"))
    return not (engine == "tensorrt-llm" and gpu in ("T4", "MI300X")) and not (
        question["weights"] == "fp8" and gpu in without_fp8
    )


QUESTIONS = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from(["T4", "L4", "RTX-4090", "A100", "H100", "B200", "GB10", "MI300X"]),
        "engine": st.sampled_from(["vllm", "sglang", "tensorrt-llm", "transformers"]),
        "weights": st.sampled_from([None, "fp8", "int4"]),
        "gpus": st.sampled_from([1, 2]),
        "host": st.sampled_from(["typical", "100"]),
    }
).filter(starts)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: config_file(tmp_path_factory.mktemp(kind), kind, **SIZES) for kind in KINDS}


@settings(max_examples=25)
@given(kind=st.sampled_from(list(KINDS)), question=QUESTIONS)
def test_no_token_is_quicker_than_reading_its_weights(models, kind, question):
    block = 2 * HIDDEN * (HIDDEN + 8 * 128) + KINDS[kind] * 3 * HIDDEN * INNER
    size_bytes = LAYERS * block * {None: 2, "fp8": 1, "int4": 0.5}[question["weights"]] + 2 * VOCABULARY * HIDDEN
    reading_ms = size_bytes / question["gpus"] / (find_device(question["gpu"]).memory_gbps * 1e6)
    p = predict_generation(models[kind], prompt_tokens=1, output_tokens=2, **question)
    assert p.token_ms > reading_ms


@settings(max_examples=25)
@given(kind=st.sampled_from(list(KINDS)), question=QUESTIONS, start=st.integers(1, 40))
def test_a_longer_context_or_a_larger_batch_is_never_quicker_per_step(models, kind, question, start):
    axes = {"batch": [start, start + 1, start + 25], "prompt_tokens": [7 * start, 7 * start + 1, 60 * start]}
    table = predict_generation(models[kind], output_tokens=16, **axes, **question)
    # Where the prompts take several steps, some requests have ended by the time that the last one decodes.
    table["token_ms"] = table["token_ms"].where(table["batch"] * table["prompt_tokens"] <= 2048)
    for time in ("token_ms", "first_token_ms"):
        times_ms = table.pivot(index="batch", columns="prompt_tokens", values=time).to_numpy()
        assert not (np.diff(times_ms, axis=0) < 0).any()
        assert not (np.diff(times_ms, axis=1) < 0).any()


def test_a_window_bounds_what_a_longer_context_costs(models):
    question = {"gpu": "L4", "batch": 16, "engine": "sglang"}  # which prefills all of them before it decodes any
    short, long, full = (
        predict_generation(models[kind], **question, prompt_tokens=tokens).token_parts_ms["kernels"]
        for kind, tokens in (("window", 100), ("window", 20_000), ("grouped", 20_000))
    )
    assert long == pytest.approx(short)
    assert full > long + 16 * 20_000 * LAYERS * 2 * 8 * 128 * 2 / 300e6 / 2  # half the time to read the cache


def test_other_requests_prefills_fall_between_the_tokens_of_a_steady_concurrency(models):
    question = {"gpu": "L4", "prompt_tokens": 4096, "output_tokens": 32}
    static, steady = (
        predict_generation(models["grouped"], **question, **{key: 32}) for key in ("batch", "concurrency")
    )
    assert static.token_parts_ms["prefills"] == 0
    assert steady.token_ms > 2 * static.token_ms
    assert steady.first_token_ms < static.first_token_ms
