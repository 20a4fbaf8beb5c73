import json
from queue import SimpleQueue

import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import gpucast
from gpucast.capture.trace.capture import capture_module
from gpucast.graph.backend import AMPERE, BACKENDS, HOPPER, VOLTA
from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload


def attention(**options):
    return Function(lambda _, *qkv: functional.scaled_dot_product_attention(*qkv, **options))


@pytest.mark.parametrize(
    ("precision", "masked", "kernel"),
    [("bf16", False, "flash"), ("bf16", True, "efficient"), ("fp32", False, "efficient")],
)
def test_attention_is_the_fused_kernel_that_cuda_picks(precision, masked, kernel):
    q, k = torch.rand(2, 3, 8, 16, requires_grad=True), torch.rand(2, 3, 24, 16)
    mask = torch.ones(2, 1, 8, 24, dtype=torch.bool) if masked else None
    graph = graph_of(attention(), q, k, k, mask, precision=precision, mode="train")
    forward, backward = (each for each in kernels_of(graph) if each.kind == "attention")
    assert forward.op == f"aten._scaled_dot_product_{kernel}_attention"
    assert graph.forward_flops(2) == 2 * 2 * (2 * 3 * 8 * 24 * 16) == backward.flops.fixed / 2.5
    assert [size.fixed for size in forward.gemm] == [6, 8, 24, 16]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("q", "k"), [((2, 4, 8, 16), (2, 2, 8, 16)), ((8, 8, 16), (8, 8, 16))])
def test_attention_counts_in_full_when_causal_grouped_or_unfused(precision, q, k):
    model = attention(is_causal=True, enable_gqa=q != k)
    graph = graph_of(model, torch.rand(q), torch.rand(k), torch.rand(k), precision=precision)
    assert graph.forward_flops(1) == 2 * 2 * (8 * 8 * 8 * 16)
    assert all(kernel.causal for kernel in kernels_of(graph) if kernel.kind == "attention")


def chosen(graph):
    """The kernel's own word, such as "flash"."""
    return next((k.op.split("_")[-2] for k in kernels_of(graph, "forward") if k.kind == "attention"), "math")


@pytest.mark.parametrize(
    ("precision", "call", "kernels"),
    [  # on Pascal, Volta, Ampere, Hopper and ROCm
        ("fp32", {}, "efficient efficient efficient efficient efficient"),
        ("fp16", {}, "efficient efficient flash cudnn flash"),
        ("bf16", {}, "math math flash cudnn flash"),
        ("amp-bf16", {}, "math math flash cudnn flash"),
        ("bf16", {"masked": True}, "math math efficient cudnn efficient"),
        ("fp32", {"key_heads": 2}, "efficient efficient efficient efficient math"),
        ("fp16", {"key_heads": 2}, "efficient efficient flash cudnn flash"),
        ("fp16", {"width": 20}, "efficient math flash flash flash"),
        ("fp32", {"width": 18}, "efficient efficient math math math"),
        ("fp16", {"width": 160}, "efficient efficient flash flash flash"),
        ("fp16", {"width": 320}, "efficient efficient efficient efficient efficient"),
        ("fp16", {"dropout": 0.1}, "efficient efficient flash flash flash"),
    ],
)
def test_each_back_end_trains_with_the_kernel_that_pytorch_picks(precision, call, kernels):
    width = call.get("width", 16)
    q, k = (torch.rand(2, heads, 8, width, requires_grad=True) for heads in (4, call.get("key_heads", 4)))
    mask = torch.ones(2, 1, 8, 8, dtype=torch.bool) if "masked" in call else None
    model = attention(dropout_p=call.get("dropout", 0.0), enable_gqa="key_heads" in call, is_causal=mask is None)
    graphs = [graph_of(model, q, k, k, mask, precision=precision, mode="train", backend=each) for each in BACKENDS]
    assert " ".join(map(chosen, graphs)) == kernels
    for graph in graphs:
        assert graph.forward_flops(2) == 2 * 2 * (2 * 4 * 8 * 8 * width) or width % 8
        assert all(kernel.causal == (mask is None) for kernel in graph.kernels if kernel.kind == "attention")
        assert all(kernel.known for kernel in graph.kernels)
        served = graph.only_backends or [each.name for each in BACKENDS]
        assert [each.name in served for each in BACKENDS] == [other == graph for other in graphs]


@settings(max_examples=20)
@given(st.sampled_from(["fp32", "bf16"]), st.sampled_from(["none", "causal", "mask"]), *[st.booleans()] * 3)
def test_the_unfused_path_is_pytorchs_own(precision, masking, grouped, dropout, trains):
    q, k = (torch.rand(2, 3, heads, 8, 16, requires_grad=True) for heads in (4, 2 if grouped else 4))
    mask = torch.rand(8, 8) if masking == "mask" else None
    options = {"dropout_p": dropout / 10, "is_causal": masking == "causal", "enable_gqa": grouped}
    own = Function(lambda _, *qkv: torch.ops.aten._scaled_dot_product_attention_math(*qkv, **options)[0])
    ours, theirs = (
        graph_of(model, q, k, k, mask, precision=precision, mode="train" if trains else "infer")
        for model in (attention(**options), own)
    )
    assert kernels_of(ours) == kernels_of(theirs)
    assert Lifetimes(ours).peak(2) == Lifetimes(theirs).peak(2)


def test_the_process_wide_flag_for_half_precision_is_neither_read_nor_written():
    seen = SimpleQueue()

    def forward(_, x):
        seen.put(torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed())
        return functional.scaled_dot_product_attention(x, x, x)

    def dtypes(kind):
        x, workload = torch.rand(2, 4, 8, 16), Workload(batch=2, precision="bf16")
        graph = capture_module(Function(forward), x, {}, workload, backend=VOLTA, attention=kind)
        return {kernel.dtype for kernel in graph.kernels if kernel.kind == "matmul"}

    assert dtypes("fused-half") == {"bfloat16"}
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        assert dtypes(None) == {"float32"}
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
    assert [seen.get_nowait(), seen.get_nowait()] == [False, True]


@pytest.mark.parametrize(("backend", "precision"), [(AMPERE, "fp32"), (AMPERE, "bf16"), (HOPPER, "bf16")])
def test_values_are_computed_through_each_fused_kernel(backend, precision):
    def forward(_, q, k):
        mean = functional.scaled_dot_product_attention(q, k, k, enable_gqa=True).mean()
        return q.new_ones(round(mean.item()))

    q, k = torch.rand(2, 4, 8, 16), torch.full((2, 2, 8, 16), 3.0)
    graph = graph_of(Function(forward), q, k, precision=precision, backend=backend)
    assert kernels_of(graph)[-1].outputs[0].shape == (3,)


def test_a_mask_beside_is_causal_is_refused_on_the_unfused_path():
    x = torch.rand(4, 8, 16)
    with pytest.raises(gpucast.GpucastError, match="attn_mask or is_causal"):
        graph_of(attention(is_causal=True), x, x, x, torch.rand(8, 8))


def test_fewer_key_heads_never_cost_a_float32_llama_more_memory():
    def peak_bytes(key_heads):
        sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 100}
        config = json.dumps({**sizes, "num_attention_heads": 8, "num_key_value_heads": key_heads}, sort_keys=True)
        recipe = Recipe(model="transformers:llama", head="LlamaForCausalLM", config=config, seq_len=2048)
        return Lifetimes(build_graph(recipe, Workload(mode="train"))).peak(1).allocated_bytes

    one_layers_scores_bytes = 8 * 2048 * 2048 * 4
    assert peak_bytes(2) < peak_bytes(8) < one_layers_scores_bytes
