import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn

from gpucast import GpucastError
from gpucast.capture.prepare import prepare
from gpucast.models.load import load_example
from gpucast.models.recipe import Recipe
from gpucast.models.weightless import build_weightless
from gpucast.workload import Workload


def fused(size, attention):
    model = load_example(Recipe(model="test_vit", size=size, attention=attention), 1, False).module
    prepare(model, Workload(), attention)
    return {block.attn.fused_attn for block in model.blocks}


def test_threads_get_the_attention_that_each_asked_for_and_timm_keeps_its_setting(monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 0)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(fused, range(16, 16 * 17, 16), ["fused", "explicit"] * 8))
    assert found == [{True}, {False}] * 8
    assert not timm.layers.use_fused_attn()


def test_another_thread_builds_real_weights_meanwhile():
    theirs = []

    def build():
        thread = threading.Thread(target=lambda: theirs.append(nn.Linear(300, 300)))
        thread.start()
        thread.join()
        return nn.Linear(300, 300)

    assert build_weightless(build).weight.is_meta
    assert 0 < theirs[0].weight.abs().max() <= 300**-0.5


def test_the_callers_seed_and_defaults_neither_matter_nor_change():
    torch.set_default_dtype(torch.float64)
    try:
        state = torch.get_rng_state()
        example = load_example(Recipe(model="test_vit", size=24), 1, False)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert {tensor.dtype for tensor in (*example.module.parameters(), *example.args)} == {torch.float32}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_batch_of_a_named_model_comes_first():
    assert load_example(Recipe(model="test_resnet", batch_dim=0), 3, False).args[0].shape[0] == 3
    with pytest.raises(GpucastError, match="batch_dim is for a module or a factory"):
        load_example(Recipe(model="test_resnet", batch_dim=1), 3, False)


def test_a_model_imports_only_its_own_library_and_none_once_it_is_cached(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    code = """
import sys
from gpucast.models.build import Recipe, Workload, build_graph
for model in sys.argv[1:]:
    build_graph(Recipe(model=model), Workload())
    print(*(name for name in ("torch", "timm", "transformers") if name in sys.modules))
"""
    command = [sys.executable, "-c", code, "torchvision:alexnet", f"hf:{tmp_path}"]
    assert subprocess.check_output(command, text=True).splitlines() == ["torch", "torch transformers"]
    assert subprocess.check_output(command, text=True).splitlines() == ["", ""]


def test_timms_other_settings_do_not_reach_a_named_model(monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_EXPORTABLE", True)
    monkeypatch.setattr(timm.layers.fast_norm, "_USE_FAST_NORM", True)
    model = load_example(Recipe(model="test_vit", size=40), 1, False).module
    assert (model.blocks[0].attn.fused_attn, model.norm._fast_norm) == (True, False)
    assert timm.is_exportable()
