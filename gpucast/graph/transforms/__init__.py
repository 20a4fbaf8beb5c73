"""Transforms from the graph of a whole model, as it was traced, to the graph that one GPU runs. None imports torch."""

from gpucast.graph.ir import Graph
from gpucast.graph.transforms.fusion import fuse_kernels
from gpucast.graph.transforms.quantise import quantise_weights, step_quantisation
from gpucast.graph.transforms.tensor import split_tensors
from gpucast.hardware.device import Device
from gpucast.workload import Workload


def rank_graph(graph: Graph, workload: Workload, device: Device | None = None) -> Graph:
    """The graph that one rank runs: its share of each matmul, then fused kernels, then quantised weights.

    Each transform remembers its results, so equal questions get the same object. Where none applies, that is `graph`.

    Args:
        graph: Of the whole model.
        workload: How it is run.
        device: Decides whether 8-bit and 4-bit floats are multiplied as they are. Memory hardly depends on it.
    """
    quantisation, runtime = step_quantisation(graph, workload, device)
    graph = split_tensors(graph, workload.mesh.tensor, workload.sequence_parallel)
    if workload.fused_kernels:
        graph = fuse_kernels(graph)
    return quantise_weights(graph, quantisation, runtime) if quantisation else graph
