"""Which library has an image model. Each is imported only when it is asked.

A library's module has `names()`, `has(name)`, `build(name, recipe)` and
`inputs(name, model, recipe, batch, device, training)`.
"""

import fnmatch
import importlib
from types import ModuleType

from gpucast.errors import GpucastError, suggest
from gpucast.graph.models.architectures import architecture_names

_LIBRARIES = ("timm", "torchvision")  # in the order in which a bare name is looked for


def _module(library: str) -> ModuleType:
    return importlib.import_module(f"gpucast.graph.models.{library}_models")


def resolve(library: str, name: str) -> tuple[ModuleType, str]:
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


def list_models(pattern: str = "*") -> list[str]:
    """The names that match a glob. One without a library's prefix finds timm's models, or else torchvision's."""
    if pattern.startswith("timm:"):
        return [f"timm:{name}" for name in fnmatch.filter(_module("timm").names(), pattern.removeprefix("timm:"))]
    if not pattern.startswith("torchvision:") and (found := fnmatch.filter(_module("timm").names(), pattern)):
        return found
    found = fnmatch.filter(_module("torchvision").names(), pattern.removeprefix("torchvision:"))
    return [f"torchvision:{name}" for name in found]
