import csv
import dataclasses
import io
import itertools
import json
import pickle

import pytest
import torch
import transformers

import gpucast
from gpucast import GpucastError, predict_generation

LAYERS, KV_HEADS, HEAD_DIM = 2, 8, 128
PRICES = {"L4": 0.7, "H100": 3.0}


def config_file(folder, **fields):
    config = {"model_type": "llama", "num_hidden_layers": LAYERS, "num_key_value_heads": KV_HEADS}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2**20} | fields))
    return f"hf:{folder / 'config.json'}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two layers of an 8B model."""
    return config_file(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("load", [{"concurrency": 2048}, {"concurrency": 8}, {"batch": 4}, {"batch": 2048}])
@pytest.mark.parametrize("output_tokens", [1, 2, 256])
def test_the_first_tokens_interval_lies_before_that_of_the_whole_request(model, load, output_tokens):
    p = predict_generation(model, gpu="rtx4090", output_tokens=output_tokens, **load)
    for first_ms, whole_ms in zip(p.first_token_range_ms, p.latency_range_ms, strict=True):
        assert first_ms <= whole_ms
        if p.first_token_ms == p.latency_ms:
            assert first_ms == pytest.approx(whole_ms)


def test_an_answer_adds_up_and_states_what_it_assumed(model):
    p = predict_generation(model, gpu="H100", gpus=2, prompt_tokens=500, output_tokens=100, batch=4, prices=PRICES)
    assert isinstance(p, gpucast.GenerationPrediction)
    assert (p.engine, p.precision, p.weights, p.kv_cache, p.link) == ("vllm", "bf16", "bf16", "bf16", "nvlink")
    assert (p.batch, p.concurrency, p.running, p.waves, p.fits) == (4, None, 4, 1, True)
    assert p.tokens_per_s == pytest.approx(4 * 100 / p.latency_ms * 1000) == pytest.approx(2 * p.tokens_per_s_per_gpu)
    assert p.cost_per_million_tokens == pytest.approx(2 * 3.0 * (1e6 / p.tokens_per_s) / 3600)
    assert p.kv_cache_bytes == pytest.approx(4 * 600 * LAYERS * 2 * KV_HEADS * HEAD_DIM * 2 / 2, rel=0.03)
    assert sum(p.memory_bytes.values()) == p.peak_allocated_bytes
    assert sum(p.token_parts_ms.values()) == pytest.approx(p.token_ms)
    for name in ("first_token", "token", "latency"):
        low, high = getattr(p, f"{name}_range_ms")
        assert low < getattr(p, f"{name}_ms") < high
    for stated in ("vllm", "link nvlink", "weights bf16", "kv_cache bf16", "500 prompt and 100 output tokens"):
        assert stated in str(p)
    assert pickle.loads(pickle.dumps(p)) == p


def test_a_gpu_without_bfloat16_runs_in_float16_unless_it_is_told_otherwise(model):
    usual = predict_generation(model, gpu="T4")
    told = predict_generation(model, gpu="T4", precision="bf16", engine="transformers")
    assert (usual.precision, usual.weights, usual.batch) == ("fp16", "fp16", 1)
    assert "emulation" in " ".join(told.warnings)
    assert "emulation" not in " ".join(usual.warnings)


def test_a_batch_beyond_the_cache_runs_in_waves_or_does_not_fit(model):
    question = {"gpu": "L4", "prompt_tokens": 60_000, "batch": 200}
    served, eager = (predict_generation(model, engine=engine, **question) for engine in ("vllm", "transformers"))
    assert served.fits
    assert served.max_batch < 200
    assert served.waves > 1
    assert f"{served.waves} waves" in served.warnings[0]
    assert "in turns" in str(served)
    assert not eager.fits
    assert "does not fit under transformers" in str(eager).splitlines()[0]


def test_a_model_that_does_not_fit_is_told_what_does(tmp_path):
    wide = config_file(tmp_path, hidden_size=16384, intermediate_size=98304, head_dim=HEAD_DIM)
    p = predict_generation(wide, gpu="L4")
    assert (p.fits, p.max_batch, p.fits_with) == (False, 0, [{"gpus": 2}, {"weights": "fp8"}])
    assert "It fits with gpus 2" in str(p).splitlines()[0]
    assert all(predict_generation(wide, gpu="L4", **keywords).fits for keywords in p.fits_with)


def test_the_breakdown_adds_up_to_a_token_and_reads_each_weight_once(model):
    p = predict_generation(model, gpu="H100", concurrency=8, explain=True, depth=None)
    rows = {row["path"]: row for row in p.breakdown}
    assert rows["token"]["latency_ms"] == pytest.approx(p.token_ms)
    for path, row in rows.items():
        children = [child["latency_ms"] for name, child in rows.items() if name.rpartition("/")[0] == path]
        assert not children or sum(children) == pytest.approx(row["latency_ms"])
    down = rows["token/kernels/model/layers/mlp/down_proj"]
    assert down["flops"] == LAYERS * 2 * 8 * 11008 * 4096
    assert down["bytes"] == pytest.approx(LAYERS * 11008 * 4096 * 2, rel=0.01)
    assert rows["token/prefills"]["latency_ms"] > 0


def test_each_row_of_a_table_is_the_answer_to_its_own_question(model):
    axes = {"gpu": ["L4", "H100"], "gpus": [1, 2], "weights": ["bf16", "int4"], "batch": [1, 32]}
    table = predict_generation(model, **axes)
    assert len(table) == 16
    for row in table.to_dict("records")[::5]:
        alone = predict_generation(model, **{name: row[name] for name in axes})
        assert (row["token_ms"], row["max_batch"]) == (pytest.approx(alone.token_ms, rel=1e-4), alone.max_batch)


@pytest.mark.parametrize(
    ("prices", "column", "sign"), [(None, "tokens_per_s_per_gpu", 1), (PRICES, "cost_per_million_tokens", -1)]
)
def test_the_front_is_the_rows_that_no_other_beats(model, prices, column, sign):
    table = predict_generation(model, gpu=["L4", "H100"], gpus=[1, 2], concurrency=[1, 8, 64], prices=prices)
    points = list(zip(table["tokens_per_s_per_user"], sign * table[column], strict=True))
    unbeaten = [not any(a >= x and b >= y and (a, b) != (x, y) for a, b in points) for x, y in points]
    assert table["pareto"].tolist() == unbeaten
    assert 1 < sum(unbeaten) < len(points)
    assert not prices or table[column].is_monotonic_increasing


def test_limits_keep_the_rows_that_meet_them_and_say_why_none_does(model):
    axes = {"gpu": ["L4", "H100"], "batch": [1, 16, 256]}
    every = predict_generation(model, **axes)
    first_ms, token_ms = every["first_token_ms"].median(), every["token_ms"].median()
    kept = predict_generation(model, max_first_token_ms=first_ms, max_token_ms=token_ms, **axes)
    expected = every[(every["first_token_ms"] <= first_ms) & (every["token_ms"] <= token_ms)]
    assert kept["token_ms"].tolist() == expected["token_ms"].tolist() != []
    none = predict_generation(model, max_token_ms=0.001, **axes)
    assert none.empty
    assert "has room for" in predict_generation(model, gpu="L4", batch=10**6, fits=True).attrs["warnings"][0]
    assert "H100-SXM at batch 1" in none.attrs["warnings"][0]
    assert "max_token_ms is 0.001" in none.attrs["warnings"][0]


def test_max_is_the_most_requests_that_fit_and_meet_the_limits(model):
    full = predict_generation(model, gpu="L4", batch="max", max_running=4096)
    assert (full.batch, full.waves) == (full.max_batch, 1)
    assert predict_generation(model, gpu="L4", batch="max").batch == 256 < full.batch
    limit_ms = 2 * predict_generation(model, gpu="L4", concurrency=1).token_ms
    [most] = predict_generation(model, gpu="L4", concurrency="max", max_token_ms=limit_ms)["concurrency"]
    within, beyond = predict_generation(model, gpu="L4", concurrency=[most, most + 1])["token_ms"]
    assert within <= limit_ms < beyond


def test_a_combination_that_cannot_run_is_a_row_with_its_error(model):
    table = predict_generation(model, gpu="H100", gpus=[2, 3])
    assert table["error"].isna().tolist() == [True, False]
    assert table["gpus"].tolist() == [2, 3]
    with pytest.raises(GpucastError, match="3"):
        predict_generation(model, gpu="H100", gpus=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 2, "concurrency": 2}, "but not both"),
        ({"concurrency": 0}, "concurrency must be"),
        ({"batch": []}, "batch is an empty list"),
        ({"output_tokens": [8, -1]}, "output_tokens must be"),
        ({"precision": "fp32"}, "precision"),
        ({"engine": "vlm"}, "vllm"),
        ({"weights": "int3"}, "weights"),
        ({"engine": "transformers", "concurrency": 4}, "Give batch"),
        ({"max_token_ms": 0}, "max_token_ms must be a number above 0"),
        ({"rank": "cost"}, "needs prices"),
        ({"batch": [1, 2], "explain": True}, "explain is for one question"),
        ({"explain": True, "depth": 0}, "depth must be"),
        ({"batch": range(1, 1000), "prompt_tokens": range(1, 1000)}, "the limit is 200,000"),
    ],
)
def test_bad_input_is_refused_by_name(model, options, message):
    with pytest.raises(GpucastError, match=message):
        predict_generation(model, gpu="H100", **options)


def test_a_loaded_model_gets_the_answer_of_its_config(model):
    with torch.device("meta"):
        loaded = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model[3:]))
    own, named = (predict_generation(each, gpu="H100", batch=4) for each in (loaded, model))
    assert own.model == "LlamaForCausalLM"
    assert (own.token_ms, own.kv_cache_bytes) == (pytest.approx(named.token_ms), named.kv_cache_bytes)


def test_a_model_that_generates_nothing_is_refused():
    with pytest.raises(GpucastError, match="resnet50"):
        predict_generation("resnet50", gpu="H100")


def test_the_command_prints_the_answer_of_the_function(cli, model):
    flags = ("generation", model, "--gpu", "l4", "--prompt-tokens", 200, "--concurrency", 4, "--kv-cache", "fp8")
    expected = predict_generation(model, gpu="l4", prompt_tokens=200, concurrency=4, kv_cache="fp8")
    assert cli(*flags) == (0, f"{expected}\n", "")
    assert json.loads(cli(*flags, "--json")[1]) == json.loads(json.dumps(dataclasses.asdict(expected)))
    assert {"self_attn", "mlp", "lm_head"} <= set(cli(*flags, "--explain")[1].split())


def test_the_command_writes_a_table_as_text_csv_and_a_picture(cli, model, tmp_path):
    (tmp_path / "prices.csv").write_text("gpu,price_per_hour\nH100,3\n")
    flags = ("generation", model, "--gpu", "l4,h100", "--batch", "1,16", "--gpus", "1,3")
    files = ("--prices", tmp_path / "prices.csv", "--out", tmp_path / "rows.csv", "--plot", tmp_path / "plot.svg")
    code, out, error = cli(*flags, *files)
    assert code == 0, error
    assert "engine vllm" in out.splitlines()[0]
    assert "Failed:" in out
    assert "no price" in out
    rows = list(csv.DictReader(io.StringIO((tmp_path / "rows.csv").read_text())))
    asked = sorted((row["gpu"], row["batch"], row["gpus"]) for row in rows)
    assert asked == sorted(itertools.product(("L4", "H100-SXM"), ("1", "16"), ("1", "3")))
    assert float(rows[0]["token_low_ms"]) < float(rows[0]["token_ms"]) < float(rows[0]["token_high_ms"])
    picture = (tmp_path / "plot.svg").read_text()
    assert all(text in picture for text in ("tokens/s per user", "tokens/s per GPU", "Pareto front", "H100-SXM"))
