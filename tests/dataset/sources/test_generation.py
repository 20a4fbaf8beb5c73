"""The importers of generated tokens, against row counts and values that were read from the files apart from them."""

import functools
from collections import Counter

import pytest

from gpucast.dataset.load import load_generation, load_measurements, load_operators
from gpucast.dataset.public import find_sources, load_source
from gpucast.dataset.rows import to_row
from gpucast.models.architectures import find_architecture

pytestmark = pytest.mark.usefixtures("mirror")


@functools.cache
def rows_of(source):
    return [to_row(row) for row in load_generation([source])]


def select(source, model, **keys):
    keys["config"] = find_architecture(model).recipe().config
    return [row for row in rows_of(source) if all(row[key] == value for key, value in keys.items())]


@pytest.mark.parametrize(
    ("source", "published", "kept"),
    [
        ("argonne", 4772 + 30 + 37 + 116 + 48 + 161, {"argonne": 1271, "argonne-amd": 1032}),
        ("aiconfigurator-serving", 5221, {"aiconfigurator-serving": 1037, "aiconfigurator-experts": 1259}),
        ("qwen", 794 + 8, {"qwen": 766}),
        ("accelmark", 183 + 157, {"accelmark": 179}),
        ("ml-energy", 515, {"ml-energy": 408}),
        ("optimum", 118, {"optimum": 118}),
        ("llm-energy", 306, {"llm-energy": 276}),
        ("inferencex", 2 * 435, {"inferencex": 127}),
        ("inferno", 320, {"inferno": 305}),
        ("kyuz0", 40, {"kyuz0": 40}),
        ("inference-lab", 18, {"inference-lab": 18}),
        ("llmservingsim-serving", 4, {"llmservingsim-serving": 4}),
        ("sglang-cookbook", 51, {"sglang-cookbook": 51}),
        ("gpustack", 162, {"gpustack": 49}),
    ],
)
def test_every_row_is_kept_or_counted(source, published, kept):
    rows = rows_of(source)
    assert Counter(row["source"] for row in rows) == kept
    assert len(rows) + sum(load_source(*find_sources([source])).left_out.values()) == published
    assert all(row["engine_version"] and row["system"] for row in rows)
    assert not any(folder in str(rows) for folder in ("/home/", "/Users/"))


def test_generated_tokens_are_neither_steps_nor_kernels():
    assert load_measurements(["argonne"]) == load_operators(["aiconfigurator-serving"], per_table=1) == []
    assert load_generation(["aiconfigurator"]) == []


def test_argonne():
    rows = select("argonne", "llama-3-8b", engine="vllm", gpus=1, batch=1, output_tokens=1024, table="main")
    seconds = {row["gpu"]: row["latency_ms"] / 1000 for row in rows if row["source"] == "argonne"}
    assert seconds == pytest.approx({"A100-SXM4-40GB": 14.9357, "H100-SXM": 8.0978, "GH200": 7.5401}, abs=1e-4)
    (prefill,) = select("argonne", "llama-3-8b", engine="vllm", gpu="H100-SXM", output_tokens=1)
    assert (prefill["batch"], prefill["prompt_tokens"], round(prefill["first_token_ms"])) == (16, 1024, 426)
    (narrow,) = select("argonne", "llama-3-8b", weights="fp8", kv_cache="fp8", batch=64, prompt_tokens=1024)
    assert round(narrow["latency_ms"]) == 16_766
    assert not select("argonne", "opt-6.7b", output_tokens=2048)


@pytest.mark.parametrize(
    ("model", "settings", "times"),
    [
        # InferenceMAX's lengths are nine tenths of the nominal 1,024, on average.
        ("llama-3.1-70b", ("H200", "vllm", "fp8", 1, 4, 922, 922), (202.76, 21.47)),
        ("llama-3.1-70b", ("B200", "tensorrt-llm", "fp4", 2, 8, 922, 922), (232.37, 8.91)),
        ("qwen3-32b", ("H100-SXM", "vllm", None, 2, 8, 1024, 128), (154.25, 18.04)),
    ],
)
def test_aiconfigurator(model, settings, times):
    keys = ("gpu", "engine", "weights", "gpus", "batch", "prompt_tokens", "output_tokens")
    (row,) = select("aiconfigurator-serving", model, steady=True, **dict(zip(keys, settings, strict=True)))
    assert (row["first_token_ms"], row["token_ms"]) == pytest.approx(times, abs=0.01)


def test_qwen():
    def row(model, release, engine, prompt_tokens, **keys):
        keys = {"table": release, "engine": engine, "prompt_tokens": prompt_tokens, "weights": None} | keys
        (found,) = select("qwen", model, **keys)
        return found

    eager = row("qwen2.5-7b", "qwen2.5", "transformers", 14_336)
    assert (2048e3 / eager["latency_ms"], eager["peak_allocated_bytes"] / 2**30) == pytest.approx((29.78, 16.91))
    assert 2048e3 / row("qwen2.5-7b", "qwen2.5", "vllm", 1)["latency_ms"] == pytest.approx(84.28)
    assert row("qwen3-8b", "qwen3", "sglang", 6144)["latency_ms"] == pytest.approx(27_650, abs=5)
    assert row("qwen3-8b", "qwen3", "transformers", 1)["peak_allocated_bytes"] == 15_947 * 2**20
    assert row("qwen3-32b", "qwen3", "sglang", 129_024)["gpus"] == 2
    assert [row("qwen2-72b", "qwen2", "vllm", 1, gpus=gpus)["cuda_graphs"] for gpus in (2, 4)] == [False, True]
    spread = row("qwen2.5-72b", "qwen2.5", "transformers", 1)
    assert (spread["gpus"], spread["layers_spread"], spread["peak_allocated_bytes"]) == (2, True, None)
    both = select("qwen", "qwen1.5-4b", prompt_tokens=30_720, kernel_library="awq")
    assert [2048e3 / each["latency_ms"] for each in both] == pytest.approx([14.50, 9.06])


def test_accelmark():
    alone = {row["gpu"]: row for row in select("accelmark", "llama-3-8b", prompt_tokens=205)}
    times = [(alone[gpu]["first_token_ms"], alone[gpu]["token_ms"]) for gpu in ("L4", "RTX-3090", "H100-SXM")]
    assert times == [(161.63, 61.2), (89.3, 21.47), (20.08, 7.74)]
    assert (alone["V100S-PCIe-32GB"]["precision"], alone["L4"]["precision"]) == ("fp16", "bf16")
    (full,) = select("accelmark", "llama-3-8b", gpu="L4", steady=True)
    assert 1000 * full["batch"] * full["output_tokens"] / full["latency_ms"] == pytest.approx(116.6)
    widened = {row["gpu"]: row["weight_only"] for row in select("accelmark", "llama-3.1-8b", weights="fp8")}
    assert (widened["RTX-3090"], widened["RTX-4090"]) == (True, False)
    links = {row["gpu"]: row["link"] for row in select("accelmark", "llama-3-70b", gpus=8)}
    assert (links["H200"], links["RTX-A6000"]) == ("nvlink", "pcie")
    long = select("accelmark", "llama-3.1-8b", gpu="A100-SXM4-80GB", prompt_tokens=28_620)
    assert {(row["engine_version"], row["cuda_graphs"]) for row in long} == {("0.7.3", False), ("0.20.1", None)}
    assert len({row["gpu"] for row in rows_of("accelmark")}) == 16


def test_ml_energy():
    def gaps(model, gpu, gpus, batch, table="lm-arena-chat"):
        rows = select("ml-energy", model, gpu=gpu, gpus=gpus, batch=batch, table=table)
        return [round(row["token_ms"], 4) for row in rows]

    assert gaps("llama-3.1-8b", "H100-SXM", 1, 8) == [7.3161]
    assert gaps("qwen3-32b", "B200", 1, 64) == [19.5833]
    assert gaps("qwen3-32b", "B200", 1, 8, "gpqa") == []
    # The mean answer has 397 tokens, and a running one is about twice as long.
    (row,) = select("ml-energy", "llama-3.1-8b", gpu="H100-SXM", batch=8)
    assert row["median_gap"]
    assert row["output_tokens"] * (1 + row["length_spread"] ** 2 / 3) == pytest.approx(780, rel=0.15)
    assert {row["expert_parallel"] for row in select("ml-energy", "deepseek-v3", gpus=8)} == {8}
    assert select("ml-energy", "nemotron-nano-9b-v2")


@pytest.mark.parametrize(
    ("model", "batch", "values"),
    [
        ("llama-2-7b", 1, (33.6, 13_200, 14_356e6)),
        ("llama-2-7b", 16, (412, 17_500, 26_442e6)),
        ("llama-2-13b", 16, (707, 28_200, 46_388e6)),
    ],
)
def test_optimum(model, batch, values):
    (row,) = select("optimum", model, batch=batch, table="fp16", prompt_tokens=256)
    assert (row["first_token_ms"], row["latency_ms"], row["peak_allocated_bytes"]) == pytest.approx(values)
    assert row["first_token_ms"] + 511 * row["token_ms"] == pytest.approx(row["latency_ms"])
    assert row["attention"] == "explicit"
    assert {row["attention"] for row in select("optimum", model, table="fp16+fa2")} == {"fused"}


@pytest.mark.parametrize(
    ("model", "batch", "tokens_per_s"),
    [("llama-3.2-1b", 1, 84.1135), ("qwen2.5-7b", 16, 730.5033), ("qwen2.5-32b", 1, 19.0804)],
)
def test_llm_energy(model, batch, tokens_per_s):
    (row,) = select("llm-energy", model, batch=batch, table="longform")
    assert 1000 * batch * row["output_tokens"] / row["latency_ms"] == pytest.approx(tokens_per_s)
    assert row["prompt_tokens"] < 100


@pytest.mark.parametrize(
    ("source", "model", "keys", "times"),
    [
        (
            "inferencex",
            "deepseek-r1",
            {"gpu": "MI300X", "engine_version": "0.5.12", "batch": 16, "prompt_tokens": 922, "output_tokens": 922},
            (161.1, 20.99),  # the second is the median, which the mean is close to
        ),
        (
            "inferno",
            "llama-3.1-8b",
            {"prompt_tokens": 1024, "output_tokens": 256, "request_rate": 10.08},
            (41.81, 11.0),
        ),
        ("kyuz0", "llama-3.1-8b", {"gpu": "RTX-4090", "request_rate": 4, "max_running": 64}, (49.20, 20.27)),
        ("inference-lab", "qwen2.5-7b", {"batch": 16, "shared_prefix_tokens": 1500}, (379, 7.34)),
        ("inference-lab", "qwen2.5-7b", {"batch": 16, "prompt_tokens": 1752, "shared_prefix_tokens": 0}, (1078, 12.18)),
        (
            "sglang-cookbook",
            "qwen3-235b-a22b",
            {"batch": 16, "prompt_tokens": 496, "output_tokens": 509},
            (88.82, 16.36),
        ),
    ],
)
def test_the_sources_with_medians(source, model, keys, times):
    (row,) = select(source, model, first_token_statistic="median", **keys)
    assert row["first_token_ms"] == pytest.approx(times[0], rel=0.001)
    assert row["token_ms"] == pytest.approx(times[1], rel=0.02 if source == "inferencex" else 0.001)


def test_infernos_shifted_cells_and_its_rates_near_the_capacity():
    sweep = select("inferno", "qwen2.5-14b", prompt_tokens=1024, output_tokens=256)
    (row,) = (row for row in sweep if row["request_rate"] == pytest.approx(4.375))
    assert (row["first_token_ms"], row["token_ms"], row["gap_variation"]) == pytest.approx((73.19, 15.10, 0), abs=0.01)
    assert [round(row["request_rate"]) for row in sweep if row["table"] == "near-capacity"] == [10, 11]


def test_llmservingsim():
    (small,) = select("llmservingsim-serving", "llama-3.1-8b", gpu="RTX-4090")
    (experts,) = select("llmservingsim-serving", "qwen3-30b-a3b", expert_parallel=2, data_parallel_attention=True)
    assert (small["first_token_ms"], experts["first_token_ms"]) == pytest.approx((60_110, 138.8), rel=0.001)


def test_gpustack():
    rows = select("gpustack", "deepseek-r1", engine="sglang", gpus=8, batch=1000, first_token_ms=None)
    assert {row["data_parallel_attention"]: row["latency_ms"] for row in rows} == {False: 63_280, True: 58_790}


def test_energy_is_gross_and_for_one_request():
    [row] = select("llm-energy", "qwen2.5-7b", batch=16, table="longform")
    assert (row["power_w"], row["energy_j"] / row["output_tokens"]) == pytest.approx((179.84, 179.84 / 730.5), rel=0.01)
    rows = [row for row in rows_of("ml-energy") if row["power_w"] == pytest.approx(4277.775 / 8)]
    assert [(row["gpus"], row["energy_j"] / row["output_tokens"]) for row in rows] == [(8, pytest.approx(9.873897))]
