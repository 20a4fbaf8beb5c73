import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of, ops_of
from torch import nn
from torch.nn import functional
from transform_models import BLOCK_WEIGHTS, HIDDEN, TOKENS, check_consistent, decoder_graph, peak_bytes, role_bytes

from gpucast.capture.ops.one_node import operator_graph
from gpucast.errors import GpucastError
from gpucast.graph.quantisation import ModuleRule, Quantisation, Runtime, Scheme
from gpucast.graph.transforms.quantise import quantise_weights
from gpucast.hardware.catalogue import find_device
from gpucast.parallel.axes import rank_graph
from gpucast.workload import Workload

BITS = {"fp8": 8, "int8": 8, "int4": 4.156, "nf4": 4.127, "fp4": 4.5}


def shed_bytes(graph, narrow):
    return role_bytes(graph, "weight") - role_bytes(narrow, "weight")


@pytest.mark.parametrize("weights", BITS)
@pytest.mark.parametrize("options", [{"mode": "infer"}, {"mode": "train", "lora": 4}], ids=str)
def test_only_the_blocks_weights_shrink_and_the_arithmetic_stays(weights, options):
    graph = decoder_graph(**options)
    narrow = rank_graph(graph, Workload(weights=weights, **options))
    check_consistent(narrow)
    assert shed_bytes(graph, narrow) == pytest.approx(2 * BLOCK_WEIGHTS * (16 - BITS[weights]) / 8, rel=1e-4)
    assert sum(k.flops.at(3) for k in kernels_of(narrow)) == sum(k.flops.at(3) for k in kernels_of(graph))
    assert peak_bytes(narrow, 2) < peak_bytes(graph, 2)


@pytest.mark.parametrize(
    ("weights", "gpu", "dtype", "casts"),
    [
        ("fp8", "H100", "float8_e4m3fn", 14),
        ("fp8", "A100", "bfloat16", 0),
        ("fp4", "B200", "float4_e2m1fn_x2", 14),
        ("fp4", "H100", "bfloat16", 0),
        ("int4", "B200", "bfloat16", 0),
        ("int8", "H100", "bfloat16", 0),
    ],
)
def test_arithmetic_is_narrow_only_where_the_gpu_has_units_for_it(weights, gpu, dtype, casts):
    graph = rank_graph(decoder_graph(mode="infer"), Workload(weights=weights), find_device(gpu))
    first, *_, head = (kernel for kernel in kernels_of(graph) if kernel.kind == "matmul")
    assert (first.dtype, head.dtype, ops_of(graph).count("fused.quantise")) == (dtype, "bfloat16", casts)
    assert first.read_bytes.fixed == pytest.approx(HIDDEN**2 * BITS[weights] / 8, rel=1e-4)


def test_a_narrow_layer_is_spelt_as_the_timed_one():
    graph = rank_graph(decoder_graph(mode="infer", scalable=False), Workload(weights="fp8"))
    config = f'{{"m": {2 * TOKENS}, "n": {HIDDEN}, "k": {HIDDEN}, "bias": false, "quantise": "fp8"}}'
    start = ops_of(graph).index("fused.quantise")
    assert kernels_of(graph)[start : start + 2] == kernels_of(
        operator_graph("linear", config, Workload(precision="bf16"))
    )


@pytest.mark.parametrize("precision", ["bf16", "amp-bf16"])
def test_qlora_widens_each_weight_for_one_matmul_at_a_time(precision):
    graph = rank_graph(
        decoder_graph(lora=4, precision=precision, recompute="full"), Workload(mode="train", weights="nf4")
    )
    widened = [index for index, op in enumerate(ops_of(graph)) if op == "fused.dequantise"]
    frozen = [
        index for index, node in enumerate(graph.nodes) if "base_layer" in node.module and ops_of(graph)[index] == "mm"
    ]
    assert [index + 1 for index in widened] == frozen
    assert len(frozen) > 2 * 14
    copies = [each for each in graph.storages if each.role == "temporary" and each.size_bytes.fixed >= HIDDEN**2 * 2]
    in_blocks = [(each.born, each.dies) for each in copies if "blocks" in graph.nodes[each.born].module]
    assert sorted(in_blocks) == [(index, index + 1) for index in widened]


def test_training_refuses_weights_that_are_not_frozen():
    with pytest.raises(GpucastError, match=r"frozen linear layers.*Give lora"):
        rank_graph(decoder_graph(), Workload(mode="train", weights="nf4"))


def test_a_model_without_linear_layers_is_refused():
    with pytest.raises(GpucastError, match="this model has none"):
        rank_graph(graph_of(nn.Conv2d(3, 4, 3), torch.rand(1, 3, 8, 8)), Workload(weights="int8"))


def test_modules_can_be_left_alone():
    graph = decoder_graph(mode="infer")
    narrow = quantise_weights(
        graph, Quantisation((ModuleRule(("blocks.0", "blocks.*.down"), None),), Scheme("int8", 8)), Runtime()
    )
    assert shed_bytes(graph, narrow) == BLOCK_WEIGHTS - 2 * HIDDEN**2


def experts(multiply):
    def forward(self, x):
        shares, _ = self.router(x).softmax(-1).topk(2)
        return self.head(multiply(self.stack, x)), shares

    stack = nn.Parameter(torch.rand(8, 64, 32))
    model = Function(forward, router=nn.Linear(32, 8), stack=stack, head=nn.Linear(64, 10))
    return graph_of(model, torch.rand(4, 32), precision="bf16")


def test_a_stack_of_experts_shrinks_and_the_router_does_not():
    graph = experts(lambda stack, x: torch._grouped_mm(x, stack.mT, torch.ones(8, dtype=torch.int32).to(x.device)))
    narrow = rank_graph(graph, Workload(weights="int8"))
    (product,) = (kernel for kernel in narrow.kernels if kernel.experts)
    assert shed_bytes(graph, narrow) == 8 * 64 * 32
    assert product.read_bytes_at(4) == 4 * 64 * 32 + 4 * 32 * 2 + 8 * 4  # four experts, the rows and the offsets


def test_a_loop_over_a_stack_of_experts_shrinks_it_once():
    graph = experts(lambda stack, x: sum(functional.linear(x, matrix) for matrix in stack))
    assert shed_bytes(graph, rank_graph(graph, Workload(weights="int8"))) == 8 * 64 * 32
