"""An image in the prompt of a vision-language model, laid out as the model's processor would.

The processor is not in the config. So the layouts that the model's arguments allow are tried in turn, the model's own
`get_image_features` says how many tokens the image takes, and a short trace confirms the result.
"""

import functools
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.trace.capture import capture
from gpucast.capture.trace.example import Example
from gpucast.errors import GpucastError
from gpucast.graph.ir import Graph
from gpucast.workload import Workload

_SIDES = (448, 224)  # for a config that states none
_TEXT_TOKENS = 2  # the fewest beside an image: one that opens it, and one to predict
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


@dataclass(frozen=True)
class Image:
    side: int
    arguments: dict[str, Tensor]  # for one sample: pixels on the meta device, and real tensors that describe them
    tokens: int  # that stand for it in the prompt; none where the text attends to it from outside

    @property
    def least_seq_len(self) -> int:
        return self.tokens + _TEXT_TOKENS if self.tokens else 1

    def prompt(self, model: Any, text: Tensor, batch: int, device: str) -> dict[str, Tensor]:
        """The model's arguments for `batch` samples on `device`. Each is the row of ids `text` with the image in it."""
        accepted, ids = _accepted(model.forward), text.clone()
        is_image = torch.zeros_like(ids)
        is_image[:, 1 : 1 + self.tokens] = 1
        sample = {"input_ids": ids, **self.arguments}
        if self.tokens:
            ids[is_image.bool()] = _image_token(model.config)
            ids[:, 0] = _first(model.config, "vision_start_token_id", "image_start_token_id") or ids[:, 0]
            sample |= {key: is_image for key in _TOKEN_TYPES if key in accepted}
        if "aspect_ratio_mask" in sample:
            sample["cross_attention_mask"] = sample["aspect_ratio_mask"][:, None].expand(-1, ids.shape[1], -1, -1)
        return {key: _repeated(tensor, batch, device) for key, tensor in sample.items()}


def _repeated(sample: Tensor, batch: int, device: str) -> Tensor:
    if sample.is_meta:
        return torch.rand(batch * len(sample), *sample.shape[1:], dtype=torch.float32, device=device)
    # A trace needs the values, but no memory for each sample.
    rows = sample.expand(batch, *sample.shape[1:])
    return rows if device == "meta" else rows.contiguous().to(device)


def find_image(model: Any, size: int | None) -> Image | None:
    """An image with a side of `size`, or of the model's own, that `model` takes with its text; None if none works."""
    vision = getattr(model.config, "vision_config", None) or model.config
    own = size or getattr(vision, "image_size", None)
    with torch.device("cpu"):
        for side in [_scalar(own)] if isinstance(own, int | list | tuple) else _SIDES:
            for taken_side, arguments in _layouts(model, vision, side):
                try:
                    image = Image(taken_side, arguments, _count_tokens(model, arguments))
                    text = torch.ones(1, image.tokens + _TEXT_TOKENS, dtype=torch.long)
                    _trace(model, image.prompt(model, text, 1, "meta"))
                except GpucastError:
                    continue
                return image
    return None


def _layouts(model: Any, vision: Any, side: int) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """The side, rounded to what the model takes, and the arguments for one image."""
    accepted, pixels = _accepted(model.forward), functools.partial(torch.empty, device="meta")
    channels = _first(vision, "num_channels", "in_channels") or 3
    patch = _scalar(_first(vision, "patch_size") or 1)
    merged = _scalar(_first(vision, "spatial_merge_size", "pooling_kernel_size", "merge_kernel_size") or 1)
    grid = max(1, round(side / patch / merged)) * merged
    if "image_grid_thw" in accepted:  # Qwen-VL: the patches of all images in one list
        frames = _first(vision, "temporal_patch_size") or 1
        for shape in ((channels * frames * patch**2,), (channels, patch, patch)):
            yield (
                grid * patch,
                {"pixel_values": pixels(grid**2, *shape), "image_grid_thw": torch.tensor([[1, grid, grid]])},
            )
    elif "image_position_ids" in accepted:  # Gemma 4: patches with their coordinates
        places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).flip(1)[None]
        yield grid * patch, {"pixel_values": pixels(1, grid**2, channels * patch**2), "image_position_ids": places}
    elif "aspect_ratio_ids" in accepted:  # Llama 3.2 Vision: always padded to the most tiles
        tiles = vision.max_num_tiles
        ratio = {
            "aspect_ratio_ids": torch.tensor([[1]]),
            "aspect_ratio_mask": torch.tensor([[[1] + [0] * (tiles - 1)]]),
        }
        yield side, {"pixel_values": pixels(1, 1, tiles, channels, side, side), **ratio}
    elif pinpoints := getattr(model.config, "image_grid_pinpoints", None):  # LLaVA-NeXT: the whole, then its tiles
        from transformers.image_processing_utils import select_best_resolution

        tiles = math.prod(math.ceil(length / side) for length in select_best_resolution((side, side), pinpoints))
        yield (
            side,
            {"pixel_values": pixels(1, 1 + tiles, channels, side, side), "image_sizes": torch.tensor([[side] * 2])},
        )
    elif "pixel_values" in accepted:
        yield side, {"pixel_values": pixels(1, channels, side, side)}
        yield side, {"pixel_values": pixels(1, 1, channels, side, side)}  # Idefics: a list of images for each sample
        if "image_sizes" in accepted:  # Pixtral
            yield side, {"pixel_values": pixels(1, channels, side, side), "image_sizes": torch.tensor([[side] * 2])}


class _Features(nn.Module):
    """This wrapper ends in a kernel that writes one row for each of the image's tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **arguments: Tensor) -> Tensor:
        parameters, config = _accepted(self.model.get_image_features), self.model.config
        settings = {
            key: getattr(config, key) for key in parameters if key.startswith("vision_") and hasattr(config, key)
        }
        output = self.model.get_image_features(**arguments, **settings)
        pooled = getattr(output, "pooler_output", None)
        features = getattr(output, "last_hidden_state", output) if pooled is None else pooled
        parts = [features] if isinstance(features, Tensor) else features
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]).neg()


def _count_tokens(model: Any, arguments: dict[str, Tensor]) -> int:
    owner = next((each for each in (model.base_model, model) if hasattr(each, "get_image_features")), None)
    if owner is None or _image_token(model.config) is None:
        return 0
    graph = _trace(_Features(owner), arguments)
    return graph.kernels[graph.nodes[-1].kernel].outputs[0].shape[0]


def _trace(module: nn.Module, arguments: dict[str, Tensor]) -> Graph:
    return capture(Example(module, (), arguments, stand_in=True, fixed_batch=True), Workload(), scalable=False)


def _accepted(function: Any) -> Any:
    return inspect.signature(function).parameters


def _image_token(config: Any) -> Any:
    return _first(config, "image_token_id", "image_token_index")


def _first(config: Any, *keys: str) -> Any:
    """The first of these fields that the config has."""
    return next((value for key in keys if (value := getattr(config, key, None)) is not None), None)


def _scalar(sides: Any) -> int:
    return sides if isinstance(sides, int) else sides[0]
