"""The meta device stands in for a GPU: what is copied to it is what the GPU would have to hold."""

import json

import pytest
import torch
from torch import nn

from gpucast.capture.ops.torch_private import DispatchMode
from gpucast.models.recipe import Recipe
from gpucast.profiling.case import Case
from gpucast.profiling.placement import load_placed, place
from gpucast.workload import Workload


class Results(DispatchMode):
    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.tensors += [result] if isinstance(result, torch.Tensor) else []
        return result


def test_only_the_cast_weights_reach_the_device():
    module = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.Conv3d(8, 8, 1, bias=False))
    module.register_buffer("angles", torch.ones(2, dtype=torch.complex64))
    with Results() as results:
        place(module, Case(Recipe(model=""), Workload(precision="bf16", channels_last=True)), torch.device("meta"))
    storages = {tensor.untyped_storage() for tensor in results.tensors if tensor.is_meta}
    assert sum(storage.nbytes() for storage in storages) == 2 * (8 * 3 * 9 + 8 * 8) + 8 * 2
    assert module[0].weight.stride(1) == 1


def test_a_language_model_is_built_in_its_own_dtype():
    pytest.importorskip("transformers")
    sizes = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    recipe = Recipe(model="transformers:llama", seq_len=8, config=json.dumps(sizes | {"num_hidden_layers": 1}))
    with Results() as results:
        module, _, inputs = load_placed(Case(recipe, Workload(precision="bf16", batch=2)), torch.device("cpu"))
    assert {tensor.dtype for tensor in results.tensors if tensor.shape == (512, 32)} == {torch.bfloat16}
    assert torch.get_default_dtype() == torch.float32
    assert module(**inputs).logits.isfinite().all()
