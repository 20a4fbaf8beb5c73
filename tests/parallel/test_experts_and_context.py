"""Expert and context parallelism, interleaving, FP8 and offload, against counts that are worked out by hand."""

import itertools
import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parallel_models import IDEAL, random_schedule, single_gpu_step

from gpucast.errors import GpucastError
from gpucast.graph.backend import Backend
from gpucast.hardware.catalogue import find_device
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.parallel.axes import rank_graph
from gpucast.parallel.rank_memory import parallel_memory
from gpucast.predictor.steps import check_step
from gpucast.workload import Timing, Workload

H100 = find_device("H100")
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_WIDTH, TOKENS = 8, 512, 8, 2, 64, 1024
EXPERTS, CHOSEN, INNER = 16, 2, 384
EXPERT_WEIGHTS = LAYERS * EXPERTS * 3 * HIDDEN * INNER
CONFIG = {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": 1024, "head_dim": HEAD_WIDTH}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "num_experts": EXPERTS}
CONFIG |= {"num_experts_per_tok": CHOSEN, "moe_intermediate_size": INNER}
EVEN = Timing(even_routing=True)
# One GPU in each node, on a wire so slow that nothing else counts.
WIRE, WIRE_BYTES_PER_MS = {"gpus_per_node": 1, "network": "infiniband-0.008g"}, 1000


@cache
def mixture(recompute="none"):
    recipe = Recipe(model="transformers:qwen3_moe", config=json.dumps(CONFIG, sort_keys=True), seq_len=TOKENS)
    return build_graph(recipe, step(recompute=recompute), scalable=True, backend=Backend.of(H100))


def step(**keywords):
    return Workload(**{"mode": "train", "precision": "mixed-bf16", "optimizer": "adamw-fused", **keywords})


def timed(schedule=IDEAL, timing=EVEN, **keywords):
    workload = step(**keywords)
    graph = rank_graph(mixture(workload.recompute), workload)
    return schedule.time([single_gpu_step(graph, workload, H100, timing=timing)])[0]


def memory(**keywords):
    return parallel_memory(mixture(), step(**keywords))


def held_bytes(graph, role):
    return sum(storage.size_bytes.at(1) for storage in graph.storages if storage.role == role)


def flops(graph):
    return sum(graph.kernels[node.kernel].flops.at(3) for node in graph.nodes)


def test_degrees_of_one_give_the_plain_answer():
    plain = {"gpus": 8, "strategy": "fsdp"}
    ones = plain | {"expert_parallel": 1, "context_parallel": 1, "context_exchange": "all-to-all", "virtual_stages": 1}
    assert timed(random_schedule(0), **ones) == timed(random_schedule(0), **plain)
    assert memory(**ones) == memory(**plain)


@settings(max_examples=20)
@given(
    expert=st.sampled_from([1, 2, 8]),
    context=st.sampled_from([1, 2, 4]),
    exchange=st.sampled_from(["ring", "all-to-all"]),
    precision=st.sampled_from(["mixed-bf16", "mixed-fp8"]),
    fused=st.booleans(),
)
def test_the_ranks_of_a_replica_do_the_models_arithmetic_between_them(expert, context, exchange, precision, fused):
    degrees = {"expert_parallel": expert, "context_parallel": context, "context_exchange": exchange}
    rank = rank_graph(mixture(), step(gpus=8, precision=precision, fused_kernels=fused, **degrees))
    assert context * flops(rank) == pytest.approx(flops(mixture()), rel=1e-3)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 30),
    keywords=st.fixed_dictionaries(
        {
            "expert_parallel": st.sampled_from([1, 4, 16]),
            "context_parallel": st.sampled_from([1, 8]),
            "context_exchange": st.sampled_from(["ring", "all-to-all"]),
            "virtual_stages": st.sampled_from([1, 2]),
            "strategy": st.sampled_from(["ddp", "zero1", "fsdp", "hsdp"]),
        }
    ),
)
def test_a_slower_link_or_network_is_never_faster(seed, keywords):
    keywords |= {"gpus": 64, "gpus_per_node": 4, "pipeline_parallel": 2, "accumulate": 2}
    orders = {"link": ("nvlink", "pcie4", "pcie3-no-p2p"), "network": ("infiniband-3200g", "roce-200g", "ethernet-1g")}
    for key, names in orders.items():
        times = [timed(random_schedule(seed), Timing(), **keywords, **{key: name}).latency_ms for name in names]
        assert all(slow >= fast * (1 - 1e-9) for fast, slow in itertools.pairwise(times))


def test_a_rank_holds_its_share_of_the_experts_and_all_the_other_weights():
    rank, kept = rank_graph(mixture(), step(gpus=4, expert_parallel=4)), mixture().parameters - EXPERT_WEIGHTS * 3 // 4
    assert rank.parameters == kept
    sizes = [held_bytes(rank, role) for role in ("weight", "gradient", "optimizer")]
    assert sizes == pytest.approx([2 * kept, 2 * kept, 12 * kept], rel=1e-3)


@pytest.mark.parametrize("expert", [1, 2, 8])
def test_a_sharded_optimizer_keeps_the_same_share_however_the_experts_are_dealt(expert):
    held = memory(gpus=8, strategy="zero1", expert_parallel=expert).by_role["optimizer"]
    assert held == pytest.approx(12 * mixture().parameters / 8, rel=0.01)


@pytest.mark.parametrize(("recompute", "passes"), [("none", 2), ("full", 3)])
def test_each_pass_sends_the_routed_rows_there_and_back(recompute, passes):
    sent_ms = timed(gpus=4, expert_parallel=4, recompute=recompute, **WIRE).transfers_ms["expert"]
    rows_bytes = TOKENS * CHOSEN * HIDDEN * 2
    assert sent_ms * WIRE_BYTES_PER_MS == pytest.approx(LAYERS * passes * 2 * rows_bytes * 3 / 4, rel=0.01)


def test_the_gpus_of_a_node_share_its_network_in_an_all_to_all():
    sent_ms = timed(gpus=8, expert_parallel=8, **WIRE | {"gpus_per_node": 4}).transfers_ms["expert"]
    leaving_bytes = LAYERS * 4 * TOKENS * CHOSEN * HIDDEN * 2 / 2  # half of each GPU's rows
    assert sent_ms * WIRE_BYTES_PER_MS == pytest.approx(4 * leaving_bytes, rel=0.01)


def test_an_experts_gradient_is_reduced_only_among_the_gpus_that_have_it():
    sent_ms, others = timed(gpus=8, expert_parallel=4, **WIRE).transfers_ms, mixture().parameters - EXPERT_WEIGHTS
    assert sent_ms["replicate"] * WIRE_BYTES_PER_MS == pytest.approx(2 * 7 / 8 * 2 * others, rel=0.1)
    reduced_bytes = (sent_ms["replicate"] + sent_ms["expert_copies"]) * WIRE_BYTES_PER_MS
    assert reduced_bytes <= 2 * 7 / 8 * 2 * others + 2 * 1 / 2 * 2 * EXPERT_WEIGHTS / 4


def test_real_routing_is_slower_than_even_routing():
    even, real = (timed(timing=timing, gpus=8, expert_parallel=8).latency_ms for timing in (EVEN, Timing()))
    assert 1.05 < real / even < 1.5


def test_a_ring_passes_keys_and_values_forward_and_their_gradients_back():
    sent_ms = timed(gpus=4, context_parallel=4, **WIRE).transfers_ms["context"]
    others_bytes = 2 * KV_HEADS * HEAD_WIDTH * TOKENS * 2 * 3 / 4
    assert sent_ms * WIRE_BYTES_PER_MS == pytest.approx(LAYERS * 3 * others_bytes, rel=0.01)


def test_an_all_to_all_trades_queries_keys_values_and_results_in_both_passes():
    sent_ms = timed(gpus=2, context_parallel=2, context_exchange="all-to-all", **WIRE).transfers_ms["context"]
    own_bytes = 2 * (HEADS + KV_HEADS) * HEAD_WIDTH * TOKENS / 2 * 2
    assert sent_ms * WIRE_BYTES_PER_MS == pytest.approx(LAYERS * 2 * own_bytes / 2, rel=0.01)


def test_the_gpus_of_a_sequence_share_its_activations_and_count_as_one_replica():
    workload = step(gpus=8, context_parallel=4, strategy="zero1")
    assert (workload.replicas, workload.mesh.shard) == (2, 8)
    saved = held_bytes(rank_graph(mixture(), workload), "activation")
    assert saved == pytest.approx(held_bytes(mixture(), "activation") / 4, rel=0.02)


def test_interleaving_divides_the_bubble_and_keeps_more_activations():
    """Narayanan et al. (2021) give (p - 1) / v idle turns, and Korthikanti et al. (2022) 1 + (p - 1) / (p v) layers."""
    keywords = {"gpus": 4, "pipeline_parallel": 4, "accumulate": 16, "batch": 8, "micro_batches": 1}
    plain, interleaved = (timed(virtual_stages=runs, **keywords) for runs in (1, 2))
    turn_ms = plain.kernels_ms / 16
    assert plain.latency_ms - interleaved.latency_ms == pytest.approx(3 / 2 * turn_ms, rel=0.15)  # the head is extra
    saved = [memory(virtual_stages=runs, **keywords).by_role["activation"] for runs in (1, 2)]
    assert saved[1] / saved[0] == pytest.approx(1 + 3 / 8, rel=0.02)


def test_fp8_takes_all_three_products_of_the_blocks_layers_but_not_the_router_or_the_head():
    graph = rank_graph(mixture(), step(precision="mixed-fp8"))
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    weights = 2 * HIDDEN * HEAD_WIDTH * (HEADS + KV_HEADS) + CHOSEN * 3 * HIDDEN * INNER
    assert sum(k.flops.at(1) for k in kernels if k.dtype.startswith("float8")) == 6 * LAYERS * weights * TOKENS


def test_offload_leaves_the_gpu_only_what_the_host_does_not_keep():
    optimizer, weights = (memory(offload=name).by_role for name in ("optimizer", "weights"))
    assert optimizer["weight"] == pytest.approx(2 * mixture().parameters, rel=0.01)
    assert optimizer["optimizer"] == weights["optimizer"] == weights["gradient"] == 0
    assert weights["weight"] < optimizer["weight"] / 2
    sent_ms = timed(offload="optimizer").transfers_ms["offload"]
    assert sent_ms >= 2 * mixture().parameters / 64e6  # the new weights, over PCIe 5


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"gpus": 4, "expert_parallel": 8}, "takes its GPUs from the 4"),
        ({"gpus": 6, "expert_parallel": 3}, "must divide the 16 experts"),
        ({"gpus": 6, "context_parallel": 4}, "context_parallel 4, not 6"),
        ({"gpus": 3, "context_parallel": 3}, "multiple of that"),
        ({"gpus": 16, "context_parallel": 16, "context_exchange": "all-to-all"}, "8 heads"),
        ({"gpus": 4, "pipeline_parallel": 4, "virtual_stages": 4, "accumulate": 4}, "need 16 layers"),
        ({"gpus": 2, "pipeline_parallel": 2, "virtual_stages": 2, "accumulate": 3}, "2 at a time"),
        ({"gpus": 2, "offload": "optimizer"}, "needs the strategy zero1"),
        ({"gpus": 2, "offload": "weights", "strategy": "zero2"}, "needs the strategy fsdp"),
    ],
)
def test_what_cannot_be_divided_is_refused(keywords, cause):
    with pytest.raises(GpucastError, match=cause):
        check_step(mixture(), H100, step(**keywords))


def test_fp8_is_refused_without_its_units_and_a_ring_without_tokens():
    with pytest.raises(GpucastError, match="no FP8"):
        check_step(mixture(), find_device("A100"), step(precision="mixed-fp8"))
    with pytest.raises(GpucastError, match="token ids"):
        check_step(replace(mixture(), seq_len=None), H100, step(gpus=2, context_parallel=2))
