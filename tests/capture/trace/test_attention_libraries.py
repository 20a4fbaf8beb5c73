"""`attention` as the name of a library, which is honoured or refused."""

import json

import pytest
import torch
from graph_helpers import Function, kernels_of
from torch.nn import functional

import gpucast
from gpucast.capture.trace.capture import capture_module
from gpucast.graph.backend import Backend
from gpucast.hardware.catalogue import find_device
from gpucast.models.build import build_graph
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload


def graph_on(gpu, library, width=16, value_width=None, precision="bf16", masked=False, **options):
    q, v = (torch.rand(2, 4, 8, each, requires_grad=True) for each in (width, value_width or width))
    mask = torch.ones(2, 1, 8, 8, dtype=torch.bool) if masked else None
    model = Function(lambda _, *inputs: functional.scaled_dot_product_attention(*inputs, **options))
    workload, backend = Workload(batch=2, mode="train", precision=precision), Backend.of(find_device(gpu), "", library)
    return capture_module(model, (q, q, v, mask), {}, workload, backend=backend, attention=library)


def attentions(graph):
    return [kernel for kernel in kernels_of(graph, "forward") if kernel.kind == "attention"]


@pytest.mark.parametrize(
    ("gpu", "library", "call", "priced_as"),
    [
        ("H100", "flash2", {}, "flash"),
        ("B200", "flash2", {"precision": "amp-bf16"}, "flash"),
        ("MI300X", "flash2", {}, "flash"),
        ("H100", "flash3", {}, "cudnn"),
        ("H100", "cudnn", {"masked": True, "dropout_p": 0.1}, "cudnn"),
        ("A100", "cudnn", {}, "flash"),
        ("A100", "cudnn", {"masked": True}, "efficient"),
    ],
)
def test_a_library_is_priced_as_the_kernel_with_its_instructions(gpu, library, call, priced_as):
    (kernel,) = attentions(graph_on(gpu, library, **call))
    assert kernel.op == f"aten._scaled_dot_product_{priced_as}_attention"


@pytest.mark.parametrize(("library", "value_width"), [("flash2", 192), ("flash3", 128), ("cudnn", 128)])
def test_flash_attn_2_pads_the_values_of_latent_attention(library, value_width):
    assert graph_on("H100", library, 192, 128).forward_flops(2) == 2 * (2 * 4 * 8 * 8) * (192 + value_width)


@pytest.mark.parametrize(
    ("gpu", "library", "call", "words"),
    [
        ("A100", "flash3", {}, "does not run on the A100.* fused or flash2 or cudnn"),
        ("B200", "flash3", {}, "does not run on the B200"),
        ("T4", "flash2", {}, "does not run on the T4. Choose fused.$"),
        ("MI300X", "cudnn", {}, "does not run on the MI300X. Choose fused or flash2"),
        ("i9-10940X", "flash2", {}, "does not run"),
        ("H100", "cudnn", {"precision": "fp32"}, "only 16-bit inputs"),
        ("H100", "flash2", {"masked": True}, "takes no mask"),
        ("H100", "flash2", {"width": 320}, "heads of 320"),
        ("H100", "cudnn", {"width": 160}, "heads of 160"),
        ("H100", "flash3", {"dropout_p": 0.1}, "no dropout"),
    ],
)
def test_what_a_library_cannot_run_is_refused(gpu, library, call, words):
    with pytest.raises(gpucast.GpucastError, match=words):
        graph_on(gpu, library, **call)


def test_a_model_without_attention_refuses_a_library():
    with pytest.raises(gpucast.GpucastError, match="no attention that flash2 can run"):
        gpucast.predict("test_resnet", gpu="A100", precision="bf16", attention="flash2")


def decoder(model_type, library, **fields):
    pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 100}
    config = json.dumps(sizes | {"num_attention_heads": 2, "num_key_value_heads": 2} | fields, sort_keys=True)
    recipe = Recipe(model=f"transformers:{model_type}", config=config, seq_len=256, attention=library)
    return build_graph(recipe, Workload(mode="train", precision="bf16"))


def test_flash_attn_skips_the_keys_outside_a_window_where_a_mask_would_not():
    (flash,), (masked,) = (attentions(decoder("mistral", each, sliding_window=16)) for each in ("flash2", "cudnn"))
    pairs = sum(min(position + 1, 16) for position in range(256))
    assert (flash.flops.at(1), masked.flops.at(1)) == (4 * 64 * pairs, 4 * 64 * 256 * 256)


def test_a_bias_on_the_scores_is_refused_by_flash_attn():
    with pytest.raises(gpucast.GpucastError, match=r"(?i)flash2.*leave attention out"):
        decoder("t5", "flash_attention_2", d_ff=64)


@pytest.mark.parametrize(("gpu", "gain_ms"), [("B200", 374.5 - 285.0), ("H200", 500.2 - 423.5)])
def test_cudnn_saves_a_long_step_what_nvidia_measured(gpu, gain_ms):
    """NVIDIA's cudnn-frontend timed this step with both kernels. The network never trains on those rows."""
    pytest.importorskip("transformers")
    step = {"gpu": gpu, "mode": "train", "precision": "bf16", "seq_len": 16_384}
    slow, fast = (gpucast.predict("llama-3.2-1b", attention=each, **step).latency_ms for each in ("flash2", "cudnn"))
    assert slow - fast == pytest.approx(gain_ms, rel=0.35)


def test_an_engine_refuses_a_library_and_transformers_takes_one():
    pytest.importorskip("transformers")
    with pytest.raises(gpucast.GpucastError, match="chooses its own attention library"):
        gpucast.predict_generation("qwen3-0.6b", gpu="H100", attention="flash2")
    answer = gpucast.predict_generation("qwen3-0.6b", gpu="H100", engine="transformers", attention="flash2")
    assert answer.settings["attention"] == "flash2"
