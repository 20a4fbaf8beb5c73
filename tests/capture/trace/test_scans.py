"""Linear attention and state-space layers under `fused_kernels`."""

import json

import pytest
import torch
from graph_helpers import kernels_of, ops_of

import gpucast
from gpucast.capture.trace import tracer
from gpucast.capture.trace.capture import capture_module
from gpucast.graph.lifetimes import Lifetimes
from gpucast.graph.transforms.tensor import split_tensors
from gpucast.models import build
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(
    not hasattr(transformers.integrations.hub_kernels, "use_kernel_func_from_hub_with_fallback"),
    reason="This transformers chooses a layer's kernels as it builds the layer.",
)

SMALL = {"hidden_size": 64, "vocab_size": 100, "num_hidden_layers": 2}
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
DELTA_NET |= {"linear_num_value_heads": 32, "head_dim": 256, "tie_word_embeddings": False}
MODELS = {
    "qwen3_5_text": SMALL | DELTA_NET | {"intermediate_size": 64, "layer_types": ["linear_attention"] * 2},
    "mamba2": SMALL | {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "mamba": SMALL,
}


def graph_of(model_type, fused_kernels, seq_len=32, fields=None):
    config = json.dumps(fields or MODELS[model_type], sort_keys=True)
    workload = Workload(mode="train", precision="bf16", fused_kernels=fused_kernels)
    return build.build_graph(Recipe(model=f"transformers:{model_type}", config=config, seq_len=seq_len), workload)


@pytest.mark.parametrize("model_type", MODELS)
def test_each_layer_runs_one_scan_each_way_and_trains_the_same_weights(model_type):
    fused, fallback = graph_of(model_type, True), graph_of(model_type, False)
    own = [op.removeprefix("gpucast.") for op in ops_of(fused) if op.startswith("gpucast.")]
    assert own == ["causal_conv", "chunked_scan"] * 2 + ["chunked_scan_backward", "causal_conv_backward"] * 2
    assert not any(op.startswith("gpucast.") for op in ops_of(fallback))
    assert {each[:2] for each in fused.gradients} == {each[:2] for each in fallback.gradients}
    assert Lifetimes(fused).peak(8).allocated_bytes < Lifetimes(fallback).peak(8).allocated_bytes
    assert fused.only_batch is None and all(kernel.known for kernel in fused.kernels)


def test_a_long_sequence_has_no_more_kernels_and_its_traffic_is_linear():
    short, long = (graph_of("qwen3_5_text", True, seq_len) for seq_len in (32, 32_768))
    assert len(long.nodes) <= len(short.nodes)
    (scan,) = {kernel for kernel in kernels_of(long) if kernel.op == "gpucast.chunked_scan"}
    # Twelve passes over 32 heads of 128 values, and three over a state of 128 x 128 for each head and 64 tokens.
    values = 12 * 32_768 * 32 * 128 + 3 * (32_768 // 64) * 32 * 128 * 128
    assert scan.read_bytes.at(3) + scan.written_bytes.at(3) == 3 * 2 * values


@pytest.mark.parametrize(("model_type", "captures"), [("mamba", 2), ("gpt2", 1)])
def test_only_a_model_with_such_layers_is_traced_again(model_type, captures, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path))
    seen, capture = [], build._capture
    monkeypatch.setattr(build, "_capture", lambda *args: seen.append(args) or capture(*args))
    graphs = [graph_of(model_type, fused, 8, SMALL | {"n_head": 2}) for fused in (False, True, False, True)]
    assert len(seen) == captures and graphs[:2] == graphs[2:]


def test_a_hybrid_is_as_quick_as_a_trainer_logged(tmp_path):
    """The log shows 600 ms a step with the delta rule's kernels, and 1,220 without."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "num_attention_heads": 16, "num_key_value_heads": 4}
    layers = {"num_hidden_layers": 32, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
    fields = {"model_type": "qwen3_5_text", "vocab_size": 248_320, **DELTA_NET, **sizes, **layers}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    step = {"mode": "train", "precision": "mixed-bf16", "optimizer": "adamw-fused", "batch": 8, "seq_len": 1024}
    answer = gpucast.predict(f"hf:{tmp_path}", gpu="B200", gpus=8, strategy="fsdp", fused_kernels=True, **step)
    assert answer.latency_ms == pytest.approx(600, rel=0.35)


def test_a_loop_that_is_too_long_to_trace_names_the_remedy(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_OPERATORS", 500)
    with pytest.raises(gpucast.GpucastError, match=r"more than 500 operators.* Give fused_kernels"):
        graph_of("mamba", False, seq_len=999)
    assert graph_of("mamba", True, seq_len=999).seq_len == 999


@pytest.mark.parametrize("model_type", MODELS)
def test_a_users_module_can_keep_its_state_in_a_cache(model_type):
    fields = MODELS[model_type]
    if "layer_types" in fields:  # its cache needs a layer of full attention
        fields = fields | {"num_hidden_layers": 3, "layer_types": [*fields["layer_types"], "full_attention"]}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model, ids = transformers.AutoModel.from_config(config), torch.zeros(2, 8, dtype=torch.long)
    graph = capture_module(model, ids, {"use_cache": True}, Workload(batch=2, fused_kernels=True))
    assert ops_of(graph).count("gpucast.chunked_scan") == 2


def test_tensor_parallelism_divides_a_scan_by_its_heads():
    def scan_bytes(graph):
        return sum(kernel.read_bytes.at(1) for kernel in kernels_of(graph) if "chunked_scan" in kernel.op)

    graph = graph_of("qwen3_5_text", True, 24, MODELS["qwen3_5_text"] | {"linear_num_key_heads": 32})
    assert scan_bytes(split_tensors(graph, 2)) == pytest.approx(scan_bytes(graph) / 2, rel=0.02)
