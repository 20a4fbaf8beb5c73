import dataclasses
import json
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from graph_helpers import kinds_of

from gpucast import GpucastError
from gpucast.capture.trace.training import training_loss
from gpucast.graph import cache
from gpucast.models import build
from gpucast.models.build import build_graph, graph_key
from gpucast.models.load import load_model
from gpucast.models.names import list_image_models
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

SMALL = Recipe(model="test_resnet")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("model", "flops", "parameters"),
    [
        ("resnet50", 8_178_368_512, 25_557_032),
        ("torchvision:resnet50", 8_178_368_512, 25_557_032),
        ("vit_base_patch16_224.augreg_in1k", 35_127_656_448, 86_567_656),
        ("vit_b_16", 35_127_656_448, 86_567_656),
    ],
)
def test_flops_and_parameters_of_named_models(model, flops, parameters):
    graph = build_graph(Recipe(model=model), Workload())
    assert (graph.forward_flops(1), graph.forward_flops(64), graph.parameters) == (flops, 64 * flops, parameters)
    assert (graph.only_batch, graph.warnings) == (None, ())
    assert all(kernel.known for kernel in graph.kernels)


def test_explicit_attention_does_the_same_work_in_more_kernels():
    fused, explicit = (
        build_graph(Recipe(model="test_vit", size=64, attention=attention), Workload())
        for attention in ("fused", "explicit")
    )
    assert fused.forward_flops(1) == explicit.forward_flops(1)
    assert kinds_of(fused)["attention"] == kinds_of(explicit)["softmax"] == 6
    assert kinds_of(explicit)["attention"] == 0


def test_reparameterizing_folds_the_branches():
    graph = build_graph(Recipe(model="repvgg_a2", reparameterize=True), Workload())
    assert (round(graph.parameters / 1e6, 1), kinds_of(graph)["batch_norm"]) == (25.5, 0)


@pytest.mark.parametrize(
    ("recipe", "parameters"),
    [
        (Recipe(model="torchvision:regnet_y_400mf"), 4_344_144),  # its constructor reads tensors
        (Recipe(model="torchvision:resnet18", config='{"num_classes": 10}'), 11_181_642),
        (Recipe(model="torchvision:r3d_18"), 33_371_472),
        (Recipe(model="torchvision:lraspp_mobilenet_v3_large"), 3_221_538),
        (Recipe(model="torchvision:fasterrcnn_mobilenet_v3_large_320_fpn", size=64), 19_415_354),
        (Recipe(model="gpucast.graph.zoo:cifar_resnet18"), 11_173_962),
    ],
)
def test_other_kinds_of_model_train(recipe, parameters):
    graph = build_graph(recipe, Workload(batch=2, mode="train", precision="amp-fp16"))
    assert graph.parameters == pytest.approx(parameters, rel=0.002)
    assert kinds_of(graph, "backward")["conv"] > kinds_of(graph, "forward")["conv"]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Recipe(model="resnet500"), "Unknown model 'resnet500'. Did you mean resnet50"),
        (Recipe(model="timm:alexnet"), "Unknown model"),
        (Recipe(model="alexnet", size=16), r"1x3x16x16.*too small"),
        (Recipe(model="resnet18", input=("1x3",)), "input is for a factory"),
        (Recipe(model="net.py"), "net.py:build"),
    ],
)
def test_errors_name_the_cause(recipe, message):
    with pytest.raises(GpucastError, match=message):
        build_graph(recipe, Workload())


def test_a_real_model_runs_and_trains():
    model, args, kwargs = load_model(SMALL, 2, "cpu")
    training_loss(model(*args, **kwargs)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_globs():
    assert list_image_models("resnet1?") == ["resnet18"]
    assert list_image_models("alexn*") == list_image_models("torchvision:alex*") == ["torchvision:alexnet"]


def test_workloads_share_a_key_exactly_when_they_share_a_graph():
    key = graph_key(SMALL, Workload())
    for change in ({"batch": 8}, {"precision": "tf32"}, {"compile": True}, {"optimizer": "sgd"}, {"gpus": 2}):
        assert graph_key(SMALL, Workload(**change)) == key
    for change in ({"mode": "train"}, {"precision": "fp16"}, {"channels_last": True}):
        assert graph_key(SMALL, Workload(**change)) != key
    assert graph_key(dataclasses.replace(SMALL, size=64), Workload()) != key


def test_a_hit_returns_the_same_graph_and_imports_no_library(folder):
    graph = build_graph(SMALL, Workload(mode="train"))
    assert repr(build_graph(SMALL, Workload(mode="train", batch=9))) == repr(graph)
    code = (
        "import sys; from gpucast.models.build import Recipe, Workload, build_graph;"
        "print(build_graph(Recipe(model='test_resnet'), Workload(mode='train')).parameters);"
        "print({'torch', 'timm', 'torchvision', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [str(graph.parameters), "set()"]


def test_a_library_upgrade_misses(folder, monkeypatch):
    build_graph(SMALL, Workload())
    (folder / "site" / "timm-99.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(folder / "site")
    monkeypatch.setattr(build, "environment_key", build.environment_key.__wrapped__)
    build_graph(SMALL, Workload())
    assert len(list(folder.rglob("*.z"))) == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + b"x" + b[100:], lambda b: zlib.compress(b"[]")]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    graph = build_graph(SMALL, Workload())
    (path,) = folder.rglob("*.z")
    path.write_bytes(damage(path.read_bytes()))
    assert build_graph(SMALL, Workload()) == graph == cache.decode(path.read_bytes())


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file, not a folder")
    assert build_graph(SMALL, Workload()).nodes


def test_the_stored_format_opens_and_a_newer_one_is_refused():
    graph = cache.decode((Path(__file__).parents[1] / "compat" / "graph-1.json.z").read_bytes())
    assert (graph.forward_flops(3), graph.parameters, graph.gradients[0].parameter) == (2 * 3 * 4 * 18, 18, "weight")
    with pytest.raises(GpucastError, match="Upgrade gpucast"):
        cache.decode(zlib.compress(json.dumps({"version": cache.VERSION + 1}).encode()))
