import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from builtin_rows import MODELS, write_builtin_rows

import gpucast
from gpucast.dataset.load import load_measurements
from gpucast.predictor.checkpoint import PACKAGED, load_checkpoint
from gpucast.profiling.plan import make_plan
from gpucast.training.calibrate import calibration_rows
from gpucast.training.corpus import build_corpus
from gpucast.training.scoring import answer_rows

ANOTHER_CPU = """
name = "Another CPU"
vendor = "CPU"
sm_count = 8
fp32_tflops = 2.0
memory_gb = 32
memory_gbps = 250
"""


def error(checkpoint, path, gpu):
    corpus = build_corpus(load_measurements([str(path)], gpu))
    step_ms = answer_rows(load_checkpoint(checkpoint), corpus, range(len(corpus))).step_ms
    return np.abs(step_ms / corpus.latency_ms - 1).mean()


def test_calibration_corrects_a_wrong_spec_sheet_and_leaves_other_devices_alone(cli, tmp_path):
    spec = tmp_path / "cpu.toml"
    spec.write_text(ANOTHER_CPU)
    seen, unseen = (
        write_builtin_rows(tmp_path / f"{index}.jsonl", models, lambda row: row | {"source": "crawl"})
        for index, models in enumerate((MODELS[:4], MODELS[4:]))
    )
    mine = tmp_path / "mine"
    code, out, _ = cli("calibrate", seen, "--gpu", spec, "--out", mine, "--json")
    assert code == 0
    (outcome,) = json.loads(out)
    assert outcome["mape_after"] < outcome["mape_before"] / 2
    assert error(mine, unseen, str(spec)) < 0.3 < error(None, unseen, str(spec))
    for gpu in ("h100", "rtx4080", "Core-i7-12700H"):
        assert gpucast.predict("resnet18", gpu=gpu, checkpoint=mine) == gpucast.predict("resnet18", gpu=gpu)
    assert not any("No model" in text for text in gpucast.predict("resnet18", gpu=spec, checkpoint=mine).warnings)


def test_calibration_learns_a_slow_link(cli, tmp_path):
    """The times are made up: the packaged checkpoint's own, with three times its exposed communication."""
    lines = ["model,gpu,mode,batch,gpus,latency_ms"]
    for model in ("resnet18", "resnet10t", "repvgg_a0", "lcnet_100"):
        for gpus in (1, 4):
            p = gpucast.predict(model, gpu="t4", mode="train", batch=16, gpus=gpus)
            lines.append(f"{model},t4,train,16,{gpus},{p.latency_ms + 2 * p.exposed_communication_ms}")
    (tmp_path / "times.csv").write_text("\n".join(lines))
    assert cli("calibrate", tmp_path / "times.csv", "--out", tmp_path / "mine")[0] == 0
    question = {"gpu": "t4", "mode": "train", "batch": 16, "gpus": 2}
    before = gpucast.predict("resnet34", **question).exposed_communication_ms
    after = gpucast.predict("resnet34", checkpoint=tmp_path / "mine", **question).exposed_communication_ms
    assert after == pytest.approx(3 * before, rel=0.15)

    # It keeps its rows, so another network can be fitted to them with nothing but the folder.
    other = ("--checkpoint", Path(__file__).parents[1] / "compat" / "trained-v1")
    assert cli("calibrate", tmp_path / "mine", *other, "--out", tmp_path / "refitted")[0] == 0
    assert cli("calibrate", tmp_path / "times.csv", *other, "--out", tmp_path / "direct")[0] == 0
    refitted, direct = (
        gpucast.predict("resnet34", checkpoint=tmp_path / name, **question) for name in ("refitted", "direct")
    )
    assert refitted.latency_ms == pytest.approx(direct.latency_ms, rel=0.01)


def test_too_few_rows_and_a_trained_checkpoint_in_the_way_are_refused(cli, tmp_path):
    path = tmp_path / "times.csv"
    path.write_text("model,gpu,batch,latency_ms\nresnet18,t4,64,70\n")
    assert "needs 4 timed rows" in cli("calibrate", path, "--out", tmp_path / "mine")[2]
    assert "holds a trained checkpoint" in cli("calibrate", path, "--out", PACKAGED)[2]


def step_table(path, gpu, batches=(16, 32, 64, 128), extra=()):
    """The times are made up: the packaged checkpoint's own, 1.3 times as long."""
    times = {batch: 1.3 * gpucast.predict("resnet18", gpu=gpu, batch=batch).latency_ms for batch in batches}
    lines = [f"resnet18,{gpu},{batch},{ms},," for batch, ms in times.items()]
    path.write_text("\n".join(["model,gpu,batch,latency_ms,gpus,link", *lines, *extra]))
    return path


def test_rows_that_come_in_two_calls_give_what_they_give_in_one(cli, tmp_path):
    tables = [step_table(tmp_path / f"{gpu}.csv", gpu) for gpu in ("t4", "l4")]
    tables.append(step_table(tmp_path / "more.csv", "t4", (4, 8)))
    for table in tables:
        assert cli("calibrate", table, "--out", tmp_path / "apart")[0] == 0
    assert cli("calibrate", *tables[::-1], "--out", tmp_path / "together")[0] == 0
    for gpu in ("t4", "l4"):
        apart, together = (
            gpucast.predict("resnet18", gpu=gpu, batch=48, checkpoint=tmp_path / each) for each in ("apart", "together")
        )
        assert apart.latency_range_ms == pytest.approx(together.latency_range_ms, rel=1e-4)
        assert apart.latency_ms == pytest.approx(1.3 * gpucast.predict("resnet18", gpu=gpu, batch=48).latency_ms, 0.05)
    assert len(calibration_rows(tmp_path / "apart")) == 10


def test_a_calibration_without_rows_is_added_to_and_never_replaced(cli, tmp_path):
    mine = shutil.copytree(Path(__file__).parents[1] / "compat" / "calibrated-v1", tmp_path / "mine")
    before = gpucast.predict("resnet18", gpu="RTX-A6000", checkpoint=mine)
    table = step_table(tmp_path / "times.csv", "t4")
    assert "Leave --checkpoint out" in cli("calibrate", table, "--checkpoint", PACKAGED, "--out", mine)[2]
    assert cli("calibrate", table, "--out", mine)[0] == 0
    assert gpucast.predict("resnet18", gpu="RTX-A6000", checkpoint=mine) == before
    assert list(load_checkpoint(mine).calibrations) == ["RTX-A6000", "T4"]
    assert cli("calibrate", step_table(table, "RTX-A6000"), "--out", mine)[0] == 0
    assert "does not hold the measurements of the RTX-A6000" in cli("calibrate", mine, "--out", tmp_path / "new")[2]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("resnet18,t4,8192,9000,,", "does not fit on the T4"),
        ("resnet18,t4,64,70000,,", "cannot have a latency_ms of 70000"),
        ("resnet18,t4,256,0.25,,", "cannot take 0.25 ms"),
        ("resnet18,t4,64,70,2,nvlink", "NVLink"),
    ],
)
def test_a_step_that_cannot_have_happened_is_refused_by_its_line(cli, tmp_path, line, reason):
    code, _, error = cli("calibrate", step_table(tmp_path / "times.csv", "t4", extra=[line]), "--out", tmp_path / "out")
    assert code == 2
    assert "times.csv, line 6: " in error
    assert reason in error
    assert not (tmp_path / "out").exists()


def test_the_suggested_plan_is_twenty_varied_cases_that_the_crawler_reads(cli, tmp_path):
    assert cli("calibrate", "--gpu", "p4", "--suggest", tmp_path / "plan.toml")[0] == 0
    cases = make_plan({"device": "cpu"}, tmp_path / "plan.toml").cases
    assert len(cases) == 20
    assert {case.workload.mode for case in cases} == {"infer", "train"}
    assert len({case.recipe.model for case in cases}) >= 5
    assert len({case.workload.batch for case in cases}) >= 3


def test_calibration_reports_the_speed_of_the_host(cli, tmp_path):
    """The times are made up: the packaged checkpoint's own, on a host that is 1.7 times as fast."""
    table = gpucast.sweep(MODELS[:4], gpu="rtx4090", batch=[1, 4, 256], host=1.7)
    table[["model", "gpu", "batch", "latency_ms"]].to_csv(tmp_path / "times.csv", index=False)
    [report] = json.loads(cli("calibrate", tmp_path / "times.csv", "--out", tmp_path / "mine", "--json")[1])
    assert report["host"] == pytest.approx(1.7, rel=0.1)
    calibrated, given = (
        gpucast.predict("resnet34", gpu="rtx4090", checkpoint=tmp_path / "mine", **host) for host in ({}, {"host": 1.7})
    )
    assert calibrated.latency_ms == pytest.approx(given.latency_ms, rel=0.1)
