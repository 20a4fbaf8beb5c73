import numpy as np
import pytest
from parallel_models import BLOCKS, TOKENS, WIDTH, transformer
from split_models import LLAMA, llama

from gpucast.errors import GpucastError
from gpucast.graph.ir import Affine, Gradient, Graph
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.parallel.partition import layers, most_stages, outline, stage_of_layer, stages_of
from gpucast.workload import Workload

STREAM_BYTES = TOKENS * WIDTH * 4


def test_blocks_are_layers_in_both_passes():
    graph, units = transformer(), layers(transformer())
    assert units.weight_share == pytest.approx([1 / BLOCKS] * BLOCKS)
    assert set(units.entering_bytes[1:]) == {Affine(0, STREAM_BYTES)}
    for node, layer in zip(graph.nodes, units.of_node, strict=True):
        assert not node.module or node.module.startswith(str(layer))


def test_a_resnet_has_its_stem_its_blocks_and_its_classifier():
    graph = build_graph(Recipe(model="torchvision:resnet18"), Workload())
    assert len(layers(graph)) == 1 + 8 + 1
    for stages in range(2, 11):
        assigned = stage_of_layer(graph, stages)
        assert set(np.diff(assigned)) <= {0, 1}
        assert (assigned[0], assigned[-1]) == (0, stages - 1)


def test_equal_layers_are_shared_out_evenly():
    assert stage_of_layer(transformer(), 4).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_stage_is_whole_blocks_with_the_embedding_first_and_the_head_last():
    graph = llama(vocab_size=4096, recompute="full")  # its head is the work of two or three blocks
    stages = stages_of(graph, 4, True)
    for node, stage in zip(graph.nodes, stages.of_node, strict=True):
        if node.module.startswith("model.layers."):
            assert stage == int(node.module.split(".")[2]) // 2
        assert stage == {"model.embed_tokens": 0, "lm_head": 3}.get(node.module, stage)
    assert np.bincount(stage_of_layer(graph, 4)[:8]).tolist() == [1, 3, 3, 1]
    assert most_stages(graph) == 8
    with pytest.raises(GpucastError, match="at most 8 stages"):
        stage_of_layer(graph, 16)


def test_each_stage_that_reads_a_tied_weight_has_a_copy():
    graph = llama(tie_word_embeddings=True)
    table = LLAMA["vocab_size"] * LLAMA["hidden_size"]
    assert stages_of(graph, 2).weight_share.sum() == pytest.approx(1 + table / graph.parameters, rel=0.002)


@pytest.mark.parametrize("seed", range(3))
def test_buckets_are_pytorchs(seed):
    import torch

    sizes = np.random.default_rng(seed).integers(1, 3_000_000, 40).tolist()
    gradients = tuple(Gradient(str(node), 4 * size, node) for node, size in enumerate(sizes))
    graph = Graph(kernels=(), nodes=(), storages=(), gradients=gradients, parameters=0, input_bytes=Affine(0))
    tensors = [torch.empty(size, device="meta") for size in sizes]
    expected, _ = torch.distributed._compute_bucket_assignment_by_size(tensors, [2**20, 25 * 2**20])
    assert list(outline(graph).bucket_bytes) == [sum(4 * sizes[i] for i in group) for group in expected]
