import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from graph_helpers import kernels_of

from gpucast.capture.ops.registry import USER_RULES, UserRule
from gpucast.graph.backend import AMPERE, BACKENDS, HOPPER, ROCM, VOLTA, Backend
from gpucast.hardware.catalogue import find_device
from gpucast.models import build
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

VIT = Recipe(model="test_vit", size=32)


@pytest.fixture
def captures(tmp_path, monkeypatch):
    """The back end of each capture, on an empty cache."""
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path))
    seen, capture = [], build._capture
    monkeypatch.setattr(build, "_capture", lambda *args: seen.append(args[-1].name) or capture(*args))
    return seen


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("pascal", ["K80", "P100", "1080 Ti"]),
        ("volta", ["V100", "T4"]),
        ("ampere", ["A100", "A10", "L4", "RTX-5090", "i9-10940X"]),
        ("hopper", ["H100", "B200", "B300"]),
        ("rocm", ["MI100", "MI300X"]),
    ],
)
def test_each_gpu_has_the_back_end_of_its_compute_capability(name, gpus):
    assert {Backend.of(find_device(gpu)).name for gpu in gpus} == {name}


def test_an_unknown_compute_capability_and_an_older_pytorch_get_flash_attention():
    h100 = find_device("H100")
    assert Backend.of(dataclasses.replace(h100, compute_capability="")) == Backend.of(h100, "2.6.0") == AMPERE
    assert Backend.of(h100, "2.10.0+cu130") == HOPPER


@pytest.mark.parametrize("recipe", [Recipe(model="test_resnet"), VIT])
def test_a_graph_without_a_choice_is_traced_and_stored_once(recipe, captures, tmp_path):
    graphs = [build_graph(recipe, Workload(), backend=backend) for backend in BACKENDS]
    assert len(captures) == len(list(tmp_path.rglob("*.z"))) == 1
    assert all(graph == graphs[0] and graph.only_backends is None for graph in graphs)


def test_the_cache_gives_each_back_end_its_own_kernels(captures):
    def attention(backend):
        graph = build_graph(VIT, Workload(precision="bf16"), backend=backend)
        assert backend.name in graph.only_backends
        return {kernel.op.split("_")[-2] for kernel in kernels_of(graph) if kernel.kind == "attention"}

    assert [attention(backend) for backend in BACKENDS * 2] == [set(), set(), {"flash"}, {"cudnn"}, {"flash"}] * 2
    assert captures == ["pascal", "ampere", "hopper"]
    graph = build_graph(VIT, Workload(precision="bf16"), backend=ROCM)
    assert [each.name in graph.only_backends for each in (AMPERE, VOLTA, HOPPER)] == [True, False, False]


def test_older_releases_keep_unfused_attention_in_half_precision(captures):
    def dtypes(attention):
        graph = build_graph(dataclasses.replace(VIT, attention=attention), Workload(precision="bf16"), backend=VOLTA)
        return {kernel.dtype for kernel in graph.kernels if kernel.op == "aten.bmm"}

    assert (dtypes("fused-half"), dtypes("fused")) == ({"bfloat16"}, {"float32"})


def test_a_graph_traced_under_a_changed_setting_is_not_served_afterwards(captures):
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        build_graph(VIT, Workload())
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    build_graph(VIT, Workload())
    assert len(captures) == 2


@pytest.mark.parametrize("fault", ["interrupted", "rule registered"])
def test_a_capture_that_was_disturbed_is_not_cached(fault, captures, monkeypatch, tmp_path):
    def disturbed(*args):
        graph = capture(*args)
        if fault == "interrupted":
            raise KeyboardInterrupt
        monkeypatch.setitem(USER_RULES, "aten.gelu", UserRule(None, "other"))
        return graph

    capture = build._capture
    monkeypatch.setattr(build, "_capture", disturbed)
    with contextlib.suppress(KeyboardInterrupt):
        build_graph(VIT, Workload())
    assert (len(captures), list(tmp_path.rglob("*.z"))) == (1, [])


def test_threads_get_and_cache_the_serial_graphs(captures, monkeypatch, tmp_path):
    recipes = [dataclasses.replace(VIT, attention=each) for each in ("fused", "fused-half", "explicit")]
    questions = [(recipe, Workload(precision="bf16"), False, each) for each in (VOLTA, HOPPER) for recipe in recipes]
    with ThreadPoolExecutor(len(questions)) as pool:
        threaded = list(pool.map(lambda question: build_graph(*question), questions))
    cached = [build_graph(*question) for question in questions]
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "empty"))
    assert threaded == cached == [build_graph(*question) for question in questions]
