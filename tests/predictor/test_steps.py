"""Training, scoring and `predict` price a step alike, in NumPy and in torch."""

from dataclasses import replace

import numpy as np
import pytest

import gpucast
from gpucast import arrays
from gpucast.dataset.measurement import Measurement
from gpucast.gnn.network import Network
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.training import tensors
from gpucast.training.corpus import build_corpus
from gpucast.training.scoring import answer_rows
from gpucast.training.tensors import to_tensors
from gpucast.workload import STRATEGIES, Workload

MODEL = "torchvision:resnet18"


def row(gpu="a100", **workload):
    workload = Workload(**{"batch": 32, "mode": "train", **workload})
    return Measurement(source="", system="", recipe=Recipe(model=MODEL), workload=workload, device=find_device(gpu))


def test_both_backends_have_the_same_operations():
    assert arrays.__all__ == tensors.__all__


@pytest.mark.parametrize("rows", [0, 1, 63, 64, 1000])
def test_a_product_in_blocks_is_the_whole_product(rows):
    random = np.random.default_rng(rows)
    x, weight, bias = random.normal(size=(rows, 64)), random.normal(size=(64, 64)), random.normal(size=64)
    assert arrays.linear(x, weight, bias) == pytest.approx(x @ weight.T + bias)


def test_the_network_is_the_same_in_numpy_and_in_pytorch_geometric():
    rows = [row("t4", accumulate=3), row("h100", batch=1, mode="infer", compile=True), row("mi300x", batch=512)]
    corpus, ensemble = build_corpus(rows), load_checkpoint().ensemble
    batch, member = ensemble.collate(corpus.graphs, corpus.settings), ensemble.members[0]
    for ours, theirs in zip(
        member(batch), Network(to_tensors(member.weights), tensors)(to_tensors(batch)), strict=True
    ):
        assert ours == pytest.approx(theirs.numpy(), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("gpus", "accumulate"), [(1, 4), (4, 1), (4, 2)])
def test_scoring_reads_no_measured_time_and_agrees_with_predict(strategy, gpus, accumulate):
    workload = {"strategy": strategy, "gpus": gpus, "accumulate": accumulate}
    corpus = build_corpus([row(**workload), replace(row(**workload), latency_ms=1e5)])
    expected = gpucast.predict(MODEL, gpu="a100", batch=32, mode="train", **workload)
    assert answer_rows(load_checkpoint(), corpus).step_ms == pytest.approx([expected.latency_ms] * 2, rel=1e-5)


def test_what_training_fits_repeats_the_passes_but_not_the_optimizer():
    corpus, ensemble = build_corpus([row(), row(accumulate=4)]), load_checkpoint().ensemble
    alone = replace(ensemble, members=ensemble.members[:1])
    [once] = alone.step_times(corpus.graphs[:1], corpus.settings[:1])
    graph = corpus.full_graph(0)
    optimizer_ms = once.node_ms @ [graph.kernels[node.kernel].phase == "optimizer" for node in graph.nodes]
    adding_ms = 3 * 4 * 11_689_512 / (corpus.rows[0].device.memory_gbps * 1e6)
    fitted_ms = alone.members[0].step_ms(ensemble.collate(corpus.graphs, corpus.settings))
    assert fitted_ms == pytest.approx([once.latency_ms, 4 * once.latency_ms - 3 * (optimizer_ms - adding_ms)], rel=1e-5)
