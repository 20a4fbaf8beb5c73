"""The axes of the mesh, each in the module of its name, and what they say together about a step."""

import math
from functools import lru_cache
from importlib import import_module

from gpucast.errors import GpucastError
from gpucast.graph.ir import Graph, Role
from gpucast.graph.transforms.fp8 import fp8_linears
from gpucast.graph.transforms.fusion import fuse_kernels
from gpucast.graph.transforms.quantise import quantise_weights, step_quantisation
from gpucast.hardware.device import Device
from gpucast.parallel.axis import Axis
from gpucast.parallel.collectives import by_source
from gpucast.workload import RANK_ORDER, Mesh, Workload

AXES: tuple[Axis, ...] = tuple(
    import_module(f"{__name__}.{name}").AXIS for name in dict.fromkeys((*RANK_ORDER, *Mesh._fields))
)
AXIS_FACTORS = {name: factor for axis in AXES for name, factor in axis.factors.items()} | {
    f"{axis.name}_{name}_growth": by_source(1, 0, spread)
    for axis in AXES
    for name, spread in zip(("gpus", "nodes"), axis.growth_spreads, strict=True)
}


def active_axes(workload: Workload) -> tuple[Axis, ...]:
    """Return the axes along which the workload has several GPUs."""
    return _axes_of(workload.mesh)


def check_axes(graph: Graph, workload: Workload) -> None:
    """Raise a `GpucastError` if the workload's GPUs cannot share the whole model's `graph`."""
    for axis in active_axes(workload):
        axis.check(graph, workload)
        graph = graph if axis.follows_rewrites else axis.transform(graph, workload)


def rank_graph(graph: Graph, workload: Workload, device: Device | None = None) -> Graph:
    """Return the graph that one rank runs: its share along each axis, with fused kernels and narrow formats.

    Each transform remembers its results, so equal questions get the same object. Where none applies, that is `graph`.

    Args:
        graph: The whole model's graph.
        workload: How it is run.
        device: It decides whether 8-bit and 4-bit floats are multiplied as they are. Memory hardly depends on it.
    """
    quantisation, runtime = step_quantisation(graph, workload, device)
    if quantisation and workload.numerics.fp8_linears:
        raise GpucastError("mixed-fp8 casts 16-bit weights, and these are quantised. Give precision bf16.")
    axes = active_axes(workload)
    for axis in axes:
        graph = graph if axis.follows_rewrites else axis.transform(graph, workload)
    if workload.fused_kernels:
        graph = fuse_kernels(graph)
    if quantisation:
        graph = quantise_weights(graph, quantisation, runtime)
    if workload.numerics.fp8_linears:
        graph = fp8_linears(graph, workload.fused_kernels)
    for axis in axes:
        graph = axis.transform(graph, workload) if axis.follows_rewrites else graph
    return graph


def held_share(graph: Graph, workload: Workload, role: Role) -> float:
    """Return the share of the tensors of this role that one GPU keeps. `graph` is the rank's."""
    return math.prod(axis.held_share(graph, workload, role) for axis in active_axes(workload))


@lru_cache(maxsize=4096)
def _axes_of(mesh: Mesh) -> tuple[Axis, ...]:
    return tuple(axis for axis in AXES if getattr(mesh, axis.name) > 1)
