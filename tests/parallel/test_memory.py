import runpy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from graph_helpers import graph_of
from hypothesis import given, settings
from hypothesis import strategies as st
from parallel_models import WIDTH, Block, transformer
from split_models import LLAMA, TOKENS, llama
from torch import nn

from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.parallel.rank_memory import parallel_memory
from gpucast.workload import Timing, Workload


def peak(scalable=True, **workload):
    workload = Workload(**{"batch": 16, "mode": "train", **workload})
    return parallel_memory(transformer(workload.mode, scalable), workload)


@pytest.mark.parametrize("strategy", ["ddp", "dp", "zero1", "zero2", "fsdp", "hsdp", "tensor", "pipeline"])
def test_one_gpu_holds_everything(strategy):
    assert peak(strategy=strategy) == Lifetimes(transformer()).peak(16)


def test_ddp_adds_one_copy_of_the_gradients_in_training_only():
    added = peak(gpus=8).allocated_bytes - peak().allocated_bytes
    assert added == pytest.approx(4 * transformer().parameters, rel=1e-3)
    assert peak(gpus=8, mode="infer") == peak(mode="infer")


def test_ddp_matches_a_measured_peak():
    """Paik's ViT-B/16 on eight A100s reports 5.338 GiB allocated."""
    workload = Workload(batch=64, mode="train", precision="amp-fp16", optimizer="sgd", gpus=8)
    graph = build_graph(Recipe(model="torchvision:vit_b_16", size=224), workload)
    assert parallel_memory(graph, workload).allocated_bytes / 2**30 == pytest.approx(5.338, rel=0.04)


def test_accumulation_keeps_the_gradients_beside_the_activations():
    added = peak(batch=256, accumulate=2).allocated_bytes - peak(batch=256).allocated_bytes
    assert added == pytest.approx(4 * transformer().parameters, rel=0.1)


def test_the_first_gpu_of_data_parallel_grows_with_the_others():
    sizes = [peak(strategy="dp", gpus=gpus, batch=256).allocated_bytes for gpus in (1, 2, 4)]
    assert sizes[0] < sizes[1] < sizes[2]


def test_fsdp_shards_the_state_but_not_the_activations():
    weights = 4 * transformer().parameters
    whole, sharded = (peak(strategy="fsdp", gpus=gpus, batch=256).by_role for gpus in (1, 8))
    assert sharded["optimizer"] == pytest.approx(2 * weights / 8, rel=0.01)
    assert sharded["weight"] == pytest.approx(weights / 8 + 2 * weights / 8, rel=0.01)  # two of the eight blocks
    assert sharded["activation"] == whole["activation"]


def test_tensor_parallelism_leaves_the_residual_stream_whole():
    """A block saves 16 activations of the model's width, of which the 4 around its norms stay whole."""
    whole, split = (peak(strategy="tensor", gpus=gpus, batch=256).by_role for gpus in (1, 4))
    assert split["weight"] == pytest.approx(whole["weight"] / 4, rel=0.01)
    assert split["activation"] / whole["activation"] == pytest.approx((4 + 12 / 4) / 16, rel=0.1)


def test_the_first_stage_holds_a_micro_batch_for_each_stage():
    whole = peak(batch=1024).by_role
    stage = peak(strategy="pipeline", gpus=4, micro_batches=16, batch=1024).by_role
    assert stage["weight"] == pytest.approx(whole["weight"] / 4, rel=0.01)
    assert stage["activation"] == pytest.approx(whole["activation"] / 4 * 4 / 16, rel=0.15)


def test_a_graph_of_one_batch_divides_like_one_of_every_batch():
    fixed, general = (peak(scalable, strategy="pipeline", gpus=4).allocated_bytes for scalable in (False, True))
    assert fixed == pytest.approx(general, rel=0.01)


def llama_peak(timing=None, **keywords):
    workload = Workload(**{"mode": "train", "precision": "mixed-bf16", "optimizer": "adamw-fused"} | keywords)
    traced = {name: getattr(workload, name) for name in ("precision", "optimizer", "recompute", "lora")}
    return parallel_memory(llama(**traced), workload, timing or Timing())


def state_bytes(peak):
    return sum(peak.by_role[role] for role in ("weight", "gradient", "optimizer"))


@pytest.mark.parametrize(("strategy", "bytes_each"), [("ddp", 16), ("zero1", 4 + 12 / 8), ("zero2", 2 + 14 / 8)])
def test_the_state_is_as_in_the_zero_paper(strategy, bytes_each):
    parameters = llama().parameters
    found = state_bytes(llama_peak(strategy=strategy, gpus=8, batch=64))
    assert found / parameters == pytest.approx(bytes_each, rel=0.01)


def test_float32_gradients_make_megatrons_18_bytes():
    found = state_bytes(llama_peak(Timing(float32_gradients=True), gpus=8, batch=64))
    assert found / llama().parameters == pytest.approx(18, rel=0.01)


def test_hybrid_sharding_divides_the_state_within_a_node_only():
    assert llama_peak(strategy="hsdp", gpus=32, gpus_per_node=4) == llama_peak(strategy="fsdp", gpus=4)


def test_accumulated_gradients_stay_sharded():
    single, several = (llama_peak(strategy="fsdp", gpus=8, batch=64, accumulate=passes) for passes in (1, 4))
    assert several.allocated_bytes - single.allocated_bytes == pytest.approx(4 * llama().parameters / 8, rel=0.05)


def test_frozen_weights_are_sharded_in_their_own_format():
    plain, quantised = (llama_peak(lora=4, weights=name, strategy="fsdp", gpus=4, batch=64) for name in (None, "nf4"))
    tables = 2 * LLAMA["vocab_size"] * LLAMA["hidden_size"]
    in_blocks = llama().parameters - tables
    # A quarter of each of the eight blocks, and one block that is gathered.
    saved_bytes = (1 / 4 + 1 / 8) * in_blocks * (2 - 0.52)
    assert plain.by_role["weight"] - quantised.by_role["weight"] == pytest.approx(saved_bytes, rel=0.05)
    assert plain.by_role["optimizer"] < 0.1 * plain.by_role["weight"]


def test_the_axes_multiply():
    mesh = {"gpus": 16, "tensor_parallel": 2, "pipeline_parallel": 2, "strategy": "zero1", "sequence_parallel": True}
    whole = llama_peak(batch=64, accumulate=8).by_role
    rank = llama_peak(Timing(even_stages=True), batch=64, accumulate=8, micro_batches=1, **mesh).by_role
    assert rank["weight"] == pytest.approx(whole["weight"] / 4, rel=0.02)
    assert rank["optimizer"] == pytest.approx(whole["optimizer"] / 16, rel=0.03)  # small shards are rounded up
    # The first stage has half the blocks for two micro-batches, but neither the logits nor the last norm.
    after_blocks = 64 * TOKENS * ((2 + 4) * LLAMA["vocab_size"] + (4 + 2 + 2) * LLAMA["hidden_size"])
    assert rank["activation"] == pytest.approx((whole["activation"] - after_blocks) / 2, rel=0.01)


def test_compile_saves_less():
    assert llama_peak(batch=64, compile=True).allocated_bytes < 0.8 * llama_peak(batch=64).allocated_bytes


MESHES = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([1, 4, 64]),
        "accumulate": st.sampled_from([1, 4]),
        "tensor_parallel": st.sampled_from([1, 2]),
        "pipeline_parallel": st.sampled_from([1, 2, 4]),
        "sequence_parallel": st.booleans(),
        "micro_batches": st.just(1),
    }
)


def assert_falling(peaks):
    """But for the allocator's rounding of each tensor."""
    assert all(after.allocated_bytes <= 1.005 * before.allocated_bytes for before, after in pairwise(peaks))


@settings(max_examples=40)
@given(MESHES, st.sampled_from([2, 3, 16]), st.sampled_from([{}, {"lora": 4}, {"precision": "bf16"}]))
def test_more_sharding_never_needs_more_memory(mesh, replicas, traced):
    gpus = replicas * mesh["tensor_parallel"] * mesh["pipeline_parallel"]
    ladder = [llama_peak(strategy=name, gpus=gpus, **mesh, **traced) for name in ("ddp", "zero1", "zero2", "fsdp")]
    assert_falling([*ladder, llama_peak(strategy="fsdp", gpus=2 * gpus, **mesh, **traced)])


@settings(max_examples=20)
@given(MESHES, st.sampled_from(["ddp", "zero1", "fsdp"]))
def test_more_recomputation_never_needs_more_memory(mesh, strategy):
    gpus = 2 * mesh["tensor_parallel"] * mesh["pipeline_parallel"]
    assert_falling(
        [llama_peak(strategy=strategy, gpus=gpus, recompute=name, **mesh) for name in ("none", "selective", "full")]
    )


@pytest.mark.parametrize("batch", [1, 64])
def test_more_ranks_to_a_matmul_never_need_more_memory(batch):
    peaks = [llama_peak(gpus=ranks, tensor_parallel=ranks, batch=batch) for ranks in (1, 2, 4, 8)]
    assert_falling([*peaks, llama_peak(gpus=8, tensor_parallel=8, sequence_parallel=True, batch=batch)])


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8000, WIDTH), nn.Linear(WIDTH, 8000, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, tokens):
        logits = self.head(self.blocks(self.table(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


@pytest.mark.parametrize("batch", [1, 8])  # the peak is among the gathered blocks, or at the loss
@pytest.mark.parametrize(("framework", "passes"), [("torch", 1), ("torch", 2), ("transformers", 2)])
def test_fsdp_matches_pytorchs_own_tracker(batch, framework, passes):
    tracked_peak = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "fsdp_tracker.py"))["tracked_peak"]
    loop = {"gpus": 8, "passes": passes, "no_sync": framework == "transformers"}
    tracked = tracked_peak(LanguageModel, lambda model: model.blocks, nn.Module.__call__, (batch, 128), **loop)
    workload = Workload(batch=batch, mode="train", precision="mixed-bf16", framework=framework, accumulate=passes)
    with torch.device("meta"):
        graph = graph_of(
            LanguageModel(), torch.zeros(batch, 128, dtype=torch.long), mode="train", precision="mixed-bf16"
        )
    predicted = parallel_memory(graph, replace(workload, gpus=8, strategy="fsdp"))
    assert predicted.allocated_bytes == pytest.approx(tracked["Total"], rel=0.04)
