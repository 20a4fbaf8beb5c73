"""What each release answered, from the checkpoints and graphs that it stored.

Those checkpoints are tiny and only show the formats. The serving times in calibrated-v2 and -v3 are made up.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpucast
from gpucast.graph.cache import decode
from gpucast.parallel.schedule import origins_of as origins_of_run
from gpucast.predictor.checkpoint import load_checkpoint, save_checkpoint
from gpucast.workload import Timing, Workload

COMPAT = Path(__file__).parent / "compat"
CASES = [json.loads(line) for path in sorted(COMPAT.glob("answers-v*.jsonl")) for line in path.read_text().splitlines()]


def answer(case, checkpoint, monkeypatch):
    version = case["checkpoint"].rpartition("-")[2]
    graph = decode((COMPAT / f"graphs-{version}" / f"{case['graph']}.json.z").read_bytes())
    monkeypatch.setattr("gpucast.forecast.traced_model.build_graph", lambda *_, **__: graph)
    # Version 1 assumed this node where a question named none.
    node = {"gpus_per_node": 8, "network": "infiniband-100g"} if version == "v1" else {}
    return gpucast.predict("stored", checkpoint=checkpoint, **node | case["question"])


@pytest.mark.parametrize("name", ["trained-v1", "calibrated-v1", "calibrated-v2", "calibrated-v3"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_released_checkpoint_gives_its_one_gpu_answers_on_stored_graphs(name, saved_again, monkeypatch, tmp_path):
    save_checkpoint(load_checkpoint(COMPAT / name), tmp_path)
    cases = [case for case in CASES if case["checkpoint"] == name and "gpus" not in case["question"]]
    assert len(cases) >= 5
    for case in cases:
        prediction = answer(case, tmp_path if saved_again else COMPAT / name, monkeypatch)
        released, fields = (
            case["answer"],
            ["latency_ms", "latency_range_ms", "peak_allocated_bytes", "peak_device_bytes"],
        )
        if case["graph"] == "llama-train":
            # Version 2 sent a language model through its schedule on one GPU too. These were its network's times.
            released = released | {"latency_ms": 43.450281 if "fused_kernels" in case["question"] else 77.808276}
            fields.remove("latency_range_ms")
        for field in fields:
            # Times may differ in the rounding of float32, and bytes not at all.
            expected = pytest.approx(released[field], rel=1e-4 * field.endswith("_ms"))
            assert getattr(prediction, field) == expected, (field, case["question"])
        if "energy_j" in released:
            assert prediction.energy_j == pytest.approx(released["energy_j"], rel=1e-4)


@pytest.mark.parametrize("case", [case for case in CASES if "gpus" in case["question"]])
def test_on_several_gpus_todays_schedule_stays_near_a_released_answer(case, monkeypatch):
    prediction = answer(case, COMPAT / case["checkpoint"], monkeypatch)
    # Version 1 had no measurement of a divided model, and left out the host's work for its collectives.
    most = 3.5 if case["checkpoint"].endswith("v1") and prediction.strategy not in ("ddp", "dp") else 1.3
    assert 1 / most < prediction.latency_ms / case["answer"]["latency_ms"] < most
    assert 0 < prediction.scaling_efficiency <= 1.2


@pytest.mark.parametrize("name", ["checkpoint-v1", "trained-v1", "calibrated-v1", "calibrated-v2", "calibrated-v3"])
def test_every_stored_weight_is_kept(name, tmp_path):
    save_checkpoint(load_checkpoint(COMPAT / name), tmp_path)
    stored, saved = (load_file(next(folder.glob("*.safetensors"))) for folder in (COMPAT / name, tmp_path))
    schedule = load_checkpoint(tmp_path).schedule
    for key, values in stored.items():
        if key.endswith("measured_gpus"):
            assert set(values) <= {0, *schedule.measured.values()}
        elif not key.endswith("log_values"):
            assert np.isin(values, saved[key]).all(), key
        elif name.endswith("v1"):
            typical = np.log(list(schedule.factors.value_of().values()))
            assert np.abs(values[:, None] - typical).min(1).max() < 1e-6, key


def test_the_two_models_of_version_2_become_one_schedule():
    folder = COMPAT / "calibrated-v2"
    index, weights = json.loads((folder / "checkpoint.json").read_text()), load_file(next(folder.glob("*.safetensors")))
    old, name = index["schedule"], "ddp.constants.log_values"
    head = dict(zip(index["columns"][name], np.exp(weights[f"scaling.{name}"]), strict=True))
    schedule = load_checkpoint(folder).schedule
    typical, theirs = (
        schedule.factors.value_of(),
        schedule.factors.value_of(*origins_of_run(Workload(), Timing(), "fms", "L40", False)),
    )
    for key in ("matmul_factor", "other_factor", "step_ms", "shard_copies", "tensor_call_ms", "ring_hop_us"):
        assert theirs[key] == pytest.approx(
            old["constants"][key] * old["terms"]["fms"][key] * old["terms"]["fms/L40"][key]
        )
    assert typical["matmul_factor"] == 1
    assert typical["slowdown"] == pytest.approx(head["slowdown"])
    assert typical["jitter"] == pytest.approx(head["jitter"] * old["constants"]["jitter"] / 0.004)
    assert old["measured"].items() <= schedule.measured.items()


def test_a_checkpoint_of_version_2_opens_whole(tmp_path):
    save_checkpoint(load_checkpoint(COMPAT / "calibrated-v2"), tmp_path)
    stored, saved = (
        json.loads((each / "checkpoint.json").read_text()) for each in (COMPAT / "calibrated-v2", tmp_path)
    )
    assert "calibration/L40S/vllm" in stored["generation"]["terms"]
    for part in ("overhead", "scope"):
        assert stored[part].items() <= saved[part].items(), part
    for part in ("terms", "measured"):
        assert stored["generation"][part] == saved["generation"][part]
    (rows,) = tmp_path.glob("calibration-*.jsonl")
    kept = [row for calibration in stored["calibrations"].values() for row in calibration["rows"]]
    assert list(map(json.loads, rows.read_text().splitlines())) == kept

    predictor, old = load_checkpoint(tmp_path), stored["intervals"]
    for origins, expected in (
        (["output/latency_ms"], stored["generation"]["intervals"]["latency_ms"]),
        (["output/step_ms"], {name: old[name] for name in ("always", "communication", "few_families")}),
        (["output/step_ms", "divided/known-source"], {"communication": old["language_communication"]}),
    ):
        weights = predictor.intervals.value_of(*origins)
        assert {name: weights[name] for name in expected} == pytest.approx(expected)
    cpu, l40s = stored["calibrations"]
    assert (list(predictor.calibrations), l40s) == ([cpu], "L40S")


def test_a_checkpoint_of_version_3_opens_whole(tmp_path):
    folder = COMPAT / "calibrated-v3"
    save_checkpoint(load_checkpoint(folder), tmp_path)
    stored, saved = (json.loads((each / "checkpoint.json").read_text()) for each in (folder, tmp_path))
    for part in ("config", "vocabulary", "scope", "schedule", "generation", "power", "intervals", "overhead"):
        assert stored[part].items() <= saved[part].items(), part
    assert stored["calibrations"] == saved["calibrations"]
    for kind in ("training", "calibration"):
        (rows,) = folder.glob(f"{kind}-*.jsonl")
        assert (tmp_path / rows.name).read_bytes() == rows.read_bytes()


@pytest.mark.parametrize("name", ["calibrated-v2", "calibrated-v3"])
def test_a_calibration_is_refitted_from_the_rows_that_it_kept(name, cli, tmp_path):
    code, out, error = cli("calibrate", COMPAT / name, "--out", tmp_path, "--json")
    assert code == 0, error
    assert sorted(each["rows"] for each in json.loads(out)) == [4, 6]


def test_a_released_calibration_still_serves_an_edited_spec_of_its_gpu(tmp_path):
    spec = tmp_path / "mine.toml"
    spec.write_text('name = "RTX-A6000"\nfp32_tflops = 38.7\nfp16_tflops = 155\nmemory_gb = 48\nmemory_gbps = 700\n')
    for checkpoint, measured in ((COMPAT / "calibrated-v1", True), (None, False)):
        warnings = gpucast.predict("resnet18", gpu=spec, checkpoint=checkpoint).warnings
        assert ("No model was measured" not in " ".join(warnings)) == measured


def test_a_released_calibration_says_that_it_cannot_be_refitted(cli, tmp_path):
    code, _, error = cli("calibrate", COMPAT / "calibrated-v1", "--out", tmp_path)
    assert code == 2
    assert "Give the measurement files" in error


@pytest.mark.parametrize(
    "settings", [{"tensor_parallel": 2}, {"pipeline_parallel": 2, "strategy": "zero1"}, {"fused_kernels": True}]
)
def test_a_network_of_version_1_goes_through_todays_transforms_and_schedule(settings):
    question = {"gpu": "a100", "batch": 256, "mode": "train", "gpus": 4, **settings}
    old, new = (gpucast.predict("vit_b_16", checkpoint=each, **question) for each in (COMPAT / "trained-v1", None))
    assert old.peak_allocated_bytes == new.peak_allocated_bytes
    assert old.scaling_efficiency == pytest.approx(new.scaling_efficiency, abs=0.1)


def test_a_network_of_version_1_predicts_generation_no_faster_than_the_weights_are_read():
    pytest.importorskip("transformers")
    prediction = gpucast.predict_generation("llama-3.2-1b", gpu="a100", checkpoint=COMPAT / "trained-v1")
    reading_ms = 2 * 1.236e9 / 2039e6
    assert reading_ms < prediction.token_ms < 5 * reading_ms
