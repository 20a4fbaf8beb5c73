import numpy as np
import torch
from torch import nn

from gpucast.capture.trace.capture import capture_module
from gpucast.gnn.encode import KERNEL_COLUMNS, KINDS, NODE_COLUMNS, Columns, encode
from gpucast.gnn.setting import Setting
from gpucast.hardware.catalogue import find_device
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.workload import Workload


def chain(layers, batch=4, scalable=False):
    model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(64, 64), nn.ReLU())))
    return capture_module(model, (torch.zeros(batch, 64),), {}, Workload(batch=batch), scalable)


def test_a_chain_merges_into_its_two_ends_and_its_two_inner_nodes():
    encoded = encode(chain(50))
    assert sorted(Columns(encoded.nodes, NODE_COLUMNS)["count"]) == [1, 1, 49, 49]


def test_merging_keeps_the_flops():
    graph = build_graph(Recipe(model="resnet18"), Workload())
    encoded = encode(graph)
    nodes = Columns(encoded.nodes, NODE_COLUMNS)
    flops = Columns(encoded.kernels, KERNEL_COLUMNS).at("flops", 3)[nodes["kernel"].astype(int)] @ nodes["count"]
    assert np.isclose(flops, graph.forward_flops(3))


def test_a_graph_of_one_batch_and_a_graph_of_all_batches_get_the_same_time():
    exact, general = chain(3, batch=4096), chain(3, batch=4096, scalable=True)
    assert (exact.only_batch, general.only_batch) == (4096, None)
    setting = Setting(find_device("a100"), Workload(batch=4096))
    steps = load_checkpoint().ensemble.step_times([encode(exact), encode(general)], [setting] * 2)
    assert np.isclose(*(step.step_ms for step in steps), rtol=1e-4)


def test_a_step_does_not_depend_on_what_shares_its_pass_and_its_nodes_add_up():
    ensemble = load_checkpoint().ensemble
    graphs = [encode(chain(layers)) for layers in (1, 5, 2)]
    settings = [Setting(find_device(name), Workload(batch=4)) for name in ("t4", "h100", "mi300x")]
    together = ensemble.step_times(graphs, settings)
    for graph, setting, step in zip(graphs, settings, together, strict=True):
        assert np.isclose(ensemble.step_times([graph], [setting])[0].step_ms, step.latency_ms, rtol=1e-5)
        assert np.isclose(step.node_ms.sum(), step.latency_ms)


def test_weight_norm_has_a_row_for_each_filter_and_costs_little_beside_its_convolution():
    plain, normed = nn.Conv1d(512, 1024, 3), nn.utils.parametrizations.weight_norm(nn.Conv1d(512, 1024, 3))
    workload = Workload(batch=16, mode="train")
    graphs = [encode(capture_module(model, (torch.empty(16, 512, 1000),), {}, workload)) for model in (plain, normed)]
    kernels = Columns(graphs[1].kernels, KERNEL_COLUMNS)
    norms = kernels["kind"] == KINDS.index("layer_norm")
    assert [kernels[name][norms].tolist() for name in ("rows", "row_length")] == [[1024] * 2, [512 * 3] * 2]
    without, with_norm = load_checkpoint().ensemble.step_times(graphs, [Setting(find_device("a100"), workload)] * 2)
    assert with_norm.device_ms < 1.2 * without.device_ms
