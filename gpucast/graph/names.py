"""What kind of model a name stands for. Imports no model library."""

import re
from typing import Literal, cast

from gpucast.errors import GpucastError
from gpucast.graph.models.architectures import match_architecture

Library = Literal["any", "timm", "torchvision", "hf", "transformers", "op", "factory"]
_PREFIXES = ("timm", "torchvision", "hf", "transformers", "op")
# Measurements keep the name that they were stored with, which is also their key in the splits.
_MOVED = {"gpucast.graph.zoo:cifar_resnet18": "gpucast.graph.models.torchvision_models:cifar_resnet18"}


def split_name(model: str) -> tuple[Library, str]:
    """ "any" is a bare name: timm's, or else torchvision's. A built-in language model gives its model type."""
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
