"""Grouped matmuls, bilinear layers and deformable convolutions."""

import json

import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import DeformConv2d

import gpucast
from gpucast.graph import cache
from gpucast.graph.backend import BACKENDS, HOPPER
from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

EXPERTS, DEPTH, WIDTH = 16, 32, 24


def grouped(**workload):
    """Each sample is two rows."""
    model = Function(
        lambda self, x: torch._grouped_mm(x.flatten(0, 1), self.weight, x.new_zeros(EXPERTS, dtype=torch.int32)),
        weight=nn.Parameter(torch.rand(EXPERTS, DEPTH, WIDTH)),
    )
    graph = graph_of(model, torch.rand(3, 2, DEPTH, requires_grad=True), scalable=True, **workload)
    return graph, [kernel for kernel in kernels_of(graph) if kernel.kind == "matmul"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_grouped_matmul_is_one_kernel_only_in_bfloat16_on_hopper(backend, precision):
    graph, kernels = grouped(backend=backend, precision=precision, mode="train")
    copy_of_offsets = 1
    launches = 1 if (backend, precision) == (HOPPER, "bf16") else copy_of_offsets + EXPERTS
    assert [kernel.launches for kernel in kernels] == [launches] * 3
    assert [kernel.flops.at(3) for kernel in kernels] == [2 * 6 * DEPTH * WIDTH] * 3
    assert (HOPPER.name in (graph.only_backends or [HOPPER.name])) == (backend == HOPPER or precision == "fp16")


def test_few_rows_read_few_experts_in_one_graph_for_every_batch():
    graph, (kernel,) = grouped()
    assert (graph.only_batch, kernel.experts) == (None, (EXPERTS, DEPTH * WIDTH * 4))
    for batch, experts_read in ((1, 2), (5, 10), (8, 16), (100, 16)):
        assert kernel.read_bytes_at(batch) == 4 * (2 * batch * DEPTH + experts_read * DEPTH * WIDTH + EXPERTS)
    assert repr(cache.decode(cache.encode(graph))) == repr(graph)


def test_one_token_of_a_mixture_of_experts_reads_those_that_it_is_routed_to():
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 48, "vocab_size": 100}
    recipe = Recipe(
        model="transformers:qwen3_moe", head="Qwen3MoeForCausalLM", config=json.dumps(sizes, sort_keys=True), seq_len=1
    )
    graph = build_graph(recipe, Workload(precision="bf16"), scalable=True)
    products = [kernel for kernel in kernels_of(graph) if kernel.experts]
    expert_bytes = 3 * 64 * 48 * 2
    assert graph.only_batch is None
    assert sum(kernel.experts.matrices * kernel.experts.matrix_bytes for kernel in products) == 2 * 32 * expert_bytes
    assert sum(kernel.read_bytes_at(1) for kernel in products) == pytest.approx(2 * 4 * expert_bytes, rel=0.03)


@settings(max_examples=10)
@given(*[st.integers(2, 9)] * 4)
def test_a_bilinear_layer_has_the_products_of_a_real_one(batch, left, right, features):
    layer = nn.Bilinear(left, right, features)
    inputs = [torch.rand(batch, width, requires_grad=True) for width in (left, right)]
    with torch.profiler.profile(with_flops=True) as profile:
        layer(*inputs).sum().backward()
    real = [event.flops for event in profile.events() if event.name == "aten::bmm"]
    graph = graph_of(layer, *inputs, mode="train", scalable=True)
    products = [kernel for kernel in kernels_of(graph) if kernel.kind == "matmul"]
    assert (sum(k.flops.at(batch) for k in products), sum(k.launches for k in products)) == (sum(real), len(real))
    assert graph.forward_flops(100) == 2 * 100 * features * (left * right + right)
    assert all(kernel.known for kernel in graph.kernels)


def deformable(batch, groups=1, side=10, **workload):
    layer = DeformConv2d(8, 12, 3, padding=1, groups=groups)
    x, offset = torch.rand(batch, 8, 10, 10), torch.rand(batch, 18, side, side, requires_grad=True)
    return graph_of(layer, x, offset, scalable=True, **workload)


@pytest.mark.parametrize("precision", ["fp32", "amp-fp16"])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_deformable_convolution_has_the_flops_of_a_plain_one(groups, precision):
    graph = deformable(2, groups, mode="train", precision=precision)
    plain = 2 * (2 * 100 * 12) * (8 // groups * 9)
    assert graph.forward_flops(2) == plain
    assert sum(kernel.flops.at(2) for kernel in kernels_of(graph, "backward")) == 2 * plain
    assert {kernel.dtype for kernel in graph.kernels if kernel.kind == "matmul"} == {"float32"}
    assert all(kernel.known for kernel in graph.kernels)
    assert [gradient.parameter for gradient in graph.gradients] in (["weight", "bias"], ["bias", "weight"])


@pytest.mark.parametrize(("batch", "images_at_once"), [(4, 4), (64, 32), (37, 1)])
def test_a_deformable_convolution_holds_the_columns_of_a_few_images(batch, images_at_once):
    graph = deformable(batch)
    columns_bytes, result_bytes = 100 * 8 * 9 * 4, 100 * 12 * 4
    temporary_bytes = Lifetimes(graph).peak(batch).by_role["temporary"]
    assert temporary_bytes == pytest.approx(images_at_once * columns_bytes + 2 * batch * result_bytes, rel=0.01)
    (sampler,) = (kernel for kernel in graph.kernels if kernel.kind == "resample")
    assert (sampler.launches, sampler.written_bytes.at(batch)) == (batch // images_at_once, batch * columns_bytes)


def test_offsets_of_the_wrong_size_are_refused():
    with pytest.raises(gpucast.GpucastError, match="offset"):
        deformable(2, side=9)
