"""The attention and the recomputation that an answer reports are those that were priced."""

import json

import pytest
import torch

import gpucast
from gpucast.graph.backend import AMPERE, HOPPER, VOLTA
from gpucast.models.build import build_graph
from gpucast.models.load import load_model
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

transformers = pytest.importorskip("transformers")

HEADS, WIDTH, WINDOW = 4, 32, 64
LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 99}
LLAMA |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": WIDTH, "max_position_embeddings": 2**14}
GEMMA = LLAMA | {"model_type": "gemma2", "sliding_window": WINDOW}
GPT_OSS = GEMMA | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
BLOOM = {"model_type": "bloom", "hidden_size": 64, "n_layer": 1, "n_head": 2, "vocab_size": 99}
TRAINING = {"gpu": "H100", "mode": "train", "precision": "bf16"}


@pytest.fixture
def named(tmp_path):
    def write(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return f"hf:{tmp_path / 'config.json'}"

    return write


def loaded(fields, tokens, **options):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields), **options)
    ids = torch.ones(1, tokens, dtype=torch.long)
    return {"model": model, "kwargs": {"input_ids": ids, "labels": ids, "use_cache": False}}


@pytest.mark.parametrize("fields", [GPT_OSS, GEMMA], ids=["sinks", "soft cap"])
def test_fused_attention_never_holds_the_scores(named, fields):
    scores_bytes = HEADS * 8192**2 * 2
    fused, explicit = (
        gpucast.predict(named(fields), seq_len=8192, attention=kind, **TRAINING) for kind in ("fused", "eager")
    )
    assert fused.peak_allocated_bytes < scores_bytes < explicit.peak_allocated_bytes
    assert "attention" not in fused.settings
    assert gpucast.predict(**loaded(fields, 8192), attention="fused", **TRAINING).peak_allocated_bytes < scores_bytes


@pytest.mark.parametrize(("backend", "recompute"), [(HOPPER, "none"), (VOLTA, "none"), (AMPERE, "full")])
def test_a_fused_kernel_skips_the_keys_outside_its_window(named, backend, recompute):
    tokens, workload = 300, Workload(mode="train", precision="fp16", recompute=recompute)
    graph = build_graph(Recipe(model=named(GPT_OSS), seq_len=tokens), workload, backend=backend)
    kernels = [(node.module, graph.kernels[node.kernel]) for node in graph.nodes if not node.recomputed]
    flops = [(module.split(".")[2], kernel.flops.at(3)) for module, kernel in kernels if kernel.kind == "attention"]
    visible = int(torch.ones(tokens, tokens).tril().triu(1 - WINDOW).sum())
    product = 3 * HEADS * 2 * WIDTH  # the forward pass has two of them, and the backward pass five
    in_window, in_full = product * visible, product * tokens**2
    assert flops == [("0", 2 * in_window), ("1", 2 * in_full), ("1", 5 * in_full), ("0", 5 * in_window)]


def test_a_model_that_runs_eager_attention_says_so(named):
    assert gpucast.predict(named(BLOOM), gpu="H100").settings == {"attention": "explicit"}
    tokens = gpucast.predict_generation(named(BLOOM), gpu="H100", engine="transformers")
    assert tokens.settings == {"attention": "explicit"}
    own = loaded(LLAMA, 16, attn_implementation="eager")
    assert gpucast.predict(**own, gpu="H100").settings == {"attention": "explicit"}
    assert gpucast.predict(**own, gpu="H100", attention="sdpa").settings == {}
    assert own["model"].config._attn_implementation == "eager"
    with pytest.raises(gpucast.GpucastError, match="cannot run fused attention"):
        gpucast.predict(named(BLOOM), gpu="H100", attention="fused")


def test_a_real_run_is_not_passed_off_as_a_flash_kernel(named):
    model, _, inputs = load_model(Recipe(model=named(GPT_OSS), seq_len=8), 1, "cpu")
    with pytest.raises(gpucast.GpucastError, match="Set attention to explicit"):
        model(**inputs)


def test_recompute_decides_and_not_the_config(named):
    plain = gpucast.predict(named(LLAMA), seq_len=512, **TRAINING)
    flagged = gpucast.predict(named(LLAMA | {"gradient_checkpointing": True}), seq_len=512, **TRAINING)
    assert (flagged.settings, flagged.peak_allocated_bytes) == (plain.settings, plain.peak_allocated_bytes)


@pytest.mark.parametrize(("asked", "priced"), [("none", "full"), ("selective", "selective")])
def test_a_module_with_its_checkpointing_on_reports_what_was_priced(asked, priced):
    own = loaded(LLAMA, 512)
    expected = gpucast.predict(**own, recompute=priced, **TRAINING)
    own["model"].gradient_checkpointing_enable({"use_reentrant": False})
    found = gpucast.predict(**own, recompute=asked, **TRAINING)
    assert found.settings["recompute"] == priced
    assert (found.latency_ms, found.peak_allocated_bytes) == (expected.latency_ms, expected.peak_allocated_bytes)
