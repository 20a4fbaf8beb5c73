"""ML.ENERGY's text-to-image leaderboards: whole pipelines on A100, H100 and B200, at their default guidance."""

import json
from typing import Any

from gpucast.dataset.fetch import PinnedFile
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.source import LeftOut, Rows, Source
from gpucast.hardware.catalogue import find_device
from gpucast.models.recipe import Recipe
from gpucast.workload import PrecisionName, Timing, Workload


def _denoiser(kind: str, size: int, seq_len: int | None = None, **fields: Any) -> dict[str, Any]:
    return {
        "model": f"diffusers:{kind}",
        "size": size,
        "seq_len": seq_len,
        "config": json.dumps(fields, sort_keys=True),
    }


def _sd3(layers: int, **fields: Any) -> dict[str, Any]:
    sizes = {"num_layers": layers, "num_attention_heads": layers, "caption_projection_dim": 64 * layers}
    return _denoiser("SD3Transformer2DModel", 1024, **sizes | {"pos_embed_max_size": 192} | fields)


_UNET = "UNet2DConditionModel"
_SD2: dict[str, Any] = {
    "cross_attention_dim": 1024,
    "attention_head_dim": [5, 10, 20, 20],
    "use_linear_projection": True,
}
_SDXL: dict[str, Any] = _SD2 | {
    "cross_attention_dim": 2048,
    "attention_head_dim": [5, 10, 20],
    "block_out_channels": [320, 640, 1280],
    "transformer_layers_per_block": [1, 2, 10],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
# The files name only the model. Its config and its pipeline's default size are recalled.
_DENOISERS = {
    "openjourney-v4": _denoiser(_UNET, 512, cross_attention_dim=768),
    "stable-diffusion-2-1": _denoiser(_UNET, 768, **_SD2),
    "stable-diffusion-xl-base-1.0": _denoiser(_UNET, 1024, **_SDXL),
    "sdxl-turbo": _denoiser(_UNET, 512, **_SDXL),
    "stable-diffusion-3-medium-diffusers": _sd3(24),
    "stable-diffusion-3.5-medium": _sd3(
        24, qk_norm="rms_norm", dual_attention_layers=[*range(13)], pos_embed_max_size=384
    ),
    "stable-diffusion-3.5-large": _sd3(38, qk_norm="rms_norm"),
    "PixArt-Sigma-XL-2-1024-MS": _denoiser(
        "PixArtTransformer2DModel", 1024, 300, caption_channels=4096, use_additional_conditions=False
    ),
    "FLUX.1-dev": _denoiser("FluxTransformer2DModel", 1024, guidance_embeds=True),
}


def read(files: list[PinnedFile]) -> Rows:
    for file in files:
        runs = json.loads(file.path.read_bytes())
        if "configurations" not in runs:
            keys = ("Model", "GPU", "Batch size", "Denoising steps", "Batch latency (s)", "Energy/image (J)")
            yield _measurement("diffusers", "2.3", "fp16", *map(runs.get, keys))
            continue
        for run in runs["configurations"]:
            keys = (
                "model_id",
                "gpu_model",
                "batch_size",
                "inference_steps",
                "batch_latency_s",
                "energy_per_image_joules",
            )
            several = LeftOut("its attention is divided among several GPUs")
            yield several if run["num_gpus"] > 1 else _measurement("xdit", "2.8", "bf16", *map(run.get, keys))


def _measurement(harness: str, torch_version: str, precision: PrecisionName, *run: Any) -> Measurement | LeftOut:
    """`torch_version` is inferred from the date of the runs."""
    model_id, gpu, batch, steps, seconds, image_j = run
    name, device = model_id.partition("/")[2], find_device(gpu)
    if name not in _DENOISERS:
        return LeftOut("its config, its text encoder or its VAE is not known")
    recipe = Recipe(**_DENOISERS[name], steps=steps)
    return Measurement(
        source=SOURCE.name,
        system=f"{harness}/{device.name}",
        recipe=recipe,
        workload=Workload(batch=batch, precision=precision),
        device=device,
        timing=Timing(torch_version=torch_version, cudnn_benchmark=False),
        architecture=recipe.model,
        family=recipe.model,
        table=name,
        latency_ms=1000 * seconds,
        power_w=image_j * batch / seconds,
        energy_j=image_j * batch,
    )


SOURCE = Source(
    name="ml-energy-diffusion",
    repositories=("ml-energy/leaderboard-v2", "ml-energy/leaderboard:*/text-to-image.json"),
    read=read,
)
