"""The graph of a recipe, from the cache if it is there. A hit imports no model library."""

import dataclasses
import functools
import hashlib
import json
from importlib import metadata
from pathlib import Path

from gpucast.graph import cache, custom
from gpucast.graph.hf_config import read_config
from gpucast.graph.ir import Graph
from gpucast.graph.names import split_name
from gpucast.graph.recipe import Recipe
from gpucast.workload import Workload


def build_graph(recipe: Recipe, workload: Workload, scalable: bool = False) -> Graph:
    """A graph that holds for `workload.batch`, and for every batch unless its `only_batch` is set.

    A factory is traced at this batch alone, unless `scalable` asks for a second trace.
    """
    library, name = split_name(recipe.model)
    if library == "op":
        from gpucast.graph.operators import operator_graph

        return operator_graph(name, recipe.config, workload.batch)
    # The user's code and cost rules can change without a trace in the key.
    if library == "factory" or custom.RULES:
        return _capture(recipe, workload, scalable)
    key = _digest(graph_key(recipe, workload), environment_key())
    batch_key = _digest(key, workload.batch)
    graph = cache.load(key) or cache.load(batch_key)
    if graph is None:
        graph = _capture(recipe, workload, scalable)
        cache.store(key if graph.only_batch is None else batch_key, graph)
    return graph


def graph_key(recipe: Recipe, workload: Workload) -> str:
    """Equal for workloads that share a graph. It leaves out the batch, so mind `Graph.only_batch`."""
    library, name = split_name(recipe.model)
    return _digest(
        [getattr(recipe, field.name) for field in dataclasses.fields(recipe)],
        read_config(name) if library == "hf" else None,
        *variant(workload),
    )


def variant(workload: Workload) -> tuple[object, ...]:
    """What in a workload, besides the batch, changes the graph."""
    return (
        workload.mode,
        "fp32" if workload.precision in ("fp32-strict", "tf32") else workload.precision,
        workload.optimizer if workload.mode == "train" else None,
        workload.channels_last,
    )


def example_batch(recipe: Recipe) -> int:
    """The batch to use where the user gives none: 1, or that of a factory's inputs."""
    if split_name(recipe.model)[0] != "factory":
        return 1
    from gpucast.graph.example import inputs_batch
    from gpucast.graph.models import load_example

    example = load_example(recipe, 1, training=False)
    return inputs_batch(example.args, example.kwargs)


def _capture(recipe: Recipe, workload: Workload, scalable: bool) -> Graph:
    from torch.backends import cuda

    from gpucast.graph.capture import capture
    from gpucast.graph.models import load_example

    example = load_example(recipe, workload.batch, workload.mode == "train")
    before = cuda.fp16_bf16_reduction_math_sdp_allowed()
    cuda.allow_fp16_bf16_reduction_math_sdp(recipe.attention == "fused-half")
    try:
        return capture(example, workload, scalable)
    finally:
        cuda.allow_fp16_bf16_reduction_math_sdp(before)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@functools.cache
def environment_key() -> str:
    """Changes with any library that shapes a graph, and with the code of this package."""
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    return _digest(code.hexdigest(), [_version(name) for name in ("torch", "timm", "torchvision", "transformers")])


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
