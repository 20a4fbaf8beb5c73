"""A model and its inputs from a recipe."""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from gpucast.capture.blame import describe_error
from gpucast.capture.trace.batch_dims import with_batch
from gpucast.capture.trace.example import Example
from gpucast.capture.trace.undisturbed import undisturbed
from gpucast.errors import GpucastError
from gpucast.models.architectures import spelt_out
from gpucast.models.factories import call_factory
from gpucast.models.hf_config import read_config
from gpucast.models.names import find_image_model, split_name
from gpucast.models.recipe import Recipe
from gpucast.models.weightless import build_weightless

_LARGE_SIZE = 1024  # past this, even a table of positions can take gigabytes
# timm and transformers change settings of the process while they build, and transformers imports its parts on demand.
_library_lock = threading.RLock()


def load_model(
    recipe: Recipe, batch: int, device: str, training: bool = False
) -> tuple[nn.Module, tuple, dict[str, Any]]:
    """A new model with random weights, where its constructor put it, and inputs of `batch` samples on `device`.

    `training` adds the labels of the model's own loss.
    """
    example = _example(recipe, batch, str(device), training, _build)
    args, kwargs = with_batch(example, batch, lambda tensor: tensor.to(device))
    return example.module, args, kwargs


def load_example(recipe: Recipe, batch: int, training: bool) -> Example:
    """Return a weightless model with its inputs. Captures share the model, and must leave it unchanged."""
    with undisturbed():
        example = _example(recipe, batch, "meta", training, _build_once)
    return dataclasses.replace(example, name=recipe.model, attention=recipe.attention)


def load_transformer(recipe: Recipe) -> nn.Module:
    """The weightless model of a Hugging Face config or a built-in name. It is shared, so it must not be changed."""
    with undisturbed():
        return _transformer(spelt_out(recipe), "meta", _build_once)[0]


def _example(recipe: Recipe, batch: int, device: str, training: bool, build: Callable[..., nn.Module]) -> Example:
    recipe = spelt_out(recipe)
    library, name = split_name(recipe.model)
    if recipe.head and library not in ("hf", "transformers"):
        raise GpucastError(f"head is for the config of a Hugging Face model, and {recipe.model} is none.")
    is_denoiser = library == "diffusers" or (library == "hf" and "model_type" not in read_config(name))
    if recipe.steps and not is_denoiser:
        raise GpucastError(f"steps is for the config of a diffusion model, and {recipe.model} is none.")
    if recipe.steps and training:
        raise GpucastError("steps is for making images. A training step has one pass of the denoiser, so leave it out.")
    if library == "factory":
        if recipe.size or recipe.seq_len:
            raise GpucastError("size and seq_len are for named models. A factory's inputs set its sizes.")
        example = call_factory(name, recipe.input, json.loads(recipe.config), device)
        return dataclasses.replace(example, name=recipe.model, batch_dim=recipe.batch_dim, eval_mode=recipe.eval_mode)
    if recipe.input:
        raise GpucastError("input is for a factory. Set the input of a named model with batch, size and seq_len.")
    if recipe.batch_dim:
        raise GpucastError(f"batch_dim is for a module or a factory. The inputs of {recipe.model} lead with the batch.")
    if library == "op":
        raise GpucastError(f"{recipe.model} is one operator, not a model.")
    if is_denoiser:
        fields = read_config(name) if library == "hf" else {"_class_name": name}
        return _denoiser(recipe, fields | json.loads(recipe.config), batch, device, build)
    if library in ("hf", "transformers"):
        model, recipe = _transformer(recipe, device, build)
        from gpucast.models import hf_inputs

        return hf_inputs.example(model, recipe, batch, device, training)
    with _library_lock:
        source, name = find_image_model(library, name)
        model = build(source.build, name, recipe, device)
    args = source.inputs(name, model, recipe, batch, device, training)
    warnings = (f"{recipe.model} takes images, so seq_len has no effect.",) if recipe.seq_len else ()
    return Example(model, args, {}, recipe.model, stand_in=True, warnings=warnings, eval_mode=recipe.eval_mode)


def _transformer(recipe: Recipe, device: str, build: Callable[..., nn.Module]) -> tuple[nn.Module, Recipe]:
    """The model, and the recipe with all the fields of its config."""
    library, name = split_name(recipe.model)
    if library == "hf":  # the file may have changed since the last call
        fields = {**read_config(name), **json.loads(recipe.config)}
        if "model_type" not in fields:
            raise GpucastError(f"{recipe.model} is a model of diffusers, and not of transformers.")
        name, recipe = fields["model_type"], dataclasses.replace(recipe, config=json.dumps(fields))
    with _library_lock:
        from gpucast.models import huggingface

        return build(huggingface.build, name, dataclasses.replace(recipe, seq_len=None), device), recipe


def _denoiser(recipe: Recipe, fields: dict[str, Any], batch: int, device: str, build: Callable) -> Example:
    if recipe.head:
        raise GpucastError(f"{recipe.model} is a diffusion model, which has no head to choose.")
    with _library_lock:
        from gpucast.models import diffusion

        plain = Recipe(model=recipe.model, config=json.dumps(fields))
        model = build(diffusion.build, fields["_class_name"], plain, device, large=True)
        one_pass = diffusion.example(model, recipe, batch, device)
        if not recipe.steps:
            return one_pass
        from gpucast.models.diffusion_pipeline import build_part, whole_image

        # A capture traces one step, and repeats its nodes.
        steps = 1 if device == "meta" else recipe.steps
        return whole_image(
            one_pass, steps, lambda name: build(build_part, name, Recipe(model=name), device, large=True)
        )


def _build(builder: Callable[..., nn.Module], name: str, recipe: Recipe, device: str, large: bool = False) -> nn.Module:
    large = large or (recipe.size or 0) > _LARGE_SIZE
    construct = functools.partial(builder, name, recipe)
    try:
        return build_weightless(construct, large) if device == "meta" else construct()
    except GpucastError:
        raise
    except Exception as error:
        size = f" at size {recipe.size}" if recipe.size else ""
        raise GpucastError(f"Cannot build {recipe.model}{size}: {describe_error(error)}") from error


_build_once = functools.lru_cache(maxsize=5)(_build)  # as many as a diffusion pipeline has parts
