"""The models that are rebuilt for measurements, against their originals' parameter counts."""

import pytest

from gpucast.dataset.source import zoo_recipe
from gpucast.models.build import build_graph
from gpucast.workload import Workload

TRANSFORMER_XL = zoo_recipe("transformer_xl", layers=16, width=512, heads=8, tokens=192, attention_dropout=0)


def train(recipe, precision):
    return build_graph(recipe, Workload(batch=3, mode="train", precision=precision), scalable=True)


@pytest.mark.parametrize(
    ("recipe", "millions"), [(zoo_recipe("unet"), 31.0), (zoo_recipe("ssd300"), 22.9), (zoo_recipe("waveglow"), 268.3)]
)
def test_one_graph_serves_every_batch(recipe, millions):
    graph = train(recipe, "amp-fp16")
    assert (round(graph.parameters / 1e6, 1), graph.only_batch, graph.warnings) == (millions, None, ())


def test_transformer_xl_attends_to_its_memory_and_scores_every_word():
    graph = train(TRANSFORMER_XL, "fp16")
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    layer = 384 * 3 * 512**2 + 192 * (1 + 8) * 512**2 + 3 * 192 * 384 * 512
    forward = sum(kernel.flops.per_sample for kernel in kernels if kernel.phase == "forward")
    assert (graph.parameters, forward) == (191_948_759, 2 * (16 * layer + 192 * 512 * 267_735))


def test_stable_diffusion_2_is_its_unet_vae_and_text_encoder():
    pytest.importorskip("diffusers")
    graph = train(zoo_recipe("stable_diffusion_2"), "amp-bf16")
    assert graph.parameters == 865_910_724 + 83_653_863 + 340_387_840
