import copy
import json
import sys
from collections import Counter

import pytest
import timm
import torch
import transformers
from graph_helpers import Function, graph_of, kernels_of, kinds_of
from torch import nn

from gpucast.capture.prepare import prepare
from gpucast.capture.prepare.layers import attention_layers, blocks
from gpucast.capture.trace.capture import capture_module
from gpucast.errors import GpucastError
from gpucast.graph.lifetimes import Lifetimes
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

LAYERS, HIDDEN, INNER, VOCABULARY, TOKENS = 3, 64, 160, 200, 128
LLAMA = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
}


def llama(attention="fused", **workload):
    recipe = Recipe(model="transformers:llama", config=json.dumps(LLAMA), seq_len=TOKENS, attention=attention)
    return build_graph(recipe, Workload(**{"mode": "train", "precision": "bf16", **workload}))


def own_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = SelfAttention()
        self.mlp = nn.Sequential(nn.Linear(HIDDEN, INNER), nn.GELU(), nn.Linear(INNER, HIDDEN))

    def forward(self, x):
        x = x + self.mix(x=x)
        return x + self.mlp(x)


def own_model():
    return nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), Block(), Block(), nn.Linear(HIDDEN, VOCABULARY))


IDS = torch.ones(2, TOKENS, dtype=torch.long)


def recomputed(graph):
    return [(node.module, graph.kernels[node.kernel]) for node in graph.nodes if node.recomputed]


def role_bytes(graph, role):
    return sum(storage.size_bytes.fixed for storage in graph.storages if storage.role == role)


@pytest.mark.parametrize("precision", ["bf16", "amp-bf16"])
@pytest.mark.parametrize("own", [False, True])
def test_full_recomputation_repeats_each_blocks_kernels_in_the_backward_pass(own, precision):
    plain, full = (
        graph_of(own_model(), IDS, scalable=True, mode="train", recompute=each, precision=precision)
        if own
        else llama(recompute=each, precision=precision)
        for each in ("none", "full")
    )
    assert full.only_batch is None
    assert full.forward_flops(3) == plain.forward_flops(3)
    forward = Counter((node.module, full.kernels[node.kernel]) for node in full.nodes)
    again = Counter((module, kernel._replace(phase="forward")) for module, kernel in recomputed(full))
    assert again and not again - forward
    assert {kernel.phase for _, kernel in recomputed(full)} == {"backward"}
    # The last matmul of a block makes nothing that its backward pass reads.
    assert sum(kernel.kind == "matmul" for _, kernel in recomputed(full)) == (2 * 3 if own else LAYERS * 6)
    assert Lifetimes(full).peak(64).allocated_bytes < 0.8 * Lifetimes(plain).peak(64).allocated_bytes


def test_under_full_recomputation_a_block_keeps_only_its_input():
    def saved(depth):
        model = nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), *(Block() for _ in range(depth)))
        return role_bytes(graph_of(model, IDS, mode="train", recompute="full"), "activation")

    assert saved(4) - saved(3) == IDS.numel() * HIDDEN * 4


@pytest.mark.parametrize("attention", ["fused", "explicit"])
def test_selective_recomputation_repeats_the_scores_and_no_projection(attention):
    plain, selective, full = (llama(attention, recompute=each) for each in ("none", "selective", "full"))
    costly = Counter(kernel.op if kernel.kind == "matmul" else kernel.kind for _, kernel in recomputed(selective))
    assert costly["aten.mm"] == 0
    assert (costly["attention"], costly["softmax"]) == ((LAYERS, 0) if attention == "fused" else (0, LAYERS))
    assert all(module.endswith("self_attn") for module, _ in recomputed(selective))
    least, middle, most = (Lifetimes(graph).peak(64).allocated_bytes for graph in (full, selective, plain))
    assert least < middle <= most
    assert (middle < 0.8 * most) == (attention == "explicit")


@pytest.mark.parametrize("recompute", ["full", "selective"])
@pytest.mark.parametrize("build", [own_model, own_llama])
def test_recomputation_leaves_the_real_gradients_as_they_were(build, recompute):
    plain = build()
    changed = copy.deepcopy(plain)
    prepare(changed, Workload(mode="train", recompute=recompute))
    for model in (plain, changed):
        output = model(torch.arange(32).view(2, 16))
        getattr(output, "logits", output).square().mean().backward()
    for before, after in zip(plain.parameters(), changed.parameters(), strict=True):
        torch.testing.assert_close(after.grad, before.grad)


def test_blocks_are_found_inside_stages_and_not_inside_experts():
    with torch.device("meta"):
        counts = {name: Counter(type(each).__name__ for each in blocks(timm.create_model(name))) for name in COUNTS}
        layer = Function(None, experts=nn.ModuleList(Block() for _ in range(4)))
    assert counts == COUNTS
    assert blocks(nn.Sequential(layer)) == [layer]
    assert [type(each) for each in attention_layers(own_model())] == [SelfAttention] * 2


COUNTS = {"resnet18": {"BasicBlock": 8}, "convnext_atto": {"ConvNeXtBlock": 12}, "vit_tiny_patch16_224": {"Block": 12}}


def test_lora_trains_only_float32_adapters_on_the_blocks_linear_layers():
    rank, plain, graph = 8, llama(), llama(lora=8)
    adapters = LAYERS * rank * (4 * 2 * HIDDEN + 3 * (HIDDEN + INNER))
    assert graph.only_batch is None
    assert graph.parameters == plain.parameters + adapters
    assert all(".lora_" in gradient.parameter for gradient in graph.gradients)
    assert role_bytes(graph, "weight") == role_bytes(plain, "weight") + 4 * adapters
    assert (role_bytes(graph, "gradient"), role_bytes(graph, "optimizer")) == (4 * adapters, 8 * adapters)
    frozen = [graph.kernels[node.kernel] for node in graph.nodes if node.module.endswith("2.mlp.up_proj.base_layer")]
    assert [kernel.phase for kernel in frozen if kernel.kind == "matmul"] == ["forward", "backward"]


@pytest.mark.parametrize(("mode", "dtypes"), [("train", {"bfloat16"}), ("infer", {"float32"})])
def test_float32_adapters_on_a_16_bit_model_are_trained_under_autocast(mode, dtypes):
    graph = llama(lora=4, precision="bf16", mode=mode)
    kernels = [graph.kernels[node.kernel] for node in graph.nodes if ".lora_" in node.module]
    assert {kernel.dtype for kernel in kernels if kernel.kind == "matmul"} == dtypes


def test_adapters_on_experts_keep_a_copy_of_the_experts_as_real_peft_does():
    sizes = {
        "hidden_size": 64,
        "moe_intermediate_size": 48,
        "num_experts": 32,
        "num_experts_per_tok": 2,
        "head_dim": 16,
    }
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=2, vocab_size=50))
    ids, workload = torch.zeros(1, 2, dtype=torch.long), Workload(mode="train", lora=2)
    graph = capture_module(model, ids, None, workload)
    if not any(".experts." in each.parameter for each in graph.gradients):
        pytest.skip("This peft gives the experts no adapters.")
    prepare(model, workload)
    weights, saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _held = model(ids)
    expert_bytes = 2 * 32 * 3 * 64 * 48 * 4
    real_bytes = sum(size_bytes for address, size_bytes in saved.items() if address not in weights)
    assert real_bytes > expert_bytes and any("copy of their weights" in each for each in graph.warnings)
    assert role_bytes(graph, "activation") == pytest.approx(real_bytes, rel=0.1)


def test_under_mixed_precision_only_the_adapters_have_masters():
    graph = llama(lora=4, lora_targets=("q_proj", "self_attn.v_proj"), precision="mixed-bf16", recompute="full")
    adapters = LAYERS * 2 * 4 * 2 * HIDDEN
    assert (role_bytes(graph, "gradient"), role_bytes(graph, "optimizer")) == (2 * adapters, 12 * adapters)


@pytest.mark.parametrize("build", [own_model, own_llama])
def test_the_callers_module_stays_as_it_was(build):
    model = build()

    def state():
        layers = [(path, type(layer), sorted(vars(layer))) for path, layer in model.named_modules()]
        weights = [(each.requires_grad, each.dtype) for each in model.parameters()]
        config = getattr(model, "config", None)
        return layers, weights, config and (config.use_cache, config._attn_implementation), torch.get_rng_state().sum()

    before = state()
    for recompute in ("full", "selective"):
        workload = Workload(batch=2, mode="train", precision="bf16", lora=4, recompute=recompute)
        graph = capture_module(model, IDS, None, workload, scalable=True, attention="explicit")
        assert recomputed(graph) and all(".lora_" in each.parameter for each in graph.gradients)
        assert "attention" not in kinds_of(graph)
        assert (graph.only_batch, graph.seq_len, graph.size) == (None, TOKENS, None)
        assert graph.model_class == type(model).__name__
    assert state() == before


def test_explicit_attention_keeps_the_precision_of_its_inputs():
    graph = capture_module(own_model(), IDS, None, Workload(batch=2, precision="bf16"), attention="explicit")
    assert [kernel.dtype for kernel in kernels_of(graph) if kernel.op == "aten.bmm"] == ["bfloat16"] * 4


def test_attention_takes_the_names_that_transformers_uses():
    kinds = [Recipe(model="", attention=name).attention for name in ("sdpa", "flash", "eager", "fused-half")]
    assert kinds == ["fused", "fused", "explicit", "fused-half"]
    with pytest.raises(GpucastError, match="Unknown attention 'linear'"):
        Recipe(model="", attention="linear")


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"recompute": "full"}, "Sequential has no blocks to recompute"),
        ({"recompute": "selective"}, "no attention layer to recompute"),
        ({"lora": 4}, "no linear layer to adapt"),
        ({"lora": 4, "lora_targets": ("q_proj",)}, "no layer 'q_proj' that can take an adapter. It has 0."),
    ],
)
def test_what_a_module_lacks_is_named(workload, message):
    with pytest.raises(GpucastError, match=message):
        graph_of(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU()), torch.rand(2, 3, 8, 8), mode="train", **workload)


def test_lora_without_peft_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(GpucastError, match=r"needs peft.*gpucast\[transformers\]"):
        graph_of(own_model(), IDS, mode="train", lora=4)


ELEMENTS = 1024 * 1024


@pytest.mark.parametrize(
    ("precision", "optimizer", "state", "peak", "moved"),
    [  # bytes for each parameter
        ("bf16", "adamw-fused", 4, 8, 14),
        ("fp32", "adamw-fused", 8, 16, 28),
        ("bf16", "adamw-8bit", 2 + 8 / 256, 6 + 8 / 256, 10),
        ("mixed-bf16", "adamw-fused", 12, 18, 6 + 28 + 6),
        ("mixed-fp16", "adamw-fused", 12, 18, 6 + 8 + 28 + 6),
        ("mixed-bf16", "adamw", 12, 22, 6 + 80 + 6),
        ("mixed-bf16", "sgd-plain", 4, 10, 6 + 12 + 6),
    ],
)
def test_the_optimizers_memory_and_traffic(precision, optimizer, state, peak, moved):
    layer = nn.Linear(1024, 1024, bias=False)
    graph = graph_of(layer, torch.rand(1, 1024), mode="train", precision=precision, optimizer=optimizer)
    assert role_bytes(graph, "optimizer") == state * ELEMENTS
    assert Lifetimes(graph).peak(1).allocated_bytes / ELEMENTS == pytest.approx(peak, abs=0.02)
    kernels = kernels_of(graph, "optimizer")
    assert sum(kernel.read_bytes.fixed + kernel.written_bytes.fixed for kernel in kernels) == moved * ELEMENTS


def test_a_long_sequence_is_traced_for_every_batch_with_causal_attention():
    recipe = Recipe(model="transformers:llama", config=json.dumps(LLAMA), seq_len=2**17)
    graph = build_graph(recipe, Workload(precision="bf16"))
    assert (graph.only_batch, graph.seq_len) == (None, 2**17)
    assert [kernel.causal for kernel in kernels_of(graph) if kernel.kind == "attention"] == [True] * LAYERS


def test_a_mixture_of_experts_is_trained_in_one_graph_for_every_batch():
    recipe = Recipe(model="transformers:mixtral", config=json.dumps(LLAMA | {"num_key_value_heads": 4}), seq_len=TOKENS)
    assert build_graph(recipe, Workload(mode="train", precision="bf16", recompute="full")).only_batch is None


def test_an_import_during_a_trace_keeps_no_tensor_alive(tmp_path, monkeypatch):
    (tmp_path / "leaves_a_cycle.py").write_text(
        "import sys\ndef note():\n    frame = sys._getframe()\n    return frame.f_back\nnote()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def scaled(x):
        doubled = 2 * x
        __import__("leaves_a_cycle")
        return doubled + 1

    model = Function(lambda _, x: scaled(x).exp().exp())
    first, second = (graph_of(model, torch.rand(4, 256)).storages for _ in range(2))
    del sys.modules["leaves_a_cycle"]
    assert first == second
