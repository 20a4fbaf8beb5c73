import json
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gpucast.capture.trace.capture import capture_module
from gpucast.errors import GpucastError
from gpucast.graph.lifetimes import Lifetimes
from gpucast.graph.transforms.repeat import repeated
from gpucast.models.build import build_graph
from gpucast.models.load import load_model
from gpucast.models.recipe import Recipe
from gpucast.workload import Workload

pytest.importorskip("diffusers")

UNET = {"block_out_channels": [32, 64], "layers_per_block": 1, "sample_size": 8}
TEXT_UNET = UNET | {
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "cross_attention_dim": 16,
}
BLOCKS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
PACKED = BLOCKS | {"in_channels": 8, "joint_attention_dim": 24, "axes_dims_rope": [4, 6, 6]}
CONFIGS = {
    "ddpm": (
        "UNet2DModel",
        UNET | {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["UpBlock2D"] * 2},
    ),
    "sdxl": (
        "UNet2DConditionModel",
        TEXT_UNET
        | {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 4,
            "projection_class_embeddings_input_dim": 32,
        },
    ),
    "dit": (
        "Transformer2DModel",
        BLOCKS | {"sample_size": 8, "norm_type": "ada_norm_zero", "num_embeds_ada_norm": 10, "patch_size": 2},
    ),
    "pixart": (
        "PixArtTransformer2DModel",
        BLOCKS | {"attention_head_dim": 24, "sample_size": 128, "caption_channels": 8, "cross_attention_dim": 48},
    ),
    "sana": (
        "SanaTransformer2DModel",
        BLOCKS | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32},
    ),
    "auraflow": (
        "AuraFlowTransformer2DModel",
        BLOCKS | {"num_mmdit_layers": 1, "num_single_dit_layers": 1, "caption_projection_dim": 32},
    ),
    "sd3": ("SD3Transformer2DModel", BLOCKS | {"caption_projection_dim": 32, "joint_attention_dim": 24}),
    "flux": ("FluxTransformer2DModel", PACKED | {"num_single_layers": 1, "guidance_embeds": True}),
    "flux2": ("Flux2Transformer2DModel", PACKED | {"num_single_layers": 1, "axes_dims_rope": [4] * 4}),
    "chroma": ("ChromaTransformer2DModel", PACKED | {"num_single_layers": 1, "approximator_hidden_dim": 16}),
    "qwen": ("QwenImageTransformer2DModel", PACKED),
}


def recipe_of(folder, name, **keywords):
    """As in a pipeline's folder."""
    class_name, fields = CONFIGS.get(name, (name, {}))
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text(json.dumps({"_class_name": class_name, **fields}))
    return Recipe(model=f"hf:{folder}", **keywords)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_denoiser_has_the_flops_of_a_real_pass(tmp_path, name):
    recipe = recipe_of(tmp_path, name, size=8 if name == "ddpm" else 64, seq_len=5)
    graph = build_graph(recipe, Workload())
    model, _, inputs = load_model(recipe, 3, "cpu")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**inputs)
    assert (graph.only_batch, graph.size) == (None, recipe.size)
    assert graph.forward_flops(3) == counter.get_total_flops()


def test_a_quantised_denoiser_says_that_its_format_is_not_read(tmp_path):
    recipe = recipe_of(tmp_path, "ddpm", config='{"quantization_config": {"load_in_4bit": true}}')
    assert "quantization_config is not read" in " ".join(build_graph(recipe, Workload()).warnings)


def test_stable_diffusion_has_its_published_size_and_can_be_fine_tuned(tmp_path):
    fields = {"_class_name": "UNet2DConditionModel", "sample_size": 64, "cross_attention_dim": 768}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    workload = Workload(mode="train", precision="bf16", recompute="full", lora=4, lora_targets=("to_q",))
    graph = build_graph(Recipe(model=f"hf:{tmp_path}"), workload)
    adapters = sum(gradient.size_bytes for gradient in graph.gradients) // 4
    assert (graph.size, graph.parameters - adapters) == (512, 859_520_964)
    assert any(node.recomputed for node in graph.nodes)
    assert "one pass of the denoiser with 77 tokens" in graph.warnings[0]


@pytest.mark.parametrize(("name", "size"), [("ddpm", 8), ("dit", 32)])
def test_a_whole_image_has_the_flops_of_a_real_loop(tmp_path, name, size):
    recipe = recipe_of(tmp_path, name, size=size, steps=3, config='{"in_channels": 4}' if name == "dit" else "{}")
    model, _, inputs = load_model(recipe, 2, "cpu")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        assert model(**inputs).shape == (2, 3, size, size)
    assert build_graph(recipe, Workload()).forward_flops(2) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "fields", "encoders", "passes"),
    [
        ("sdxl", {"cross_attention_dim": 768}, 123_060_480, 2),
        ("flux", {"in_channels": 16}, 123_060_480 + 4_762_310_656, 1),
    ],
)
def test_a_whole_image_holds_every_part_and_a_step_costs_its_guided_passes(tmp_path, name, fields, encoders, passes):
    recipe, half = recipe_of(tmp_path, name, size=64, config=json.dumps(fields)), Workload(precision="fp16")
    alone, short, long = (build_graph(replace(recipe, steps=steps), half) for steps in (None, 1, 5))
    assert long.parameters == alone.parameters + encoders + 83_653_863
    assert long.forward_flops(3) - short.forward_flops(3) == 4 * alone.forward_flops(3 * passes)
    assert Lifetimes(long).peak(3).allocated_bytes == Lifetimes(short).peak(3).allocated_bytes > 2 * long.parameters
    decoder = {long.kernels[node.kernel].dtype for node in long.nodes if node.module == "vae.decoder.conv_out"}
    assert decoder == {"float32" if name == "sdxl" else "float16"}


def test_a_repeated_module_has_the_kernels_and_the_peak_of_a_traced_loop():
    def graph_of(times):
        step = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), *[step] * times, torch.nn.Linear(8, 512))
        return capture_module(model, (torch.zeros(32, 4),), {}, Workload(batch=32))

    graphs = repeated(graph_of(1), "1", 4), graph_of(4)
    ours, traced = ([graph.kernels[node.kernel] for node in graph.nodes] for graph in graphs)
    assert ours == traced
    assert Lifetimes(graphs[0]).peak(32) == Lifetimes(graphs[1]).peak(32)


@pytest.mark.parametrize(
    ("model", "mode", "message"), [("resnet18", "infer", "config of a diffusion model"), ("", "train", "making images")]
)
def test_steps_are_only_for_making_images(tmp_path, model, mode, message):
    recipe = recipe_of(tmp_path, "ddpm", steps=2)
    with pytest.raises(GpucastError, match=message):
        build_graph(replace(recipe, model=model or recipe.model), Workload(mode=mode))


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("AutoencoderKL", {}, "cannot make up inputs for 'AutoencoderKL'"),
        ("flux", {"size": 100}, "multiple of 16"),
        ("sana", {"steps": 2}, "does not know the text encoder and the VAE"),
        ("flux", {"head": "none"}, "no head"),
        ("flux", {"config": '{"num_layers": 1000000}'}, "num_layers"),
    ],
)
def test_what_cannot_be_built_is_named(tmp_path, name, keywords, message):
    with pytest.raises(GpucastError, match=message):
        build_graph(recipe_of(tmp_path, name, **keywords), Workload())
