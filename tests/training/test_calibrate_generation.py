"""The times are made up: the packaged checkpoint's own, changed by a known amount."""

import itertools
import json
import shlex
import shutil
from pathlib import Path

import pytest

import gpucast
from gpucast.dataset.rows import from_row
from gpucast.predictor.checkpoint import PACKAGED, load_checkpoint
from gpucast.training.calibrate import calibration_rows
from gpucast.training.generation_head import answer_generations, generation_cases

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "config.json"
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2, **SIZES}
    path.write_text(json.dumps(config))
    return f"hf:{path}"


def predicted(model, checkpoint=None, **keys):
    keys = {"gpu": "L4", "engine": "vllm", "batch": 6, "prompt_tokens": 300, "output_tokens": 50} | keys
    predictor = load_checkpoint(checkpoint)
    row = from_row({"model": model, "steady": keys["engine"] != "transformers", **keys})
    return answer_generations(predictor, generation_cases(predictor, [row]))[0]


def serving_table(path, model, batches=(1, 4, 16), unit="ms", gpu="L4", engine="vllm", first_unit="ms"):
    """Of a server that is 1.4 times as slow as expected, and runs an old version."""
    lines = [f"Model,GPU,Engine,ISL,OSL,Concurrency,TTFT ({first_unit}),TPOT ({unit})"]
    for batch, prompt in itertools.product(batches, (128, 1024)):
        answer = predicted(model, batch=batch, prompt_tokens=prompt, gpu=gpu, engine=engine)
        times = f"{1.4 * answer.first_token_ms},{1.4 * answer.token_ms}"
        lines.append(f"{model},{gpu},{engine} 0.6.3,{prompt},50,{batch},{times}")
    path.write_text("\n".join(lines))
    return path


def test_serving_runs_correct_their_engine_on_their_device_alone(cli, tmp_path, model):
    mine = tmp_path / "mine"
    code, out, _ = cli("calibrate", serving_table(tmp_path / "runs.csv", model), "--out", mine, "--json")
    (report,) = json.loads(out)
    assert (code, report["gpu"], report["engines"], report["rows"]) == (0, "L4", ["vllm"], 6)
    assert report["mape_before"] == pytest.approx(100 * (1 - 1 / 1.4), abs=0.5)
    assert report["mape_after"] < 5
    assert report["first_token_mape_after"] < report["first_token_mape_before"] / 2
    assert predicted(model, mine).token_ms == pytest.approx(1.4 * predicted(model).token_ms, rel=0.05)
    for other in ({"gpu": "L40S"}, {"engine": "sglang"}):
        assert predicted(model, mine, **other).token_ms == predicted(model, **other).token_ms
    assert gpucast.predict("resnet18", gpu="L4", checkpoint=mine) == gpucast.predict("resnet18", gpu="L4")

    # It keeps its rows: they can refit another checkpoint, and later ones are added to them.
    assert [row.generation.engine_version for row in calibration_rows(mine)] == ["0.6.3"] * 6
    more = serving_table(tmp_path / "more.csv", model, batches=(16, 32))
    assert "L4: 8 generation runs under vllm" in cli("calibrate", more, "--checkpoint", mine, "--out", mine)[1]


def benchmark_result(answer, factor):
    """What `vllm bench serve` saves for the answer's own command, on a server that takes `factor` times as long."""
    words = shlex.split(answer.benchmark)
    flags = dict(itertools.pairwise(words))
    count, concurrency = int(flags["--num-prompts"]), flags.get("--max-concurrency")
    return {
        **{"date": "20260101-120000", "backend": "openai", "label": None, "model_id": flags["--model"]},
        **dict(word.split("=") for word in words[words.index("--metadata") + 1 :]),
        **{"num_prompts": count, "completed": count, "failed": 0, "duration": 60.0, "burstiness": 1.0},
        "request_rate": float(flags["--request-rate"]) if "--request-rate" in flags else "inf",
        "max_concurrency": concurrency and int(concurrency),
        "total_input_tokens": count * int(flags["--random-input-len"]),
        "total_output_tokens": count * int(flags["--random-output-len"]),
        **{"median_ttft_ms": factor * answer.first_token_p50_ms, "mean_tpot_ms": factor * answer.token_ms},
    }


@pytest.mark.parametrize("load", [{"concurrency": 8}, {"request_rate": 2.0}])
def test_one_result_of_the_printed_benchmark_calibrates_its_question(cli, tmp_path, model, load):
    asked = {"gpu": "L4", "weights": "fp8", "length_spread": 0.5, "requests": 80, **load}
    before = gpucast.predict_generation(model, **asked)
    (path := tmp_path / "vllm-result.json").write_text(json.dumps(benchmark_result(before, 1.3)))
    assert "Give --gpu" in cli("calibrate", path, "--out", tmp_path / "mine")[2]
    code, out, error = cli("calibrate", path, "--gpu", "L4", "--out", tmp_path / "mine")
    assert (code, "1 generation run under vllm" in out) == (0, True), error
    after = gpucast.predict_generation(model, checkpoint=tmp_path / "mine", **asked)
    assert after.token_ms == pytest.approx(1.3 * before.token_ms, rel=0.08)
    (row,) = calibration_rows(tmp_path / "mine")
    assert (row.workload.weights, row.generation.length_spread, row.generation.requests) == ("fp8", 0.5, 80)


def test_a_crawl_may_hold_generation_beside_fine_tuning(cli, tmp_path, model):
    rows = []
    for batch in (1, 2, 4, 8):
        answer = predicted(model, engine="transformers", batch=batch)
        times = {name: 1.3 * getattr(answer, name) for name in ("first_token_ms", "token_ms", "latency_ms")}
        rows.append({"engine": "transformers", "prompt_tokens": 300, "output_tokens": 50, "batch": batch, **times})
        tuning = {"mode": "train", "precision": "bf16", "lora": 8, "lora_targets": ["q_proj"], "recompute": "full"}
        tuning |= {"weights": "nf4", "fused_kernels": True, "seq_len": 512, "batch": batch}
        for layout in ({}, {"gpus": 4, "strategy": "zero3"})[: 1 + (batch == 8)]:
            step_ms = gpucast.predict(model, gpu="L4", **tuning, **layout).latency_ms
            rows.append(tuning | layout | {"latency_ms": 1.3 * step_ms})
    (tmp_path / "runs.jsonl").write_text(
        "".join(json.dumps(row | {"model": model, "gpu": "L4"}) + "\n" for row in rows)
    )
    steps, generation = json.loads(cli("calibrate", tmp_path / "runs.jsonl", "--out", tmp_path / "mine", "--json")[1])
    assert (steps["rows"], generation["rows"]) == (5, 4)
    for report in (steps, generation):
        assert report["mape_before"] == pytest.approx(100 * (1 - 1 / 1.3), abs=0.5)
        assert report["mape_after"] < 10
    assert len(calibration_rows(tmp_path / "mine")) == 9


def test_times_in_the_wrong_unit_are_refused(cli, tmp_path, model):
    def message(**table):
        return cli("calibrate", serving_table(tmp_path / "runs.csv", model, **table), "--out", tmp_path / "mine")[2]

    for unit in ("us", "s"):
        assert "runs.csv, line " in (text := message(unit=unit))
        assert "cannot have a token_ms of" in text
        assert "cannot have a first_token_ms of" in message(first_unit=unit)
    assert not (tmp_path / "mine").exists()


def test_runs_that_cannot_have_happened_are_refused_by_their_line(cli, tmp_path, model):
    def outcome(line):
        path = serving_table(tmp_path / "runs.csv", model)
        path.write_text(f"{path.read_text()}\n{line}")
        return cli("calibrate", path, "--out", tmp_path / "mine")[::2]

    large = json.loads(Path(model.removeprefix("hf:")).read_text()) | {"vocab_size": 4_000_000}
    (tmp_path / "large.json").write_text(json.dumps(large))
    for line, reason in (
        (f"hf:{tmp_path / 'large.json'},L4,vllm,128,50,1,90,60", "does not fit on the L4"),
        (f"{model},Core-i7-12700H,vllm,128,50,1,90,60", "only the engine transformers"),
        (f"{model},MI300X,tensorrt-llm 0.11,128,50,1,9,2", "does not run on AMD's"),
        (f"{model},V100,vllm,128,50,1,9,2", "give that as engine_version"),
    ):
        code, error = outcome(line)
        assert code == 2
        assert "runs.csv, line 8: " in error
        assert reason in error
        assert not (tmp_path / "mine").exists()
    code, error = outcome("no-such-model,L4,vllm,128,50,1,90,60")
    assert (code, "Left out 1 of user's rows" in error) == (0, True)
    assert len(calibration_rows(tmp_path / "mine")) == 6


def test_an_old_release_is_calibrated_on_a_gpu_that_the_newest_has_dropped(cli, tmp_path, model):
    lines = [f"{model},V100,vllm 0.6.3,128,50,{users},{20 * users},{2 + users}" for users in (1, 2, 3, 4)]
    (tmp_path / "runs.csv").write_text("\n".join(["model,gpu,engine,isl,osl,concurrency,ttft_ms,tpot_ms", *lines]))
    assert cli("calibrate", tmp_path / "runs.csv", "--out", tmp_path / "mine")[0] == 0
    assert {row.workload.precision for row in calibration_rows(tmp_path / "mine")} == {"fp16"}
    asked = {"gpu": "V100", "prompt_tokens": 128, "output_tokens": 50, "concurrency": 2}
    assert gpucast.predict_generation(model, checkpoint=tmp_path / "mine", **asked).token_ms == pytest.approx(4, 0.2)
    table = gpucast.predict_generation(
        model, gpu=["V100", "L4"], engine=["vllm", "sglang"], checkpoint=tmp_path / "mine"
    )
    assert list(table["calibrated"]) == [True, False, False, False]
    assert list(table["error"].notna()) == [False, True, False, False]
    assert "calibrated" in cli("generation", model, "--gpu", "V100,L4", "--checkpoint", tmp_path / "mine")[1]


def test_another_engine_keeps_its_warnings_and_its_intervals(cli, tmp_path, model):
    mine = tmp_path / "mine"
    assert cli("calibrate", serving_table(tmp_path / "runs.csv", model, gpu="MI300X"), "--out", mine)[0] == 0
    before = gpucast.predict_generation(model, gpu="MI300X", engine="transformers")
    assert any("AMD" in text for text in before.warnings)
    assert gpucast.predict_generation(model, gpu="MI300X", engine="transformers", checkpoint=mine) == before
    assert not any("AMD" in text for text in gpucast.predict_generation(model, gpu="MI300X", checkpoint=mine).warnings)


def test_later_calibrations_into_a_folder_keep_the_earlier_ones(cli, tmp_path, model):
    mine, asked = tmp_path / "mine", [{}, {"gpu": "L40S"}, {"engine": "sglang"}]
    answers = []
    for number, keys in enumerate(asked):
        assert cli("calibrate", serving_table(tmp_path / f"{number}.csv", model, **keys), "--out", mine)[0] == 0
        answers.append(predicted(model, mine, **keys))
    assert [predicted(model, mine, **keys) for keys in asked] == answers
    assert len(calibration_rows(mine)) == 18

    # A file that is given again adds nothing, and another checkpoint takes over all the rows.
    assert cli("calibrate", tmp_path / "0.csv", "--out", mine)[0] == 0
    assert [predicted(model, mine, **keys) for keys in asked] == answers
    assert cli("calibrate", tmp_path / "0.csv", "--checkpoint", PACKAGED, "--out", mine)[0] == 0
    assert [predicted(model, mine, **keys) for keys in asked] == answers
    assert len(calibration_rows(mine)) == 18
    assert len(list(mine.iterdir())) == 3


def test_later_steps_leave_a_devices_generation_calibrated(cli, tmp_path, model):
    mine = tmp_path / "mine"
    assert cli("calibrate", serving_table(tmp_path / "runs.csv", model), "--out", mine)[0] == 0
    steps = gpucast.sweep("resnet18", gpu="L4", batch=[32, 64, 128, 256], precision="fp16")
    steps = steps[["model", "gpu", "batch", "precision"]].assign(latency_ms=1.3 * steps["latency_ms"])
    steps.to_csv(tmp_path / "steps.csv", index=False)
    assert cli("calibrate", tmp_path / "steps.csv", "--out", mine)[0] == 0
    assert predicted(model, mine).token_ms == pytest.approx(1.4 * predicted(model).token_ms, rel=0.05)
    assert len(calibration_rows(mine)) == 10


def test_a_refit_that_would_lose_a_device_is_refused(cli, tmp_path, model):
    moved, mine = Path(shutil.copy(model.removeprefix("hf:"), tmp_path)), tmp_path / "mine"
    assert cli("calibrate", serving_table(tmp_path / "0.csv", f"hf:{moved}"), "--out", mine)[0] == 0
    moved.unlink()
    other = serving_table(tmp_path / "1.csv", model, gpu="L40S")
    assert "on the L4, and has 0" in cli("calibrate", other, "--checkpoint", PACKAGED, "--out", mine)[2]
    assert cli("calibrate", other, "--out", mine)[0] == 0
    assert predicted(model, mine).token_ms == pytest.approx(1.4 * predicted(model).token_ms, rel=0.05)
