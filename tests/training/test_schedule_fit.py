"""The runs here are made up from a known schedule, so that the right answer is known."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from parallel_models import schedule_with
from toy_measurements import toy_row

import gpucast
from gpucast.dataset.language_models import decoder_recipe, training_workload
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.rows import to_row
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.parallel.coverage import parallel_warnings
from gpucast.parallel.schedule import Schedule
from gpucast.predictor.checkpoint import PACKAGED, load_checkpoint, save_checkpoint
from gpucast.predictor.intervals import ranges
from gpucast.training import schedule as fit
from gpucast.training.corpus import build_corpus
from gpucast.training.fit import with_schedule
from gpucast.training.schedule import schedule_cases
from gpucast.training.scoring import answer_rows
from gpucast.workload import Timing, Workload

pytest.importorskip("transformers")

SIZES = {"num_hidden_layers": 2, "hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 8192}
LLAMA = decoder_recipe("llama", 2048, vocab_size=1024, **SIZES)
MESHES = [{"gpus": 1}, {"gpus": 16, "strategy": "fsdp"}, {"gpus": 8, "tensor_parallel": 2, "pipeline_parallel": 2}]
SOURCES = ("a", "b", "c", "slow")
TRUTH = schedule_with(
    {"attention_factor": 4, "other_factor": 2}, "source-kernels/slow", schedule_with({"shard_copies": 12})
)


def row(source="", batch=4, recipe=LLAMA, **mesh):
    workload = training_workload(
        micro_batch=batch, global_batch=batch * 32, precision="mixed-bf16", network="infiniband-800g", **mesh
    )
    return Measurement(source=source, system="", recipe=recipe, workload=workload, device=find_device("a100"))


@functools.cache
def untaught():
    predictor = load_checkpoint()
    return replace(predictor, schedule=Schedule(), config=replace(predictor.config, data=()))


@functools.cache
def corpus():
    return build_corpus([row(source, batch, **mesh) for source in SOURCES for batch in (2, 8) for mesh in MESHES])


@functools.cache
def cases():
    """With errors of up to 2%, and one run that went wrong."""
    times_ms = answer_rows(replace(untaught(), schedule=TRUTH), corpus()).step_ms
    times_ms *= np.random.default_rng(0).uniform(0.98, 1.02, len(corpus()))
    times_ms[1] *= 5
    rows = [replace(each, latency_ms=ms) for each, ms in zip(corpus().rows, times_ms, strict=True)]
    return schedule_cases(untaught().ensemble, replace(corpus(), rows=rows))


@functools.cache
def taught():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fit, "ITERATIONS", 60)
        return with_schedule(untaught(), cases())


def test_a_user_gets_the_typical_framework_and_a_slow_one_keeps_its_own_terms():
    asked = build_corpus([row(source, **mesh) for source in ("", "slow") for mesh in MESHES])
    expected_ms = answer_rows(replace(untaught(), schedule=TRUTH), asked).step_ms
    assert (expected_ms[3:] > 1.3 * expected_ms[:3]).all()
    assert answer_rows(taught(), asked).step_ms == pytest.approx(expected_ms, rel=0.06)


def test_scaling_is_measured_against_the_answer_for_one_gpu():
    answers = answer_rows(taught(), build_corpus([row(**MESHES[2]), row(gpus=2)]))
    alone = build_corpus([replace(row(gpus=2), workload=row(gpus=2).workload.on_one_gpu())])
    assert answers.single_ms == pytest.approx([answer_rows(taught(), alone).step_ms[0]] * 2, rel=1e-5)


def test_an_unknown_framework_widens_the_interval():
    answers = answer_rows(taught(), build_corpus([row(source, **MESHES[1]) for source in ("a", "")]))
    known, unknown = np.diff(np.log(ranges(taught().intervals, answers.step_ms, answers.uncertainty)))[:, 0]
    assert unknown > known


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        (Recipe(model="torchvision:resnet18"), {"mode": "train", "precision": "amp-fp16"}),
        (LLAMA, {"mode": "train", "precision": "mixed-bf16", "accumulate": 2}),
        (LLAMA, {"precision": "bf16"}),
    ],
)
def test_a_users_step_on_one_gpu_keeps_its_time_and_interval(recipe, settings):
    asked = build_corpus([replace(row(gpus=1), recipe=recipe, workload=Workload(batch=8, **settings))])
    before, after = (
        ranges(each.intervals, answers.step_ms, answers.uncertainty)
        for each in (untaught(), taught())
        for answers in [answer_rows(each, asked)]
    )
    assert (before == after).all()


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"gpus": 8, "strategy": "fsdp"}, ""),
        ({"gpus": 4, "tensor_parallel": 2}, ""),  # part of a measured combination
        ({"gpus": 32, "strategy": "fsdp"}, "beyond the 16 that were measured with full sharding"),
        ({"gpus": 8, "strategy": "fsdp", "tensor_parallel": 2}, "No measurement backs tensor parallelism + full"),
        ({"gpus": 8, "strategy": "fsdp", "link": "pcie4"}, "No measurement backs full sharding + PCIe"),
    ],
)
def test_it_warns_only_where_no_run_backs_the_combination(mesh, message):
    ((setting, _, graph),) = build_corpus([row(**mesh)]).questions
    warnings = parallel_warnings(taught().schedule.measured, graph, setting.device, setting.workload)
    assert len(warnings) == bool(message)
    assert message in " ".join(warnings)


def test_a_checkpoint_keeps_the_schedule(tmp_path):
    save_checkpoint(taught(), tmp_path)
    loaded = load_checkpoint(tmp_path)
    assert (loaded.schedule.factors, loaded.intervals) == (taught().schedule.factors, taught().intervals)
    assert answer_rows(loaded, corpus()).step_ms == pytest.approx(answer_rows(taught(), corpus()).step_ms)
    index = tmp_path / "checkpoint.json"
    index.write_text(index.read_text().replace('"matmul_factor"', '"later_factor"', 1))
    with pytest.raises(gpucast.GpucastError, match="later_factor"):
        load_checkpoint(tmp_path)


def test_train_fits_the_heads_on_given_networks_and_keeps_those_exactly(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "ITERATIONS", 5)
    rows = [toy_row(2, "T4", gpus) for gpus in (1, 2, 16)]
    (data := tmp_path / "runs.jsonl").write_text("".join(json.dumps(to_row(each)) + "\n" for each in rows))
    code, _, error = cli("train", "--networks", PACKAGED, "--data", data, "--out", tmp_path / "out")
    assert code == 0, error
    before, after = load_checkpoint(), load_checkpoint(tmp_path / "out")
    for old, new in zip(before.ensemble.members, after.ensemble.members, strict=True):
        assert all((old.weights[name] == new.weights[name]).all() for name in old.weights)
    assert after.overhead == before.overhead
    assert max(after.schedule.measured.values()) == 16


def test_train_refuses_calibrated_networks(cli, tmp_path):
    code, _, error = cli("train", "--networks", Path(__file__).parents[1] / "compat/calibrated-v2", "--out", tmp_path)
    assert code == 2
    assert "is calibrated" in error


def test_a_vendors_tuned_runs_move_no_answer_of_a_user():
    tuned = [
        replace(case.row, source="vendor", timing=Timing(tuned=True), latency_ms=0.6 * case.row.latency_ms)
        for case in cases()[6:12]
    ]
    tuned = schedule_cases(untaught().ensemble, build_corpus(tuned))
    without, beside = (fit.fit_schedule(own, [], iterations=30) for own in (cases(), cases() + tuned))
    asked = [case.step for case in schedule_cases(untaught().ensemble, build_corpus([row(**each) for each in MESHES]))]
    assert without.time(asked) == beside.time(asked)
    found_ms = [step.latency_ms for step in beside.time([case.step for case in tuned])]
    assert found_ms == pytest.approx([case.row.latency_ms for case in tuned], rel=0.15)
