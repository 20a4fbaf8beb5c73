import json
import shutil
from pathlib import Path

import pytest

import gpucast
from gpucast.factors import Factor
from gpucast.gnn import network
from gpucast.parallel.schedule import FACTORS
from gpucast.predictor.checkpoint import INDEX, PACKAGED, load_checkpoint, save_checkpoint

COMPAT = Path(__file__).parents[1] / "compat"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(PACKAGED, tmp_path / "copy"))


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index)
    (folder / INDEX).write_text(json.dumps(index))


def weights(folder):
    return next(folder.glob("*.safetensors"))


def test_the_packaged_checkpoint_is_small():
    assert sum(path.stat().st_size for path in PACKAGED.iterdir()) < 5e6


def test_saving_and_loading_changes_no_prediction(tmp_path):
    save_checkpoint(load_checkpoint(), tmp_path)
    question = {"gpu": "l4", "batch": 8, "mode": "train", "gpus": 4}
    assert gpucast.predict("resnet18", checkpoint=tmp_path, **question) == gpucast.predict("resnet18", **question)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda folder: (folder / INDEX).unlink(), "no checkpoint"),
        (lambda folder: (folder / INDEX).write_text('{"version": 1, "weig'), "damaged"),
        (lambda folder: (folder / INDEX).write_text("[]"), "damaged"),
        (lambda folder: weights(folder).unlink(), "is missing"),
        (lambda folder: weights(folder).write_bytes(weights(folder).read_bytes()[:-9] + b"\0" * 8 + b"\1"), "checksum"),
        (lambda folder: edit_index(folder, lambda index: index.update(version=99)), "Upgrade gpucast"),
        (lambda folder: edit_index(folder, lambda index: index.pop("intervals")), "lacks 'intervals'"),
        (lambda folder: edit_index(folder, lambda index: index["config"].update(width=8)), "damaged"),
        (lambda folder: edit_index(folder, lambda index: index["config"].update(members=9)), "damaged"),
    ],
)
def test_a_bad_checkpoint_is_an_error(copy, harm, cause):
    harm(copy)
    with pytest.raises(gpucast.GpucastError, match=cause):
        gpucast.predict("resnet18", gpu="t4", checkpoint=copy)


def test_a_checkpoint_of_format_1_still_gives_its_one_gpu_answers():
    folder = COMPAT / "checkpoint-v1"
    for case in json.loads((folder / "answers.json").read_text()):
        if "gpus" not in case["question"]:
            prediction = gpucast.predict(checkpoint=folder, **case["question"])
            assert prediction.latency_ms == pytest.approx(case["latency_ms"], rel=1e-3)


def test_a_feature_that_a_checkpoint_lacks_has_zero_weight_and_a_constant_its_prior(tmp_path, monkeypatch):
    old = load_checkpoint()
    save_checkpoint(old, tmp_path)
    monkeypatch.setattr(network, "KERNEL_FEATURES", ("later", *network.KERNEL_FEATURES))
    monkeypatch.setitem(FACTORS, "later_ms", Factor(7))
    new = load_checkpoint(tmp_path)
    before, after = (each.ensemble.members[0].weights["read_kernel.weight"] for each in (old, new))
    assert not after[:, 0].any()
    assert (after[:, 1:] == before).all()
    assert new.schedule.factors.value_of()["later_ms"] == pytest.approx(7)


def test_a_feature_that_this_release_lacks_is_named(tmp_path):
    save_checkpoint(load_checkpoint(), tmp_path)
    edit_index(tmp_path, lambda index: index["columns"]["read_load.weight"].__setitem__(0, "later"))
    with pytest.raises(gpucast.GpucastError, match="'later'"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("checkpoint", [True, 3, ["a"]])
def test_a_checkpoint_of_the_wrong_type_names_the_keyword(checkpoint):
    with pytest.raises(gpucast.GpucastError, match="checkpoint must be"):
        gpucast.predict("resnet18", gpu="t4", checkpoint=checkpoint)
