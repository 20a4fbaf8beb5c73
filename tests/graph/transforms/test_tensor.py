from collections import Counter

import pytest
import torch
from graph_helpers import Function, graph_of, kernels_of
from parallel_models import BLOCKS, transformer
from split_models import LLAMA, TOKENS, llama
from torch import nn

from gpucast.errors import GpucastError
from gpucast.graph.ir import Affine
from gpucast.graph.transforms.tensor import check_tensor_degree, split_tensors, tensor_degrees, tensor_warnings
from gpucast.parallel.axes import rank_graph
from gpucast.workload import Workload

STREAM_BYTES = TOKENS * LLAMA["hidden_size"] * 2
DIVIDED = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size", "moe_intermediate_size")
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
LATENT = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "q_lora_rank": 80,
    "kv_lora_rank": 72,
    "head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 24,
    "v_head_dim": 24,
}


def two_blocks(**keywords):
    return llama(num_hidden_layers=2, **keywords)


def products(graph):
    """Each matmul, convolution and attention kernel in full, but for its operands' layouts."""
    return Counter(
        (k.op, k.phase, k.gemm, k.flops, k.conv, k.experts, k.written_bytes, tuple(x.shape for x in k.inputs))
        for k in kernels_of(graph)
        if k.gemm
    )


def held_bytes(graph):
    sizes = Counter()
    for storage in graph.storages:
        sizes[storage.role] += storage.size_bytes.at(1)
    return sizes


def exchanges(graph, size_bytes=STREAM_BYTES):
    phases = [kernel.phase for kernel in kernels_of(graph)]
    return Counter((phases[c.node], c.operation) for c in graph.collectives if c.size_bytes.at(1) == size_bytes)


def assert_alike(split, narrow):
    assert products(split) == products(narrow)
    assert split.parameters == narrow.parameters
    assert sorted(g.size_bytes for g in split.gradients) == sorted(g.size_bytes for g in narrow.gradients)
    assert held_bytes(split) == pytest.approx(held_bytes(narrow), rel=0.02)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {}),
        (8, {}),  # each key-value head is on two ranks
        (2, {"attention": "explicit", "precision": "amp-bf16"}),
        (2, {"recompute": "full", "precision": "mixed-bf16"}),
        (2, {"recompute": "selective", "attention": "explicit"}),
        (4, {"lora": 4}),
        (8, {"model_type": "phi3", "pad_token_id": 0}),  # one projection for queries, keys and values
        (2, {"model_type": "olmo2"}),  # a norm across all the heads
        (2, EXPERTS),  # and a norm within each head
        (2, LATENT),
    ],
)
def test_a_rank_runs_the_model_whose_heads_and_widths_are_divided(ranks, keywords):
    whole = LLAMA | keywords
    divided = {name: max(whole[name] // ranks, 1) for name in DIVIDED if name in whole}
    assert_alike(split_tensors(two_blocks(**keywords), ranks), two_blocks(**keywords | divided))


class Attention(nn.Module):
    """As a user might write it, with both products in one module and a key-value cache as an input."""

    def __init__(self, heads):
        super().__init__()
        self.qkv, self.out = (nn.Parameter(torch.empty(shape)) for shape in ((64, heads * 48), (heads * 16, 64)))

    def forward(self, x, keys, values):
        q, k, v = (x @ self.qkv).unflatten(2, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        scores = (q @ torch.cat([keys, k], 2).mT).softmax(-1)
        return x + (scores @ torch.cat([values, v], 2)).transpose(1, 2).flatten(2) @ self.out


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_a_users_module_and_its_cache_are_divided(mode):
    def graph(heads):
        return graph_of(
            Attention(heads), torch.rand(3, 5, 64), *(torch.rand(3, heads, 20, 16) for _ in "kv"), mode=mode
        )

    assert_alike(split_tensors(graph(4), 2), graph(2))


def test_a_pair_of_convolutions_is_divided_by_channel():
    def graph(channels):
        layers = nn.Conv2d(8, channels, 3, padding=1), nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, 8, 1)
        block = Function(lambda self, x: self.stem(x) + self.pair(self.stem(x)), stem=nn.Conv2d(3, 8, 1))
        block.pair = nn.Sequential(*layers)
        return graph_of(block, torch.rand(2, 3, 12, 12), mode="train")

    assert products(split_tensors(graph(32), 4)) == products(graph(8))


def test_each_pair_and_each_end_of_the_model_costs_one_all_reduce():
    split = split_tensors(two_blocks(), 2)
    assert exchanges(split) == {("forward", "all_reduce"): 2 * 2 + 1, ("backward", "all_reduce"): 2 * 2 + 1}
    assert exchanges(split, 4 * TOKENS) == {("forward", "all_reduce"): 2}  # the loss's maximum and sum
    assert exchanges(split_tensors(two_blocks(**EXPERTS), 2)) == exchanges(split)
    assert exchanges(split_tensors(two_blocks(lora=4), 4))["backward", "all_reduce"] == 2 * 2  # the table is frozen
    # The block's last product is not computed again, since nothing saves its result.
    recomputed = split_tensors(two_blocks(recompute="full", precision="mixed-bf16"), 2)
    assert exchanges(recomputed) - exchanges(split) == {("backward", "all_reduce"): 2}


def test_sequence_parallelism_scatters_and_gathers_and_divides_all_that_is_saved():
    whole, split = two_blocks(), split_tensors(two_blocks(), 4, True)
    assert exchanges(split) == {
        ("forward", "reduce_scatter"): 5,
        ("forward", "all_gather"): 5,
        ("backward", "reduce_scatter"): 5,
        ("backward", "all_gather"): 10,  # the gradients, and again the inputs, which only a share is saved of
    }
    assert products(split) == products(split_tensors(whole, 4))
    assert held_bytes(split)["activation"] == pytest.approx(held_bytes(whole)["activation"] / 4, rel=0.02)


def test_a_vocabulary_is_padded_and_inference_gathers_the_logits():
    split = split_tensors(two_blocks(mode="infer", vocab_size=1001), 4)
    head = [kernel for kernel in kernels_of(split) if kernel.gemm][-1]
    assert head.gemm.n == Affine(256)
    assert split.collectives[-1][:2] == ("all_gather", Affine(0, TOKENS * 1001 * 2))


def test_one_rank_runs_the_graph_itself():
    assert rank_graph(two_blocks(), Workload(gpus=4, sequence_parallel=True)) is two_blocks()


def test_heads_that_do_not_divide_are_refused_with_the_degrees_that_do():
    assert tensor_degrees(two_blocks()) == (1, 2, 4, 8)
    for keywords in ({"tensor_parallel": 3}, {"strategy": "tensor"}):
        with pytest.raises(GpucastError, match=r"3 GPUs cannot share 8 attention heads.* 1, 2, 4 and 8\."):
            check_tensor_degree(two_blocks(), Workload(gpus=3, **keywords))
    check_tensor_degree(two_blocks(), Workload(gpus=8, tensor_parallel=8))
    assert tensor_warnings(two_blocks(), 8) == []


def test_the_strategy_alone_prices_an_uneven_split_of_a_model_without_a_vocabulary():
    check_tensor_degree(transformer(), Workload(gpus=3, strategy="tensor"))
    assert "largest share" in tensor_warnings(transformer(), 3)[0]
    attention = [k for k in kernels_of(split_tensors(transformer(), 3), "forward") if k.kind == "attention"]
    assert [kernel.inputs[0].shape[1] for kernel in attention] == [6] * BLOCKS


def test_a_model_without_a_pair_stays_whole_and_says_so():
    graph = graph_of(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 8)), torch.rand(4, 8))
    assert products(split_tensors(graph, 2)) == products(graph)
    assert tensor_degrees(graph) == (1,)
    assert "no pair of layers" in tensor_warnings(graph, 2)[0]
