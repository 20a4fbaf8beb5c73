"""The graph of a recipe, from the cache if it is there. A hit imports no model library."""

import dataclasses
import functools
import json
import sys
from typing import Any

from gpucast.capture.ops import registry
from gpucast.graph import cache
from gpucast.graph.backend import DEFAULT_BACKEND, Backend
from gpucast.graph.ir import Graph
from gpucast.io.digest import GRAPH_CODE, code_digest, digest
from gpucast.models.architectures import spelt_out
from gpucast.models.hf_config import read_config
from gpucast.models.names import split_name
from gpucast.models.quantisation import quantisation_of
from gpucast.models.recipe import Recipe
from gpucast.schema import cache_key
from gpucast.workload import Workload


def build_graph(
    recipe: Recipe, workload: Workload, scalable: bool = False, backend: Backend = DEFAULT_BACKEND
) -> Graph:
    """The graph of one step. It may hold for other batches and back ends too; see `only_batch` and `serves`.

    Args:
        recipe: The model.
        workload: How it is run.
        scalable: Whether to trace a factory a second time, for a graph that holds for every batch.
        backend: The class of GPU whose kernels are wanted.
    """
    return with_quantisation(_traced_graph(recipe, workload, scalable, backend), config_fields(recipe))


def config_fields(recipe: Recipe) -> dict[str, Any]:
    """The fields of a built-in name's or a file's transformers config. Any other model has none."""
    recipe = spelt_out(recipe)
    library, name = split_name(recipe.model)
    own = read_config(name) if library == "hf" else {}
    return own | json.loads(recipe.config) if library in ("hf", "transformers") else {}


def with_quantisation(graph: Graph, config: dict[str, Any]) -> Graph:
    """The graph with the formats that its model's `config` names."""
    quantisation = quantisation_of(config)
    return dataclasses.replace(graph, quantisation=quantisation) if quantisation else graph


def _traced_graph(recipe: Recipe, workload: Workload, scalable: bool, backend: Backend) -> Graph:
    library, name = split_name(recipe.model)
    if library == "op":
        from gpucast.capture.ops.one_node import operator_graph

        return operator_graph(name, recipe.config, workload)
    # The user's code and cost rules can change without a trace in the key.
    if library == "factory" or registry.USER_RULES:
        return _capture(recipe, workload, scalable, backend)
    key = _disk_key(recipe, workload)
    for entry in cache.names_for(key, workload, backend):
        if graph := cache.load(entry):
            return graph
    graph = _capture(recipe, workload, scalable, backend)
    # During a capture, a config can be edited, and another thread can change a setting or register a rule.
    if not registry.USER_RULES and _disk_key(recipe, workload) == key:
        for entry in cache.names_of(key, graph):
            cache.store(entry, graph)
    return graph


def graph_key(recipe: Recipe, workload: Workload) -> str:
    """Return a key that is equal for workloads which share a graph, whatever their batch and back end."""
    recipe = spelt_out(recipe)
    library, name = split_name(recipe.model)
    return digest(
        [getattr(recipe, field.name) for field in dataclasses.fields(recipe)],
        read_config(name) if library == "hf" else None,
        cache_key(workload, "graph"),
        _changed_torch_settings(),
    )


def _changed_torch_settings() -> list[object]:
    """Process-wide settings that shape a graph. A process that has not imported torch has changed none."""
    if "torch" not in sys.modules:
        return []
    import torch

    settings = torch.get_default_dtype(), torch.get_default_device().type, torch.backends.mha.get_fastpath_enabled()
    return [] if settings == (torch.float32, "cpu", True) else list(settings)


def example_batch(recipe: Recipe) -> int:
    """The batch to use where the user gives none: 1, or that of a factory's inputs."""
    if split_name(recipe.model)[0] != "factory":
        return 1
    from gpucast.capture.trace.batch_dims import inputs_batch
    from gpucast.models.load import load_example

    example = load_example(recipe, 1, training=False)
    return inputs_batch(example)


def _capture(recipe: Recipe, workload: Workload, scalable: bool, backend: Backend) -> Graph:
    from gpucast.capture.trace.capture import capture
    from gpucast.graph.transforms.repeat import repeated
    from gpucast.models.load import load_example

    example = load_example(recipe, workload.batch, workload.mode == "train")
    graph = capture(example, workload, scalable, backend)
    return repeated(graph, "step", recipe.steps) if recipe.steps else graph


def _disk_key(recipe: Recipe, workload: Workload) -> str:
    return digest(graph_key(recipe, workload), environment_key())


@functools.cache
def environment_key() -> str:
    """Return a key that changes with the code that makes graphs, and with each library that shapes one."""
    return code_digest(*GRAPH_CODE, libraries=("torch", "timm", "torchvision", "transformers", "peft", "diffusers"))
