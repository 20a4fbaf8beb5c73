"""The graphs of single operators: against a trace where PyTorch has the operator, and otherwise worked out by hand."""

import pytest
import torch
from graph_helpers import Function, kernels_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from gpucast import GpucastError
from gpucast.capture.trace.capture import capture_module
from gpucast.dataset.source import operator_recipe
from gpucast.graph.backend import AMPERE, HOPPER
from gpucast.models.build import build_graph
from gpucast.workload import Workload

ROWS = {"rows": 6, "width": 16}
IMAGES = {"batch": 2, "channels": 4, "size": 5}
HEADS = {"batch": 2, "heads": 4, "kv_heads": 2, "head_dim": 8}
PRODUCT = {"m": 6, "n": 4, "k": 16}


def graph(name, precision="bf16", **config):
    return build_graph(operator_recipe(name, **config), Workload(precision=precision))


def costs(name, **config):
    """For each kernel: its FLOPs, the bytes that it reads, and those that it writes."""
    return [(k.flops.fixed, k.read_bytes_at(1), k.written_bytes.fixed) for k in kernels_of(graph(name, **config))]


def traced(module, *inputs, mode="infer", backend=AMPERE):
    workload = Workload(batch=len(inputs[0]), precision="bf16", mode=mode, optimizer="none")
    return kernels_of(capture_module(module, inputs, None, workload, backend=backend))


def of(function):
    return Function(lambda _, *args: function(*args))


@pytest.mark.parametrize(
    ("name", "config", "module", "shapes"),
    [
        ("matmul", PRODUCT, of(torch.mm), [(6, 16), (16, 4)]),
        ("matmul", PRODUCT | {"transpose": "a"}, of(lambda a, b: a.T @ b), [(16, 6), (16, 4)]),
        ("matmul", PRODUCT | {"accumulate": True}, of(torch.addmm), [(6, 4), (6, 16), (16, 4)]),
        ("linear", PRODUCT | {"bias": False}, nn.Linear(16, 4, bias=False), [(6, 16)]),
        ("rms_norm", ROWS, nn.RMSNorm(16), [(6, 16)]),
        ("group_norm", IMAGES | {"groups": 2}, nn.GroupNorm(2, 4), [(2, 4, 5, 5)]),
        ("instance_norm", IMAGES, nn.InstanceNorm2d(4), [(2, 4, 5, 5)]),
        (
            "batch_norm",
            IMAGES,
            of(lambda x, *rest: functional.batch_norm(x, *rest, training=True)),
            [(2, 4, 5, 5), *[(4,)] * 4],
        ),
        ("add", ROWS | {"repeats": 2}, of(lambda x, y: x + y + y), [(6, 16), (6, 16)]),
    ],
)
def test_a_forward_kernel_equals_a_trace(name, config, module, shapes):
    assert kernels_of(graph(name, **config)) == traced(module, *map(torch.rand, shapes))


CONV = {"batch": 2, "in_channels": 3, "out_channels": 4, "size": 7, "width": 9, "kernel": 3, "kernel_width": 5}


@pytest.mark.parametrize(
    ("name", "config", "module", "shape"),
    [
        ("rms_norm", ROWS | {"backward": True}, nn.RMSNorm(16), (6, 16)),
        ("ln", ROWS | {"backward": True}, nn.LayerNorm(16), (6, 16)),
        ("conv", CONV | {"gradient": "input"}, nn.Conv2d(3, 4, (3, 5), bias=False), (2, 3, 7, 9)),
        ("conv", CONV | {"gradient": "weight"}, nn.Conv2d(3, 4, (3, 5), bias=False), (2, 3, 7, 9)),
    ],
)
def test_a_backward_kernel_is_in_a_traced_step(name, config, module, shape):
    model = Function(
        lambda self, x: self.layer(x * self.scale).square(), layer=module, scale=nn.Parameter(torch.ones(1))
    )
    (kernel,) = kernels_of(graph(name, **config))
    assert kernel.phase == "backward"
    assert kernel in traced(model, torch.rand(shape), mode="train")


@pytest.mark.parametrize(("kernel", "backend"), [("flash", AMPERE), ("cudnn", HOPPER)])
@pytest.mark.parametrize("backward", [False, True])
def test_attention_costs_what_a_trace_does(kernel, backend, backward):
    def attend(self, *inputs):
        heads = [(x * self.scale).transpose(1, 2) for x in inputs]
        return functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).square()

    def summary(each):
        return each.op, each.flops, each.gemm, each.causal, each.inputs[backward : backward + 3], each.outputs[0]

    inputs = [torch.rand(2, 16, heads, 8) for heads in (4, 2, 2)]
    model = Function(attend, scale=nn.Parameter(torch.ones(1)))
    step = traced(model, *inputs, mode="train" if backward else "infer", backend=backend)
    config = HEADS | {"queries": 16, "keys": 16, "causal": True, "kernel": kernel, "backward": backward}
    (direct,) = kernels_of(graph("attention", **config))
    assert summary(direct) == summary([each for each in step if each.kind == "attention"][-1])
    assert direct.flops.fixed == 2 * (2 * 4) * 16 * 16 * 8 * (5 if backward else 2)


@pytest.mark.parametrize(
    ("quantise", "dtype", "rows_bytes", "weight_bytes"),
    [("fp8", "float8_e4m3fn", 128, 256), ("nvfp4", "float4_e2m1fn_x2", 64 + 8, 128 + 16)],
)
def test_a_quantised_linear_layer_casts_its_rows_first(quantise, dtype, rows_bytes, weight_bytes):
    config = {"m": 4, "n": 8, "k": 32, "bias": False, "quantise": quantise}
    assert costs("linear", **config) == [(0, 256, rows_bytes), (2048, rows_bytes + weight_bytes, 64)]
    built = graph("linear", **config)
    assert [(kernel.kind, kernel.dtype) for kernel in built.kernels] == [("cast", "bfloat16"), ("matmul", dtype)]
    assert (built.parameters, built.input_bytes.fixed, built.nodes[1].producers) == (256, 256, (0,))


@pytest.mark.parametrize(
    ("cache", "arithmetic", "stored", "read"),
    [("plain", "plain", 128, 128 + 2048), ("fp8", "plain", 64, 128 + 1024), ("fp8", "fp8", 64, 64 + 1024)],
)
def test_a_decode_step_writes_one_token_and_reads_the_cache(cache, arithmetic, stored, read):
    config = HEADS | {"queries": 1, "keys": 16, "causal": True, "cache": cache, "arithmetic": arithmetic}
    write, attend = costs("attention", **config)
    assert (write, attend[:2]) == ((0, 128, stored), (4096, read))
    kernel = graph("attention", **config).kernels[1]
    assert (kernel.causal, kernel.dtype == "bfloat16") == (False, arithmetic == "plain")


@given(st.integers(1, 20), st.integers(1, 20), st.integers(0, 45))
def test_attention_does_the_work_that_its_mask_leaves(queries, cached, window):
    keys = cached + queries
    distance = torch.arange(cached, keys)[:, None] - torch.arange(keys)
    mask = (distance >= 0) & (distance < (window or keys))
    ((flops, read, _),) = costs("attention", **HEADS, queries=queries, keys=keys, causal=True, window=window)
    assert flops == 2 * (2 * 4) * (2 * 8) * mask.sum()
    assert read == 2 * (2 * 8) * (4 * queries + 2 * 2 * mask.any(0).sum())


LAYER = {"tokens": 4, "hidden": 16, "width": 32, "experts": 8, "top_k": 2}


def test_a_layer_of_experts():
    offsets = 8 * 4
    assert costs("experts", **LAYER, experts_read=8) == [
        (0, 64, 64),  # 4 x 8 logits to 4 x 2 shares and choices
        (2 * 8 * 16 * 64, 256 + 8 * 2048 + offsets, 1024),
        (0, 1024, 512),
        (2 * 8 * 32 * 16, 512 + 8 * 1024 + offsets, 256),
        (0, 256 + 32, 128),
    ]


def test_a_share_of_quantised_experts_without_a_gate():
    config = LAYER | {"experts_read": 2, "shards": 4, "gated": False, "weights": "mxfp4"}
    matrix_bytes = 16 * 32 // 2 + 16  # a scale for each 32 values
    assert costs("experts", **config)[1] == (2 * 2 * 16 * 32, 64 + 2 * matrix_bytes + 8, 128)
    assert {kernel.dtype for kernel in graph("experts", **config).kernels} == {"bfloat16"}
    narrow = kernels_of(graph("experts", **config, activations="mxfp8"))
    assert [kernel.dtype for kernel in narrow if kernel.kind == "matmul"] == ["float8_e4m3fn"] * 2
    assert [kernel.written_bytes.fixed for kernel in narrow if kernel.kind == "cast"] == [66, 66]


@pytest.mark.parametrize(
    ("name", "config", "read", "written"),
    [
        ("silu_mul", ROWS, 384, 192),
        ("rotary", ROWS, 192, 192),
        ("add_rms_norm", ROWS, 384 + 32, 384),
        ("embedding", ROWS | {"vocabulary": 1000}, 192 + 6 * 8, 192),
    ],
)
def test_the_bytes_of_a_kernel_without_arithmetic(name, config, read, written):
    assert costs(name, **config) == [(0, read, written)]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("atention", {}, "Did you mean attention"),
        ("relu", {"rows": 6}, "needs the dimension 'width'"),
        ("relu", ROWS | {"widht": 1}, "Did you mean width"),
        ("relu", ROWS | {"rows": 0}, "rows of op:relu must be a whole number"),
        ("relu", ROWS | {"rows": "6"}, "rows of op:relu must be a whole number"),
        ("linear", PRODUCT | {"bias": 1}, "true or false"),
        ("linear", PRODUCT | {"quantise": "fp6"}, "Choose from plain, fp8"),
        ("add", ROWS | {"repeats": 10**9}, "at most"),
        ("conv", CONV | {"kernel": 9}, "cannot run"),
        ("attention", HEADS | {"queries": 2, "keys": 1, "causal": True}, "a key for each query"),
    ],
)
def test_a_bad_config_is_refused(name, config, message):
    with pytest.raises(GpucastError, match=message):
        graph(name, **config)
