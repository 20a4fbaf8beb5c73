import json

import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of, ops_of
from torch import nn
from torch.nn import functional

import gpucast
from gpucast.capture.ops import registry
from gpucast.capture.ops.rules import operator_of
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload


@torch.library.custom_op("gpucast_test::project", mutates_args=())
def project(x: torch.Tensor, width: int) -> torch.Tensor:
    return x @ x.new_ones(x.shape[1], width)


@torch.library.custom_op("gpucast_test::no_shape_function", mutates_args=())
def no_shape_function(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, 2)


project.register_fake(lambda x, width: x.new_empty(len(x), width))


@pytest.fixture(autouse=True)
def no_rules():
    yield
    registry.USER_RULES.clear()


def only_kernel(function, *args, **workload):
    (kernel,) = kernels_of(graph_of(Function(lambda _, *inputs: function(*inputs)), *args, **workload))
    return kernel


def test_an_unknown_operator_costs_its_bytes_until_it_gets_a_rule():
    kernel = only_kernel(project, torch.rand(2, 8), 5)
    assert (kernel.known, kernel.flops.fixed, kernel.read_bytes.fixed, kernel.written_bytes.fixed) == (False, 0, 64, 40)
    gpucast.register_operator("gpucast_test::project", lambda x, width: 2 * x.numel() * width)
    kernel = only_kernel(project, torch.rand(2, 8), 5, scalable=True)
    assert (kernel.known, kernel.kind, kernel.flops) == (True, "matmul", (0, 80))


def test_an_operator_without_a_shape_function_is_run_for_its_shape():
    assert only_kernel(no_shape_function, torch.rand(2, 8)).outputs[0].shape == (2, 16)


def test_bad_rules_are_refused():
    for arguments in (["project"], ["a::b", 3], ["a::b", None, "gemm"]):
        with pytest.raises(gpucast.GpucastError):
            gpucast.register_operator(*arguments)
    gpucast.register_operator("gpucast_test::project", lambda: 0)
    with pytest.raises(gpucast.GpucastError, match=r"rule of gpucast_test\.project raised TypeError"):
        only_kernel(project, torch.rand(2, 8), 5)


@pytest.mark.parametrize(
    ("function", "inputs", "read", "written"),
    [
        (lambda x, y: x + y.expand_as(x), [torch.rand(4, 10), torch.rand(10)], 200, 160),
        (lambda x: x[:, :2].exp(), [torch.rand(4, 10)], 32, 32),
        (functional.embedding, [torch.ones(4, dtype=torch.long), torch.rand(1000, 10)], 32 + 160, 160),
        (torch.zeros_like, [torch.rand(4, 10)], 0, 160),
        (torch.Tensor.copy_, [torch.rand(4, 10), torch.rand(4, 10)], 160, 160),
    ],
)
def test_bytes_are_those_really_touched(function, inputs, read, written):
    kernel = only_kernel(function, *inputs)
    assert (kernel.read_bytes.fixed, kernel.written_bytes.fixed) == (read, written)


def test_a_grouped_convolution_and_its_gradients():
    x = torch.rand(2, 8, 10, 10, requires_grad=True)
    graph = graph_of(nn.Conv2d(8, 12, 3, 2, 1, groups=4), x, mode="train", channels_last=True)
    kernels = [kernel for kernel in kernels_of(graph) if kernel.kind == "conv"]
    assert {kernel.flops.fixed for kernel in kernels} == {2 * (2 * 25 * 12) * (2 * 9)}
    assert {k.gradient: tuple(size.fixed for size in k.gemm) for k in kernels} == {
        "none": (4, 50, 3, 18),
        "input": (4, 200, 2, 27),
        "weight": (4, 3, 18, 50),
    }
    assert {kernel.conv for kernel in kernels} == {(8, 12, 4, 9, 2, 1, 25, True, False)}
    assert kernels[0].outputs[0].layout == "channels_last"


@pytest.mark.parametrize(
    ("channels_last", "ops"), [(False, ["clone", "native_layer_norm"]), (True, ["native_layer_norm"])]
)
def test_a_copy_inside_an_operator_is_a_node(channels_last, ops):
    model = Function(lambda _, x: functional.layer_norm(x.permute(0, 2, 3, 1), [3]))
    assert ops_of(graph_of(model, torch.rand(2, 3, 4, 4), channels_last=channels_last)) == ops


MATRIX, ROW = torch.rand(6, 10), torch.rand(10)
OPERATORS = {
    "bmm": ({"groups": 2, "m": 3, "n": 4, "k": 5}, torch.bmm, [torch.rand(2, 3, 5), torch.rand(2, 5, 4)]),
    "linear": ({"m": 6, "n": 4, "k": 10}, functional.linear, [MATRIX, torch.rand(4, 10), torch.rand(4)]),
    "conv": (
        {"batch": 2, "in_channels": 3, "out_channels": 4, "size": 8, "kernel": 3, "stride": 2, "padding": 1},
        lambda x, weight: functional.conv2d(x, weight, stride=2, padding=1),
        [torch.rand(2, 3, 8, 8), torch.rand(4, 3, 3, 3)],
    ),
    "ln": (None, lambda x, *affine: functional.layer_norm(x, [10], *affine), [MATRIX, ROW, ROW.clone()]),
    "softmax": (None, lambda x: x.softmax(-1), [MATRIX]),
    **{name: (None, getattr(functional, name), [MATRIX]) for name in ("relu", "gelu", "tanh")},
    **{name: (None, getattr(torch, name), [MATRIX, MATRIX.clone()]) for name in ("add", "mul", "div", "pow")},
    **{f"{name}u": (None, getattr(torch, name), [MATRIX, 2.0]) for name in ("add", "mul", "div", "pow")},
}


@pytest.mark.parametrize("name", OPERATORS)
def test_single_operator_graphs_equal_a_trace(name):
    sizes, function, inputs = OPERATORS[name]
    direct = build_graph(Recipe(model=f"op:{name}", config=json.dumps(sizes or {"rows": 6, "width": 10})), Workload())
    traced = graph_of(Function(lambda _, *args: function(*args)), *inputs)
    assert (direct.kernels, direct.nodes) == (traced.kernels, traced.nodes)


def test_a_variant_shares_its_operators_entry_but_not_its_shape_rule():
    aten = torch.ops.aten
    assert operator_of(aten._adaptive_avg_pool3d_backward.default).kind == "pool"
    assert operator_of(aten.addmm_.default) == operator_of(aten.addmm.default)._replace(shape=None)
    with pytest.raises(ValueError, match="already"):
        registry.register("mm", "matmul")


def test_a_traced_convolution_costs_as_much_as_the_module():
    layer, x = nn.Conv2d(3, 4, 3), torch.rand(2, 3, 8, 8)
    settings = [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, False, True, True
    traced = Function(lambda self, x: torch._convolution(x, self.layer.weight, None, *settings), layer=layer)
    assert graph_of(traced, x).forward_flops(2) == 2 * (2 * 36 * 4) * 27


def test_an_embedding_bag_reads_the_rows_that_it_picks():
    bag, ids = nn.EmbeddingBag(100_000, 16, mode="sum"), torch.zeros(4, 8, dtype=torch.long)
    graph = graph_of(bag, ids, None, torch.rand(4, 8, requires_grad=True), mode="train")
    rows_bytes = 4 * 8 * 16 * 4
    readers = [kernel for kernel in graph.kernels if (100_000, 16) in [x.shape for x in kernel.inputs]]
    reads = [kernel.read_bytes.fixed for kernel in readers if kernel.phase != "optimizer"]
    assert len(reads) == 2
    assert all(rows_bytes < read < 1.5 * rows_bytes for read in reads)
    assert all(kernel.known for kernel in graph.kernels)
