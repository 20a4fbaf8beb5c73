"""With every loss and overhead taken out, the schedule gives the textbook's times."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from parallel_models import (
    A100,
    BLOCKS,
    IDEAL,
    TOKENS,
    WIDTH,
    random_schedule,
    schedule_with,
    single_gpu_step,
    timer,
    transformer,
)

from gpucast import arrays
from gpucast.dataset.load import load_collectives
from gpucast.gnn.encode import encode
from gpucast.gnn.setting import Setting
from gpucast.hardware.catalogue import find_device
from gpucast.parallel.axes import AXES, rank_graph
from gpucast.parallel.collectives import OPERATIONS, Ring, collective_ms
from gpucast.parallel.partition import outline
from gpucast.parallel.schedule import origins_of, timeline
from gpucast.parallel.work import WorkColumns, step_works
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.predictor.steps import Question, rank_steps
from gpucast.training import tensors
from gpucast.training.tensors import to_tensors
from gpucast.workload import Timing, Workload

WEIGHT_BYTES = 4 * 8 * 12_596_224
STREAM_BYTES = 16 * TOKENS * WIDTH * 4
# One GPU in each node, on a wire so slow that nothing else counts.
WIRE = {"gpus_per_node": 1, "network": "infiniband-0.008g"}
WIRE_BYTES_PER_MS = 1000


def rank_step(timing=None, origins=(), **settings):
    workload = Workload(**{"batch": 16, "mode": "train", **settings})
    graph = rank_graph(transformer(workload.mode), workload)
    return single_gpu_step(graph, workload, timing=timing or Timing(), origins=origins)


def run(schedule=IDEAL, **settings):
    return schedule.time([rank_step(**settings)])[0]


def wire_bytes(**settings):
    return run(**WIRE, **settings).latency_ms * WIRE_BYTES_PER_MS


@pytest.mark.parametrize("batch", [1, 16, 1024])
@pytest.mark.parametrize("mode", ["train", "infer"])
def test_without_exchanges_the_equations_give_the_networks_step(mode, batch):
    """The host limits the smallest of these steps, and the device the largest."""
    workload, predictor, graph = Workload(batch=batch, mode=mode), load_checkpoint(), transformer(mode)
    (step,) = rank_steps(predictor.ensemble, [Question(Setting(A100, workload), encode(graph), graph)])
    columns, schedule = WorkColumns.of(step_works([step])), predictor.schedule
    times = timeline(schedule.factors.values([()]), schedule.weights, columns)
    assert times.latency_ms[0] == pytest.approx(step.time.latency_ms, rel=1e-5)
    assert not times.transfers_ms.any()


@pytest.mark.parametrize(
    ("strategy", "once", "each_pass"), [("ddp", 2, 0), ("zero1", 2, 0), ("zero2", 1, 1), ("fsdp", 0, 3)]
)
@pytest.mark.parametrize("passes", [1, 3])
def test_each_kind_of_sharding_moves_what_the_zero_paper_says(strategy, once, each_pass, passes):
    """A ring moves (n - 1) / n of the weights in each gather and in each scatter."""
    moved = wire_bytes(gpus=4, strategy=strategy, accumulate=passes)
    assert moved == pytest.approx((once + each_pass * passes) * 3 / 4 * WEIGHT_BYTES, rel=0.01)


def test_sharded_inference_gathers_once_and_only_sharded_weights():
    assert wire_bytes(gpus=4, strategy="fsdp", mode="infer") == pytest.approx(3 / 4 * WEIGHT_BYTES, rel=0.01)
    assert not run(gpus=4, strategy="zero2", mode="infer").transfers_ms


def test_float32_gradients_double_what_is_reduced_and_not_what_is_gathered():
    settings = {"gpus": 4, "strategy": "fsdp", "precision": "bf16"}
    wide, narrow = (wire_bytes(timing=Timing(float32_gradients=each), **settings) for each in (True, False))
    assert wide / narrow == pytest.approx(4 / 3, rel=0.01)


def test_hybrid_sharding_sends_the_gradients_between_nodes_once():
    """Each of a node's four GPUs reduces a quarter of them over a quarter of the wire."""
    step = run(gpus=8, gpus_per_node=4, network=WIRE["network"], strategy="hsdp", accumulate=3)
    assert step.transfers_ms["replicate"] * WIRE_BYTES_PER_MS == pytest.approx(WEIGHT_BYTES, rel=0.01)
    assert step.transfers_ms["shard"] < step.transfers_ms["replicate"] / 1000


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_tensor_parallelism_reduces_the_stream_twice_in_each_block_and_direction(mode):
    calls = 2 * BLOCKS * (2 if mode == "train" else 1)
    assert wire_bytes(gpus=2, strategy="tensor", mode=mode) == pytest.approx(calls * STREAM_BYTES, rel=0.04)


def test_a_fast_link_hides_all_but_the_first_gather_and_the_last_scatter():
    hidden, shown = (
        run(gpus=8, strategy="fsdp", batch=1024, schedule=schedule_with(odds, schedule=IDEAL))
        for odds in ({}, {"unhidden_odds": 1e9})
    )
    assert hidden.exposed_communication_ms / shown.exposed_communication_ms == pytest.approx(2 / (3 * BLOCKS), 0.01)


def test_sharding_divides_the_optimizers_work():
    graph, settings = transformer(), {"gpus": 4, "strategy": "zero1"}
    optimizer_ms = timer(graph)(16).node_ms @ outline(graph).optimizer
    assert run().kernels_ms - run(**settings).kernels_ms == pytest.approx(3 / 4 * optimizer_ms, rel=1e-3)


@pytest.mark.parametrize("count", [1, 4, 16])
def test_a_pipeline_idles_as_gpipe_says(count):
    step = run(mode="infer", strategy="pipeline", gpus=4, micro_batches=count)
    assert step.bubble_ms / step.latency_ms == pytest.approx(3 / (count + 3), rel=0.01)
    assert step.kernels_ms == pytest.approx(timer(transformer("infer"))(16).latency_ms / 4, rel=0.01)


def test_a_stage_sends_each_micro_batch_forward_and_its_gradient_back():
    step = run(strategy="pipeline", gpus=2, micro_batches=4, **WIRE)
    assert step.transfers_ms["pipeline"] * WIRE_BYTES_PER_MS == pytest.approx(2 * STREAM_BYTES, rel=0.01)


def test_the_host_limits_small_collectives():
    slow = schedule_with({"tensor_call_ms": 100}, schedule=IDEAL)
    settings = {"gpus": 2, "strategy": "tensor", "mode": "infer"}
    assert run(slow, **settings).latency_ms == pytest.approx(2 * BLOCKS * 100, rel=0.01)
    assert run(slow, host="fast", **settings).latency_ms == pytest.approx(2 * BLOCKS * 50, rel=0.01)


def test_the_terms_for_kernels_reach_only_a_source_that_the_network_lacks():
    schedule = schedule_with({"matmul_factor": 2, "other_factor": 2}, "source-kernels/theirs", IDEAL)
    schedule = schedule_with({"attention_factor": 2}, "system-kernels/theirs/old", schedule)
    asked = [("theirs", "old", False), ("theirs", "old", True), ("", "", False)]
    times = [run(schedule, origins=origins_of(Workload(), Timing(), *each), mode="infer").latency_ms for each in asked]
    plain_ms = timer(transformer("infer"))(16).latency_ms
    assert times == pytest.approx([2 * plain_ms, plain_ms, plain_ms])


@pytest.mark.parametrize(
    ("settings", "axis", "expected"),
    [
        ({"gpus": 32, "tensor_parallel": 8}, "tensor", (8, 8, 1)),
        ({"gpus": 32, "tensor_parallel": 16}, "tensor", (16, 8, 2, 100)),
        ({"gpus": 32, "tensor_parallel": 8}, "replicate", (4, 1, 4, 12.5)),
        ({"gpus": 32, "tensor_parallel": 2}, "replicate", (16, 4, 4, 50)),
        ({"gpus": 32, "tensor_parallel": 2, "pipeline_parallel": 4}, "replicate", (4, 4, 1)),
        ({"gpus": 32, "tensor_parallel": 2, "pipeline_parallel": 4}, "pipeline", (2, 1, 2, 12.5)),
        ({"gpus": 8, "tensor_parallel": 2, "pipeline_parallel": 4}, "pipeline", (2, 2, 1)),
        ({"gpus": 16, "strategy": "pipeline"}, "pipeline", (2, 1, 2, 31.5)),  # one GPU's PCIe slot
        ({"gpus": 32, "strategy": "hsdp"}, "shard", (8, 8, 1)),
        ({"gpus": 32, "strategy": "hsdp"}, "replicate", (4, 1, 4, 12.5)),
        ({"gpus": 12, "tensor_parallel": 3}, "tensor", (3, 2, 2, 25)),  # ranks 6, 7 and 8
    ],
)
def test_each_group_crosses_its_own_links(settings, axis, expected):
    (ring,) = (each.ring(A100, Workload(network="infiniband-800g", **settings)) for each in AXES if each.name == axis)
    assert (ring.gpus, ring.local_gpus, ring.nodes, ring.network_gigabytes_per_s)[: len(expected)] == expected


def test_a_bridge_serves_neighbours_only():
    workload = Workload(gpus=4, tensor_parallel=2, link="nvlink-bridge")
    rings = [Ring.along(find_device("A100-PCIe-80GB"), workload, axis) for axis in ("tensor", "replicate")]
    assert [ring.pcie for ring in rings] == [False, True]


meshes = st.builds(
    lambda tensor, pipeline, rest, **more: {
        "gpus": tensor * pipeline * rest,
        "tensor_parallel": tensor,
        "pipeline_parallel": pipeline,
        **more,
    },
    tensor=st.sampled_from([1, 2, 4]),
    pipeline=st.sampled_from([1, 2, 3]),
    rest=st.sampled_from([1, 2, 5, 16]),
    strategy=st.sampled_from(["ddp", "zero1", "zero2", "fsdp", "hsdp"]),
    gpus_per_node=st.sampled_from([1, 4, 8]),
    batch=st.sampled_from([1, 48]),
    accumulate=st.sampled_from([1, 4]),
)


@settings(max_examples=40)
@given(seed=st.integers(0, 30), mesh=meshes)
def test_a_slower_link_or_network_is_never_faster_whatever_the_constants(seed, mesh):
    orders = {
        "link": ("nvlink", "nvlink-bridge", "pcie4", "pcie3-no-p2p"),
        "network": ("infiniband-3200g", "infiniband-200g", "ethernet-200g", "ethernet-1g"),
    }
    for key, names in orders.items():
        times = [run(random_schedule(seed), **mesh, **{key: name}).latency_ms for name in names]
        assert all(slow >= fast * (1 - 1e-9) for fast, slow in itertools.pairwise(times))


@settings(max_examples=40)
@given(seed=st.integers(0, 30), mesh=meshes)
def test_the_parts_of_a_step_never_exceed_it(seed, mesh):
    step = run(random_schedule(seed), **mesh)
    assert step.kernels_ms + step.bubble_ms + step.exposed_communication_ms <= step.latency_ms * (1 + 1e-9)
    assert min(step.kernels_ms, step.bubble_ms + 1e-9, step.host_share + 1e-9, *step.transfers_ms.values()) > 0


def test_numpy_and_torch_agree_and_every_factor_has_a_gradient():
    steps = [
        rank_step(Timing(early_attention=True)),
        rank_step(gpus=256, tensor_parallel=4, pipeline_parallel=4, strategy="hsdp", accumulate=3, gpus_per_node=16),
        rank_step(gpus=16, strategy="zero1", link="pcie3-no-p2p", network="ethernet-10g"),
        rank_step(Timing(ratios_only=True, loader=True), gpus=4, link="pcie3"),
        rank_step(Timing(upload="pageable"), gpus=4, strategy="dp"),
        rank_step(gpus=2, strategy="pipeline", mode="infer"),
        rank_step(offload="weights"),
    ]
    schedule, columns = random_schedule(0), WorkColumns.of(step_works(steps))
    columns.rank["host_share"][:] = 0.5
    values = schedule_with({"step_ms": 10}, schedule=schedule).factors.values([()] * len(steps))
    learned = {name: own.requires_grad_() for name, own in to_tensors(values).items()}
    theirs = timeline(learned, to_tensors(schedule.weights), to_tensors(columns), tensors)
    for ours, other in zip(timeline(values, schedule.weights, columns), theirs, strict=True):
        assert ours == pytest.approx(other.detach().numpy(), rel=1e-3, abs=1e-3)
    gradients = dict(zip(learned, torch.autograd.grad(theirs.latency_ms.sum(), list(learned.values())), strict=True))
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    # This model has no tokens and no experts, threads stay in one node, and this timer's host is too quick to count.
    idle = {name for name, gradient in gradients.items() if not gradient.any()}
    idle = {name for name in idle if not name.startswith(("all_to_all", "context", "expert"))}
    assert idle <= {"threads_nodes_growth", "offload_gpus_growth", "offload_nodes_growth", "host_factor"}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_collective_takes_the_time_of_nccls_tables(mirror, operation):
    schedule = load_checkpoint().schedule
    rows = [row for row in load_collectives(["nccl"]) if row.operation == operation and row.is_typical]
    rings = [Ring.along(r.device, Workload(gpus=r.gpus, strategy="tensor", link=r.link), "tensor") for r in rows]
    size_bytes, measured_ms = np.array([(row.size_bytes, row.latency_ms) for row in rows]).T
    cost, index = schedule.ring_cost(rings), OPERATIONS.index(operation)
    errors = collective_ms(schedule.factors.value_of(), cost, index, size_bytes, 1, arrays) / measured_ms - 1
    # A send has the bandwidth of an all-reduce between two GPUs, which Vidur's sends beat.
    assert abs(np.median(errors)) < (0.2 if operation == "send_recv" else 0.1)
    assert np.abs(errors).mean() < 0.25
