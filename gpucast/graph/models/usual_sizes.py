"""The size at which a Hugging Face model is usually run, which its config often leaves to its image processor.

A recipe without a size keeps meaning the config's own, or else 224 pixels, as stored measurements do. So the usual size
is written into the recipe when a user asks. This module imports no model library.
"""

import contextlib
import json
from dataclasses import replace
from typing import Any

from gpucast.errors import GpucastError
from gpucast.graph.models.hf_config import config_path, read_config
from gpucast.graph.names import split_name
from gpucast.graph.recipe import MAX_SIZE, Recipe
from gpucast.io.text import read_text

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


def with_usual_size(recipe: Recipe) -> Recipe:
    """The recipe with the size of the model's image processor, if it has no size and is about images alone."""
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
