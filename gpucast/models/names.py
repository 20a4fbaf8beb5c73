"""What a model's name stands for. A model library is imported only when it is asked for a name."""

import contextlib
import fnmatch
import importlib
import json
import re
from dataclasses import replace
from types import ModuleType
from typing import Any, Literal, cast

from gpucast.errors import GpucastError, suggest
from gpucast.io.text import read_text
from gpucast.models.architectures import architecture_names, match_architecture
from gpucast.models.hf_config import config_path, read_config
from gpucast.models.recipe import MAX_SIZE, Recipe

Library = Literal["any", "timm", "torchvision", "hf", "transformers", "diffusers", "op", "factory"]
_PREFIXES = ("timm", "torchvision", "hf", "transformers", "diffusers", "op")
# Measurements keep the name that they were stored with, which is also their key in the splits.
_MOVED = {"gpucast.graph.zoo:cifar_resnet18": "gpucast.models.torchvision_models:cifar_resnet18"}

# The shorter side that transformers' image processor for each model type resizes to by default.
_PROCESSED = {
    384: "zoedepth",
    512: "segformer upernet",
    640: "rt_detr rt_detr_v2 d_fine",
    800: "detr conditional_detr deformable_detr dab-detr table-transformer maskformer mask2former",
    1536: "depth_pro",
}
USUAL_SIDES = {model_type: side for side, model_types in _PROCESSED.items() for model_type in model_types.split()}
_TEXT_KEYS = {"vocab_size", "text_config", "decoder"}

# In the order in which a bare name is looked for. The module of each has `names()`, `has(name)`, `build(name, recipe)`
# and `inputs(name, model, recipe, batch, device, training)`.
_LIBRARIES = ("timm", "torchvision")


def split_name(model: str) -> tuple[Library, str]:
    """Return the library and the name within it. A bare name has the library "any", unless it is built in."""
    prefix, colon, rest = model.partition(":")
    if not colon:
        if model.endswith(".py"):
            raise GpucastError(f"Name the function that builds the model too, as in {model}:build.")
        built_in = match_architecture(model)
        return ("transformers", built_in.model_type) if built_in else ("any", model)
    if prefix in _PREFIXES:
        return cast(Library, prefix), rest
    if re.fullmatch(r"hf[-_]hub|local-dir", prefix):
        raise GpucastError(f"Name a timm model by its architecture, such as resnet50, not as {model!r}.")
    return "factory", _MOVED.get(model, model)


def with_usual_size(recipe: Recipe) -> Recipe:
    """Give a model of images alone the size of its image processor, unless the recipe has a size.

    A recipe without a size means the config's own, or else 224 pixels, and stored measurements rely on that. So the
    usual size is written into the recipe when a user asks.
    """
    library, name = split_name(recipe.model)
    if recipe.size or library not in ("hf", "transformers"):
        return recipe
    if library == "transformers":
        return replace(recipe, size=USUAL_SIDES.get(name))
    fields = read_config(name)
    if "model_type" not in fields or _TEXT_KEYS & fields.keys():
        return recipe
    return replace(recipe, size=_processors_side(name) or USUAL_SIDES.get(fields["model_type"]))


def _processors_side(name: str) -> int | None:
    """Read the side from a `preprocessor_config.json` beside the config. It is only a default, so errors pass."""
    with contextlib.suppress(GpucastError, ValueError, RecursionError, AttributeError):
        settings = json.loads(read_text(config_path(name).with_name("preprocessor_config.json")))
        side: Any = settings.get("crop_size" if settings.get("do_center_crop") else "size")
        if isinstance(side, dict):
            side = side.get("shortest_edge") or (side.get("height") == side.get("width") and side.get("width"))
        if type(side) is int and 0 < side <= MAX_SIZE:
            return side
    return None


def _module(library: str) -> ModuleType:
    return importlib.import_module(f"gpucast.models.{library}_models")


def find_image_model(library: str, name: str) -> tuple[ModuleType, str]:
    """The module of the library that has the model, and its name there. `library` is "any" for a bare name."""
    libraries = _LIBRARIES if library == "any" else (library,)
    if library == "any" and ("/" in name or name.endswith(".json")):
        raise GpucastError(f"Unknown model {name!r}. For a Hugging Face id or config, write hf:{name}.")
    for candidate in (name, name.lower()):
        for each in map(_module, libraries):
            if each.has(candidate):
                return each, candidate
    choices = [choice for each in libraries for choice in _module(each).names()]
    choices += architecture_names() if library == "any" else []
    # No name of these libraries has a hyphen, and most on the hub do.
    hint = f" For a Hugging Face model, write hf:{name}." if library == "any" and "-" in name else ""
    raise GpucastError(f"Unknown model {name!r}.{suggest(name, choices)}{hint}")


def list_image_models(pattern: str = "*") -> list[str]:
    """The names that match a glob. One without a library's prefix finds timm's models, or else torchvision's."""
    if pattern.startswith("timm:"):
        return [f"timm:{name}" for name in fnmatch.filter(_module("timm").names(), pattern.removeprefix("timm:"))]
    if not pattern.startswith("torchvision:") and (found := fnmatch.filter(_module("timm").names(), pattern)):
        return found
    found = fnmatch.filter(_module("torchvision").names(), pattern.removeprefix("torchvision:"))
    return [f"torchvision:{name}" for name in found]
