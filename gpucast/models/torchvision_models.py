"""torchvision's models by name. No weights are downloaded."""

import inspect
import json
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from gpucast.capture.trace.example import diagonal_boxes
from gpucast.models.recipe import Recipe

_DETECTION_SIZE = 800
_SIZES = {"segmentation": 520, "optical_flow": 520}


def names() -> list[str]:
    return torchvision.models.list_models()


def has(name: str) -> bool:
    return name in names()


def _task(name: str) -> str:
    return torchvision.models.get_model_builder(name).__module__.split(".")[2]


def build(name: str, recipe: Recipe) -> nn.Module:
    size, options = recipe.size, json.loads(recipe.config)
    builder = torchvision.models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        options = {"weights_backbone": None, **options}
    if name.removeprefix("quantized_") in ("googlenet", "inception_v3"):
        options = {"init_weights": False, **options}
    if size and name.startswith("vit_"):
        options = {"image_size": size, **options}
    if size and name.startswith("maxvit"):
        options = {"input_size": (size, size), **options}
    if size and _task(name) == "detection" and not name.startswith("ssd"):
        options = {"min_size": size, "max_size": size, **options}
    return builder(weights=None, **options)


def inputs(name: str, model: Any, recipe: Recipe, batch: int, device: str, training: bool) -> tuple:
    size = recipe.size
    task = _task(name)
    preset = (
        torchvision.models.get_model_weights(name).DEFAULT.transforms.keywords
        if task not in ("detection", *_SIZES)
        else {}
    )
    crop = preset.get("crop_size", _SIZES.get(task, _DETECTION_SIZE))
    if task == "detection":
        crop = (model.transform.fixed_size or model.transform.min_size)[0]
    size = size or getattr(model, "image_size", None) or (crop if isinstance(crop, int) else crop[0])
    frames = [32 if name.startswith("swin3d") else 16] if task == "video" else []
    images = torch.rand(batch, 3, *frames, size, size, dtype=torch.float32, device=device)
    if task == "optical_flow":
        return images, torch.rand_like(images)
    if task == "detection" and training:
        return images, [_target(name, size, device) for _ in range(batch)]
    return (images,)


def _target(name: str, size: int, device: str) -> dict[str, Tensor]:
    boxes = diagonal_boxes(size, device)
    count = len(boxes)
    target = {"boxes": boxes, "labels": boxes.new_ones(count).long()}
    if name.startswith("mask"):
        target["masks"] = boxes.new_ones(count, size, size, dtype=torch.uint8)
    if name.startswith("keypoint"):
        target["keypoints"] = torch.cat([boxes[:, :2] + 1, boxes.new_ones(count, 1)], 1)[:, None].repeat(1, 17, 1)
    return target


def cifar_resnet18() -> tuple[nn.Module, tuple[Tensor]]:
    """Build the ResNet-18 that Sia measured, for 32-pixel images: a 3x3 stem, no max-pool and ten classes."""
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    model.maxpool = nn.Identity()
    return model, (torch.rand(2, 3, 32, 32),)
