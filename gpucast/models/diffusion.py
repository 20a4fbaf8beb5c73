"""The image denoisers of diffusers from a config alone, with inputs as their pipelines give them."""

import inspect
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpucast.capture.trace.example import Example
from gpucast.errors import GpucastError
from gpucast.models.hf_limits import check_config
from gpucast.models.recipe import Recipe

try:
    import diffusers
except ImportError as error:
    raise GpucastError("Diffusion models need diffusers: pip install 'gpucast[diffusers]'.") from error


class _Pipeline(NamedTuple):
    text_tokens: int = 0  # to which the prompt is padded
    scale: int = 8  # pixels to each position of the latent, along a side
    is_packed: bool = False  # the latent is a sequence of patches


_PIPELINES = {
    "UNet2DModel": _Pipeline(),
    "UNet2DConditionModel": _Pipeline(77),
    "DiTTransformer2DModel": _Pipeline(),
    "PixArtTransformer2DModel": _Pipeline(120),
    "SanaTransformer2DModel": _Pipeline(300, scale=32),
    "AuraFlowTransformer2DModel": _Pipeline(256),
    "SD3Transformer2DModel": _Pipeline(77 + 256),
    "FluxTransformer2DModel": _Pipeline(512, scale=16, is_packed=True),
    "Flux2Transformer2DModel": _Pipeline(512, scale=16, is_packed=True),
    "ChromaTransformer2DModel": _Pipeline(512, scale=16, is_packed=True),
    "QwenImageTransformer2DModel": _Pipeline(512, scale=16, is_packed=True),
}
_OLD_NAME = "Transformer2DModel"  # in the first configs of DiT and PixArt, whose class diffusers works out
_TEXT_WIDTHS = ("joint_attention_dim", "caption_channels", "encoder_hid_dim", "cross_attention_dim")
_DEFAULT_SIZE = 1024
_SIZE_FIGURES = 6  # on which SDXL is conditioned: the original size, the crop's corner and the target size


def build(class_name: str, recipe: Recipe) -> nn.Module:
    """The denoiser of this class of diffusers with the fields in `recipe.config`."""
    fields, model = json.loads(recipe.config), None
    if class_name in (*_PIPELINES, _OLD_NAME):
        kind = getattr(diffusers, class_name, None)
        if kind is None:
            raise GpucastError(f"diffusers {diffusers.__version__} has no class {class_name}. Upgrade it.")
        check_config(fields, kind, {})
        model = kind.from_config({key: value for key, value in fields.items() if key != "quantization_config"})
    if model is None or type(model).__name__ not in _PIPELINES:
        raise GpucastError(
            f"gpucast cannot make up inputs for {class_name!r}. Pass the module with its inputs, or give the config of "
            f"one of {', '.join(_PIPELINES)}."
        )
    return model


def example(model: Any, recipe: Recipe, batch: int, device: str) -> Example:
    """`model` with the inputs of one denoising step for `batch` images, on `device`."""
    config, pipeline = model.config, _PIPELINES[type(model).__name__]
    accepted = inspect.signature(model.forward).parameters
    scale = 1 if config.in_channels in (1, 3) else pipeline.scale  # such a model denoises the pixels themselves
    own = config.get("sample_size")
    size = recipe.size or scale * (own[-1] if isinstance(own, list | tuple) else own or 0) or _DEFAULT_SIZE
    if size % (step := scale * (1 if pipeline.is_packed else config.get("patch_size") or 1)):
        raise GpucastError(f"size must be a multiple of {step} for {type(model).__name__}, not {size}.")
    side, tokens = size // scale, pipeline.text_tokens and (recipe.seq_len or pipeline.text_tokens)

    def noise(*shape: int) -> Tensor:
        return torch.rand(batch, *shape, dtype=torch.float32, device=device)

    def ones(*shape: int) -> Tensor:
        return torch.ones(*shape, dtype=torch.long, device=device)

    latent = noise(side**2, config.in_channels) if pipeline.is_packed else noise(config.in_channels, side, side)
    given: dict[str, Any] = {next(iter(accepted)): latent, "timestep": ones(batch)}
    if tokens:
        width = next(config[key] for key in _TEXT_WIDTHS if config.get(key))
        given["encoder_hidden_states"] = noise(tokens, width if isinstance(width, int) else width[0])
    if config.get("pooled_projection_dim"):
        given["pooled_projections"] = noise(config.pooled_projection_dim)
    if config.get("guidance_embeds"):
        given["guidance"] = noise()
    if config.get("time_cond_proj_dim"):
        given["timestep_cond"] = noise(config.time_cond_proj_dim)
    if config.get("class_embed_type") == "projection":
        given["class_labels"] = noise(config.projection_class_embeddings_input_dim)
    elif config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
        given["class_labels"] = ones(batch)
    if config.get("addition_embed_type") == "text_time":
        pooled = config.projection_class_embeddings_input_dim - _SIZE_FIGURES * config.addition_time_embed_dim
        given["added_cond_kwargs"] = {"text_embeds": noise(pooled), "time_ids": noise(_SIZE_FIGURES)}
    elif getattr(model, "use_additional_conditions", False):
        given["added_cond_kwargs"] = {"resolution": noise(2), "aspect_ratio": noise(1)}
    if pipeline.is_packed:
        axes = len(config.axes_dims_rope)
        given |= {"img_ids": ones(side**2, axes), "txt_ids": ones(tokens, axes), "img_shapes": [[(1, side, side)]]}

    text = f" with {tokens:,} tokens of text" if tokens else ""
    warnings = [
        f"The step is one pass of the denoiser{text}, without the text encoder and the VAE. Give steps for a whole "
        "image."
    ]
    if recipe.seq_len and not tokens:
        warnings.append(f"{recipe.model} takes no text, so seq_len has no effect.")
    if json.loads(recipe.config).get("quantization_config"):
        warnings.append("A denoiser's quantization_config is not read. Give weights to price a narrow format.")
    kwargs = {name: value for name, value in given.items() if name in accepted}
    return Example(
        model, (), kwargs, recipe.model, stand_in=True, warnings=tuple(warnings), eval_mode=recipe.eval_mode, size=size
    )
