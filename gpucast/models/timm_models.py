"""timm's models by name. No weights are downloaded."""

import contextlib
import inspect
import json
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import nn

from gpucast.models.recipe import Recipe


def names() -> list[str]:
    return timm.list_models()


def has(name: str) -> bool:
    return timm.is_model(name)


@contextlib.contextmanager
def _default_attention() -> Iterator[None]:
    """timm's layers read a setting of the process when they are built, and the user may have changed it."""
    settings = timm.layers.config
    before = settings._USE_FUSED_ATTN
    timm.layers.set_fused_attn(True)
    try:
        yield
    finally:
        settings._USE_FUSED_ATTN = before


def build(name: str, recipe: Recipe) -> nn.Module:
    options = {"scriptable": False, "exportable": False, **json.loads(recipe.config)}  # or the process decides
    architecture, _, tag = name.partition(".")
    if tag and name not in timm.list_pretrained(f"{architecture}.*"):
        name = architecture  # a tag only names weights, and some have been renamed
    with _default_attention():
        model = timm.create_model(name, **options)
        config = model.pretrained_cfg
        if recipe.size not in (None, config["input_size"][-1]):
            takes_size = "img_size" in inspect.signature(type(model).__init__).parameters
            if takes_size or config.get("fixed_input_size"):
                model = timm.create_model(name, **{"img_size": recipe.size, **options})
    for layer in model.modules():
        if hasattr(layer, "_fast_norm"):
            is_group = isinstance(layer, nn.GroupNorm)
            layer._fast_norm = recipe.fast_norm == "all" or (recipe.fast_norm == "group" and is_group)
    if recipe.reparameterize:
        model = timm.utils.reparameterize_model(model.eval(), inplace=True)
    return model


def inputs(name: str, model: Any, recipe: Recipe, batch: int, device: str, training: bool) -> tuple:
    channels, *sides = model.pretrained_cfg["input_size"]
    channels = json.loads(recipe.config).get("in_chans", channels)
    sides = [recipe.size] * 2 if recipe.size else sides
    return (torch.rand(batch, channels, *sides, dtype=torch.float32, device=device),)
