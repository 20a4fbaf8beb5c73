from collections import Counter

import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of, ops_of
from torch import nn
from torch.nn import functional
from transform_models import HIDDEN, TOKENS, VOCABULARY, check_consistent, decoder_graph, peak_bytes, saved_bytes

from gpucast.capture.ops.one_node import operator_graph
from gpucast.graph.transforms.compiled import compiled_storages
from gpucast.graph.transforms.fusion import fuse_kernels
from gpucast.parallel.axes import rank_graph
from gpucast.workload import Workload


def rms_in_float32(self, x):
    wide = x.float()
    return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rms_by_division(self, x):
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-6) * (1 + self.weight)


def layer_norm_by_means(self, x):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return self.weight * ((x - mean) / torch.sqrt(variance + 1e-6)) + self.bias


def layer_norm_by_variance(self, x):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-6) * self.weight + self.bias


def tanh_gelu(self, x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x.pow(3))))


def between_layers(middle):
    return graph_of(
        nn.Sequential(nn.Linear(32, 32), middle, nn.Linear(32, 32)),
        torch.rand(4, 10, 32),
        mode="train",
        precision="bf16",
        scalable=True,
    )


def costs(graph):
    return Counter((k.op, k.kind, k.phase, k.dtype, k.read_bytes, k.written_bytes) for k in kernels_of(graph))


def written(function, *names):
    return Function(function, **{name: nn.Parameter(torch.ones(32)) for name in names})


@pytest.mark.parametrize(
    ("written_out", "by_hand"),
    [
        (written(rms_in_float32, "weight"), nn.RMSNorm(32)),
        (written(rms_by_division, "weight"), nn.RMSNorm(32)),
        (written(layer_norm_by_means, "weight", "bias"), nn.LayerNorm(32)),
        (written(layer_norm_by_variance, "weight", "bias"), nn.LayerNorm(32)),
        (written(tanh_gelu), nn.GELU()),
        (written(lambda self, x: x * torch.sigmoid(1.702 * x)), nn.GELU()),
    ],
)
def test_an_operator_that_is_written_out_becomes_the_one_that_pytorch_fuses(written_out, by_hand):
    fused, expected = fuse_kernels(between_layers(written_out)), between_layers(by_hand)
    check_consistent(fused)
    assert costs(fused) == costs(expected)
    assert saved_bytes(fused, 4) == saved_bytes(expected, 4)
    assert fuse_kernels(expected) is expected


def test_a_decoder_keeps_only_its_matmuls_attention_sums_and_fused_kernels():
    graph = fuse_kernels(decoder_graph())
    per_block = [op for op, node in zip(ops_of(graph), graph.nodes, strict=True) if node.module.startswith("blocks.1")]
    assert per_block[:13] == [
        *("_fused_rms_norm", "mm", "mm", "mm", "fused.rotary", "_scaled_dot_product_flash_attention", "mm", "add"),
        *("_fused_rms_norm", "mm", "mm", "fused.silu_mul", "mm"),
    ]
    fused = Counter(op for op in ops_of(graph, "backward") if "fused" in op)
    assert fused == {
        "_fused_rms_norm_backward": 4,
        "fused.rotary": 2,
        "fused.silu_mul_backward": 2,
        "fused.cross_entropy_backward": 1,
    }


def test_a_checkpoints_second_pass_is_fused_as_the_first_is():
    graph = fuse_kernels(decoder_graph(recompute="full"))
    again = Counter(graph.kernels[node.kernel].op for node in graph.nodes if node.recomputed)
    assert [again[op] for op in ("aten._fused_rms_norm", "fused.rotary", "fused.silu_mul")] == [4, 2, 2]
    assert not {"rsqrt", "neg", "silu", "silu_backward", "pow"} & set(ops_of(graph))


def test_a_fused_decoder_saves_what_its_kernels_read_backward():
    # In each block: the two inputs and two results of the norms, q, k, v and attention's result, all of one width,
    # three tensors of the MLP at twice that, and a float32 for each of 2 norms and 4 heads. Then the head's input.
    per_token = 2 * ((8 + 3 * 2) * HIDDEN * 2 + (2 + 4) * 4) + HIDDEN * 2
    graph = fuse_kernels(decoder_graph())
    assert saved_bytes(graph, 2) - saved_bytes(graph, 1) == per_token * TOKENS


def test_the_logits_are_never_whole():
    def largest_bytes(graph):
        return max(storage.size_bytes.per_sample for storage in graph.storages)

    assert largest_bytes(decoder_graph()) == TOKENS * VOCABULARY * 4
    assert largest_bytes(fuse_kernels(decoder_graph())) == TOKENS * 2 * HIDDEN * 2  # within the MLP


def test_logits_that_something_else_reads_stay_whole():
    def forward(self, x, labels):
        logits = self.head(x)
        return functional.cross_entropy(logits, labels) + logits.logsumexp(-1).mean()

    model = Function(forward, head=nn.Linear(8, 500))
    graph = fuse_kernels(graph_of(model, torch.rand(4, 8), torch.zeros(4, dtype=torch.long), mode="train"))
    assert "fused.cross_entropy" in ops_of(graph)
    assert saved_bytes(graph, 4) >= 4 * 500 * 4


def test_explicit_attention_scales_masks_and_normalises_in_one_16_bit_kernel():
    graph = fuse_kernels(decoder_graph(explicit=True))
    scores = [
        k for k in kernels_of(graph) if any(x.shape[-2:] == (TOKENS, TOKENS) for x in k.outputs if x.batch_dim == 0)
    ]
    assert Counter(k.op for k in scores) == {"aten.bmm": 4, "aten._softmax": 2, "aten._softmax_backward_data": 2}
    assert {k.dtype for k in scores} == {"bfloat16"}


@pytest.mark.parametrize(
    ("name", "width"), [("rotary", 2 * HIDDEN), ("silu_mul", 2 * HIDDEN), ("add_rms_norm", HIDDEN)]
)
def test_fused_kernels_are_spelt_as_the_timed_ones(name, width):
    graph = fuse_kernels(decoder_graph(mode="infer", scalable=False))
    timed = operator_graph(name, f'{{"rows": {2 * TOKENS}, "width": {width}}}', Workload(precision="bf16"))
    (expected,) = timed.kernels
    (found,) = (kernel for kernel in graph.kernels if kernel.op == expected.op)
    assert found._replace(inputs=(), outputs=()) == expected._replace(inputs=(), outputs=())
    assert [x.values for x in found.inputs + found.outputs] == [x.values for x in expected.inputs + expected.outputs]


@pytest.mark.parametrize(
    "options",
    [{}, {"explicit": True}, {"recompute": "full"}, {"precision": "amp-bf16"}, {"lora": 4}, {"mode": "infer"}],
    ids=str,
)
def test_fusing_and_compiling_keep_the_arithmetic_and_never_need_more_memory(options):
    graph = decoder_graph(**options)
    fused, compiled = fuse_kernels(graph), compiled_storages(graph)
    check_consistent(fused)
    assert [k for k in kernels_of(fused) if k.flops.at(1)] == [k for k in kernels_of(graph) if k.flops.at(1)]
    assert {each[:2] for each in fused.gradients} == {each[:2] for each in graph.gradients}
    assert compiled.nodes == graph.nodes
    for batch in (1, 7, 500):
        assert max(peak_bytes(fused, batch), peak_bytes(compiled, batch)) <= peak_bytes(graph, batch)


def test_the_compiler_saves_what_fused_kernels_do_and_the_16_bit_logits():
    def per_token(graph):
        return (saved_bytes(graph, 2) - saved_bytes(graph, 1)) / TOKENS

    graph = decoder_graph()
    assert per_token(compiled_storages(graph)) == per_token(fuse_kernels(graph)) + VOCABULARY * 2


def test_the_compiler_applies_a_norm_again_in_place_of_saving_its_result():
    stages = (nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.SiLU()) for _ in range(3))
    graph = graph_of(nn.Sequential(*stages, nn.Conv2d(8, 1, 1)), torch.rand(2, 8, 16, 16), mode="train", scalable=True)
    image_bytes = 8 * 16 * 16 * 4
    assert (saved_bytes(graph, 5) - saved_bytes(compiled_storages(graph), 5)) // image_bytes == 3 * 5


def test_a_rank_graph_is_made_once_and_is_the_traced_one_where_nothing_applies():
    graph, workload = decoder_graph(), Workload(mode="train", fused_kernels=True, gpus=2, tensor_parallel=2)
    assert rank_graph(graph, Workload(mode="train", gpus=8)) is graph
    assert rank_graph(graph, workload) is rank_graph(graph, workload)
    assert "fused.silu_mul" in ops_of(rank_graph(graph, workload))
