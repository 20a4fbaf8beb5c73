import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parallel_models import A100, random_schedule, single_gpu_step, timer, transformer

from gpucast.hardware.catalogue import find_device
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.parallel.coverage import parallel_warnings
from gpucast.parallel.partition import outline
from gpucast.parallel.schedule import Schedule
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.workload import Timing, Workload

STRATEGIES = ("ddp", "dp", "fsdp", "tensor", "pipeline")
FAST_TO_SLOW = [
    ("link", ("nvlink", "nvlink2", "nvlink1", "pcie4", "pcie-switch", "pcie-mixed", "pcie3-no-p2p")),
    ("link", ("nvlink", "nvlink-bridge", "pcie4", "pcie4-no-p2p")),
    ("link", ("pcie4", "pcie3", "pcie3-no-p2p")),
    ("network", ("infiniband-1600g", "infiniband-200g", None, "ethernet-100g", "ethernet-10g", "ethernet-1g")),
]


MEASURED = {"replication + PCIe": 64, "DataParallel": 4}


def run(seed=None, graph=None, device=A100, **workload):
    workload = Workload(**{"batch": 16, "mode": "train", **workload})
    graph, schedule = graph or transformer(workload.mode), Schedule() if seed is None else random_schedule(seed)
    [step] = schedule.time([single_gpu_step(graph, workload, device)])
    warnings = parallel_warnings(MEASURED, graph, device, workload)
    return SimpleNamespace(**vars(step), exposed_communication_ms=step.exposed_communication_ms, warnings=warnings)


@settings(max_examples=60)
@given(
    seed=st.integers(0, 30),
    strategy=st.sampled_from(STRATEGIES),
    gpus=st.integers(2, 8),
    per_node=st.sampled_from([1, 2, 4, 8]),
    batch=st.sampled_from([1, 16, 512]),
    order=st.sampled_from(FAST_TO_SLOW),
)
def test_a_slower_link_is_never_faster_whatever_the_weights(seed, strategy, gpus, per_node, batch, order):
    key, names = order
    shared = {"strategy": strategy, "gpus": gpus, "gpus_per_node": per_node, "batch": batch}
    times = [run(seed, **shared, **{key: name}).latency_ms for name in names]
    assert all(slow >= fast * (1 - 1e-5) for fast, slow in itertools.pairwise(times))


@given(
    seed=st.integers(0, 30),
    strategy=st.sampled_from(["ddp", "dp"]),
    mode=st.sampled_from(["train", "infer"]),
    gpus=st.integers(1, 2**17),
    batch=st.integers(1, 4096),
    accumulate=st.integers(1, 4),
)
def test_replicas_are_never_superlinear(seed, strategy, mode, gpus, batch, accumulate):
    step = run(seed, strategy=strategy, mode=mode, gpus=gpus, batch=batch, accumulate=accumulate)
    alone = run(seed, mode=mode, batch=batch, accumulate=accumulate)
    assert alone.latency_ms * (1 - 1e-9) <= step.latency_ms < float("inf")
    assert 0 <= step.exposed_communication_ms <= (step.latency_ms - alone.latency_ms) * 1.001 + 0.01


@settings(max_examples=60)
@given(
    seed=st.integers(0, 30),
    gpus=st.sampled_from([2, 8, 32]),
    batch=st.sampled_from([1, 16, 512]),
    accumulate=st.integers(1, 3),
    link=st.sampled_from(["nvlink", "nvlink-bridge", "pcie4", "pcie3-no-p2p"]),
    network=st.sampled_from(["infiniband-1600g", "ethernet-100g", "ethernet-1g"]),
)
def test_zero1_differs_from_ddp_only_by_its_exposed_transfers_and_its_update(seed, **shared):
    ddp, zero1 = (run(seed, strategy=name, **shared) for name in ("ddp", "zero1"))
    graph = transformer()
    saved_ms = (1 - 1 / shared["gpus"]) * timer(graph)(shared["batch"]).node_ms @ outline(graph).optimizer
    assert ddp.kernels_ms - zero1.kernels_ms == pytest.approx(saved_ms, rel=1e-3)
    # The rest is packing and the wait for the slowest GPU, of which the smaller update saves its own share.
    rest_ms = [step.latency_ms - step.kernels_ms - step.exposed_communication_ms for step in (ddp, zero1)]
    assert -1e-6 * ddp.latency_ms <= rest_ms[0] - rest_ms[1] <= rest_ms[0] * saved_ms / ddp.kernels_ms + 1e-3


@pytest.mark.parametrize("link", ["nvlink", "pcie4", "pcie4-no-p2p"])
@pytest.mark.parametrize(("gpus", "network"), [(8, None), (32, "infiniband-200g"), (32, "ethernet-10g")])
@pytest.mark.parametrize("batch", [4, 256])
def test_the_packaged_zero1_exposes_at_most_an_all_gather_more_than_ddp(link, gpus, network, batch):
    """A reduce-scatter and an all-gather move the bytes of an all-reduce, and only the first can hide."""
    schedule, graph = load_checkpoint().schedule, transformer()

    def exposed_ms(strategy, **timing):
        workload = Workload(batch=batch, mode="train", gpus=gpus, link=link, network=network, strategy=strategy)
        return schedule.time([single_gpu_step(graph, workload, timing=Timing(**timing))])[0].exposed_communication_ms

    all_reduce_ms, both_ms = (exposed_ms(name, overlapped_gradients=False) for name in ("ddp", "zero1"))
    assert both_ms == pytest.approx(all_reduce_ms, rel=0.3)
    assert 0.9 * exposed_ms("ddp") < exposed_ms("zero1") < exposed_ms("ddp") + 0.55 * both_ms


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_gpu_is_the_single_gpu_prediction(strategy):
    step = run(3, strategy=strategy, link="pcie3", network="ethernet-1g")
    assert (step.latency_ms, step.exposed_communication_ms) == (timer(transformer())(16).latency_ms, 0)
    assert not step.warnings


def test_inference_is_independent_replicas():
    step = run(mode="infer", gpus=512, network="ethernet-1g")
    assert (step.latency_ms, step.warnings) == (run(mode="infer").latency_ms, [])


def test_a_slow_link_costs_bert_large_more_than_mobilenet():
    pytest.importorskip("transformers")
    large = '{"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}'
    bert = Recipe(model="transformers:bert", head="BertForQuestionAnswering", config=large, seq_len=128)
    costs = []
    for recipe in (bert, Recipe(model="torchvision:mobilenet_v2")):
        graph = build_graph(recipe, Workload(batch=16, mode="train"))
        slow, fast = (run(graph=graph, gpus=8, link=link).latency_ms for link in ("pcie3", "nvlink"))
        costs.append(slow / fast)
    assert costs[0] > costs[1] > 1


def test_a_slow_network_sets_the_step_at_the_ring_formula():
    wire_ms = 2 * 15 / 16 * 4 * transformer().parameters / 125e3
    assert wire_ms < run(gpus=16, network="ethernet-1g").latency_ms < 1.6 * wire_ms


def test_a_long_backward_pass_hides_most_of_the_exchange():
    short, long = (run(gpus=8, link="pcie4", batch=batch).exposed_communication_ms for batch in (1, 1024))
    assert long < short / 2


def test_accumulation_does_not_repeat_the_exchange():
    once, four = (run(gpus=8, link="pcie3", accumulate=count) for count in (1, 4))
    assert four.exposed_communication_ms == pytest.approx(once.exposed_communication_ms)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": 8, "strategy": "fsdp"}, "No measurement backs full sharding"),
        ({"gpus": 8, "strategy": "pipeline"}, "16 micro-batches of 1"),
        ({"gpus": 65}, "beyond the 64"),
        ({"gpus": 16, "network": "ethernet-10g"}, "No measurement backs replication + TCP"),
        ({"gpus": 2, "strategy": "dp", "mode": "infer"}, "No measurement backs DataParallel + inference"),
        ({"gpus": 8, "strategy": "dp"}, "beyond the 4"),
        ({"gpus": 16, "strategy": "dp"}, "cannot span nodes"),
        ({"gpus": 2, "link": "pcie-switch"}, "No measurement backs the link"),
        ({"gpus": 2, "device": find_device("MI300X")}, "NVIDIA GPUs only"),
    ],
)
def test_warnings(settings, message):
    assert message in " ".join(run(**settings).warnings)
    assert not run(gpus=64).warnings
