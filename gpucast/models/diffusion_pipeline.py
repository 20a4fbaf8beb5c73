"""A whole image: the text encoders, the denoiser's steps with their guidance, and the VAE's decoder.

A denoiser's config says nothing of the other parts, so they are the ones that its kind was published with.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from gpucast.capture.trace.example import Example
from gpucast.errors import GpucastError
from gpucast.models.hf_config import NEEDS_TRANSFORMERS
from gpucast.models.recipe import Recipe

_CLIP_TOKENS = 77


def _clip(width: int, layers: int, heads: int, activation: str = "gelu") -> tuple[str, str, dict[str, Any]]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return "CLIPTextModel", "CLIPTextConfig", sizes | {"num_attention_heads": heads, "hidden_act": activation}


# Each has its class in transformers, that of its config, and the config's fields.
_TEXT_ENCODERS = {
    "CLIP-L": _clip(768, 12, 12, "quick_gelu"),
    "OpenCLIP-H": _clip(1024, 23, 16),
    "OpenCLIP-bigG": _clip(1280, 32, 20),
    "T5-XXL": (
        "T5EncoderModel",
        "T5Config",
        {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"},
    ),
}
_ENCODERS_OF = {
    "UNet2DModel": (),
    "DiTTransformer2DModel": (),
    "PixArtTransformer2DModel": ("T5-XXL",),
    "SD3Transformer2DModel": ("CLIP-L", "OpenCLIP-bigG", "T5-XXL"),
    "FluxTransformer2DModel": ("CLIP-L", "T5-XXL"),
}
# Stable Diffusion 1 and 2, SDXL's refiner and SDXL share a class, and differ in the width of their text.
_UNET_ENCODERS = {768: ("CLIP-L",), 1024: ("OpenCLIP-H",), 1280: ("OpenCLIP-bigG",), 2048: ("CLIP-L", "OpenCLIP-bigG")}
_KL_VAE: dict[str, Any] = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
}


def build_part(name: str, recipe: Recipe) -> nn.Module:
    """Build one of `_TEXT_ENCODERS`, or else the VAE with `name` channels in its latent."""
    if name not in _TEXT_ENCODERS:
        return diffusers.AutoencoderKL(latent_channels=int(name), **_KL_VAE)
    try:
        import transformers
    except ImportError as error:
        raise GpucastError(NEEDS_TRANSFORMERS) from error
    model_class, config_class, fields = _TEXT_ENCODERS[name]
    encoder = getattr(transformers, model_class)(getattr(transformers, config_class)(**fields))
    encoder.tie_weights()  # transformers 5.0 leaves them apart on the meta device
    return encoder


def whole_image(one_pass: Example, steps: int, build: Callable[[str], nn.Module]) -> Example:
    """Put the pipeline around a denoiser.

    Args:
        one_pass: The denoiser, with the inputs of one pass.
        steps: How often the module is to run the denoiser.
        build: Gives the module that `build_part` builds for a name.
    """
    denoiser: Any = one_pass.module
    config, kind = denoiser.config, type(denoiser).__name__
    encoders = _ENCODERS_OF.get(kind)
    if kind == "UNet2DConditionModel" and isinstance(config.cross_attention_dim, int):
        encoders = _UNET_ENCODERS.get(config.cross_attention_dim)
    if encoders is None:
        raise GpucastError(
            f"gpucast does not know the text encoder and the VAE of this {kind}. steps is for DDPM, DiT, PixArt, "
            "Stable Diffusion, SDXL and FLUX.1. Leave it out for one pass of the denoiser."
        )
    is_packed = next(iter(one_pass.kwargs.values())).dim() == 3
    channels = config.in_channels // 4 if is_packed else config.in_channels
    # A distilled model takes the strength of the guidance as an input, or does without.
    guided = kind not in ("UNet2DModel", "FluxTransformer2DModel") and not config.get("time_cond_proj_dim")
    vae = None if channels in (1, 3) else build(str(channels))
    pipeline = _Pipeline(denoiser, {name: build(name) for name in encoders}, vae, guided, steps)
    parts = [*encoders, "the denoiser" + " at twice the batch, for guidance" * guided, *["the VAE"] * (vae is not None)]
    warning = f"The step makes whole images, and all these parts are taken to stay on the GPU: {', '.join(parts)}."
    return dataclasses.replace(one_pass, module=pipeline, warnings=(warning,))


class _Step(nn.Module):
    def __init__(self, denoiser: nn.Module, guided: bool) -> None:
        super().__init__()
        self.denoiser, self.guided = denoiser, guided

    def forward(self, latents: Tensor, conditions: dict[str, Any]) -> Tensor:
        # Some denoisers predict a variance too, in further channels.
        noise = self.denoiser(_doubled(latents) if self.guided else latents, **conditions)[0][:, : latents.shape[1]]
        if self.guided:
            unprompted, prompted = noise.chunk(2)
            noise = unprompted + 5 * (prompted - unprompted)
        return latents - noise / 10  # any scheduler does about this much work


class _Pipeline(nn.Module):
    def __init__(self, denoiser: Any, encoders: dict[str, nn.Module], vae: Any, guided: bool, steps: int) -> None:
        super().__init__()
        self.text_encoders, self.step, self.vae = nn.ModuleDict(encoders), _Step(denoiser, guided), vae
        self.steps, self.is_sdxl = steps, denoiser.config.get("addition_embed_type") == "text_time"

    def forward(self, **given: Any) -> Tensor:
        latents = given.pop(next(iter(given)))
        conditions = _doubled(given) if self.step.guided else given
        for name, encoder in self.text_encoders.items():
            # `given` already holds stand-ins for what they return. Stable Diffusion 3 joins CLIP's tokens to T5's.
            prompts, tokens = conditions["encoder_hidden_states"].shape[:2]
            tokens = max(tokens - _CLIP_TOKENS * (len(self.text_encoders) == 3), 1) if "T5" in name else _CLIP_TOKENS
            encoder(latents.new_ones(prompts, tokens, dtype=torch.long))
        for _ in range(self.steps):
            latents = self.step(latents, conditions)
        return latents if self.vae is None else self._decoded(latents)

    def _decoded(self, latents: Tensor) -> Tensor:
        if latents.dim() == 3:  # each position is a patch of 2 by 2
            side = round(latents.shape[1] ** 0.5)
            latents = nn.functional.pixel_shuffle(latents.transpose(1, 2).unflatten(2, (side, side)), 2)
        if self.is_sdxl and latents.dtype == torch.float16:
            # SDXL's decoder overflows in float16, so its pipeline widens it.
            weights = {name: weight.float() for name, weight in self.vae.decoder.named_parameters()}
            return torch.func.functional_call(self.vae.decoder, weights, latents.float())
        return self.vae.decoder(latents)


def _doubled(given: Any) -> Any:
    """Guidance runs each image with its prompt and without."""
    return {name: _doubled(each) for name, each in given.items()} if isinstance(given, dict) else torch.cat([given] * 2)
