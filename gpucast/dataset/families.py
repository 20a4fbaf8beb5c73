"""The architecture and family of a model, which are the keys of the `model` and `family` splits."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from gpucast.dataset.measurement import Measurement
from gpucast.io.settings import read_settings
from gpucast.models.recipe import Recipe

# torchvision's modules whose models timm defines under another module name. The others agree, or have no twin.
_TIMM_TWINS = {
    "inception": "inception_v3",
    "maxvit": "maxxvit",
    "mnasnet": "efficientnet",
    "mobilenetv2": "efficientnet",
}


def with_split_keys(measurement: Measurement) -> Measurement:
    """The measurement with whichever of the two keys it lacks filled in."""
    if measurement.architecture and measurement.family:
        return measurement
    architecture, family = split_keys(measurement.recipe)
    return replace(
        measurement, architecture=measurement.architecture or architecture, family=measurement.family or family
    )


def split_keys(recipe: Recipe) -> tuple[str, str]:
    """The architecture and the family. A model of no known library is its own architecture and family."""
    library, _, name = recipe.model.partition(":")
    if library == "hf" and name.endswith(".json") and Path(name).is_file():
        name = str(read_settings(name).get("model_type", name))
    if library in ("transformers", "hf"):
        return name, name
    return _library_keys(recipe.model) or (recipe.model, recipe.model)


@cache
def _library_keys(model: str) -> tuple[str, str] | None:
    library, _, name = model.rpartition(":")
    if library in ("", "timm") and (current := current_timm_name(name)):
        architecture = current.partition(".")[0]
        return architecture, timm_family(architecture)
    if library in ("", "torchvision"):
        import torchvision

        if name in torchvision.models.list_models():
            module = torchvision.models.get_model_builder(name).__module__.rpartition(".")[2]
            return name, "swin_transformer_v2" if name.startswith("swin_v2") else _TIMM_TWINS.get(module, module)
    return None


@cache
def current_timm_name(name: str) -> str | None:
    """What the installed timm calls this model, with the weights tag that it has or implies; None if it has none."""
    import timm

    architecture, dot, tag = name.partition(".")
    architecture = architecture.lower()
    if architecture in _renamed_in_timm():
        return _renamed_in_timm()[architecture]
    return architecture + dot + tag if timm.is_model(architecture) else None


@cache
def _renamed_in_timm() -> dict[str, str | None]:
    from timm.models import get_deprecated_models

    return get_deprecated_models()


def timm_family(architecture: str) -> str:
    from timm.models import model_entrypoint

    return model_entrypoint(architecture).__module__.rpartition(".")[2]
