"""The graph that one of several ranks runs under expert parallelism."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpucast.graph.ir import Affine, Collective, Graph, Kernel, Operand, per_graph, total
from gpucast.graph.transforms.tensor.cuts import scaled
from gpucast.graph.transforms.tensor.split import made_bytes, update_kernel


class RoutedExperts(NamedTuple):
    """The layers of a graph in which each token goes to a few of many experts."""

    per_layer: int  # 0 if the graph has none
    nodes: np.ndarray  # a mask of those that run in such a layer, between the router and the residual
    weight_share: float  # of the graph's parameters
    gradient_share: float  # of its gradients' bytes
    row_bytes: Affine  # what one layer hands to its experts


@per_graph
def routed_experts(graph: Graph) -> RoutedExperts:
    grouped = [(node, kernel) for node in graph.nodes if (kernel := graph.kernels[node.kernel]).experts]
    if not grouped:
        return RoutedExperts(0, np.zeros(len(graph.nodes), bool), 0, 0, Affine(0))
    layers = tuple({_layer(node.module) for node, _ in grouped})
    inside = {module: f"{module}.".startswith(layers) for module in {node.module for node in graph.nodes}}
    nodes = np.array([inside[node.module] for node in graph.nodes], bool)
    weights = sum(_stack(kernel).values.fixed for _, kernel in grouped if kernel.phase == "forward")
    own_bytes = sum(each.size_bytes for each in graph.gradients if nodes[each.node])
    first = grouped[0][1]
    return RoutedExperts(
        per_layer=_stack(first).shape[0],
        nodes=nodes,
        weight_share=min(weights / graph.parameters, 1),
        gradient_share=own_bytes / (sum(each.size_bytes for each in graph.gradients) or 1),
        row_bytes=first.inputs[0].size_bytes,
    )


def trains_experts(graph: Graph | None) -> bool:
    """Return whether there is a graph, and it has routed experts and a backward pass."""
    return bool(graph and graph.gradients and routed_experts(graph).per_layer)


@per_graph
def split_experts(graph: Graph, ranks: int, tensor_ranks: int = 1) -> Graph:
    """Return the graph of a rank that holds `1 / ranks` of each layer's experts. It has the nodes of `graph`.

    Under even routing a rank takes in as many rows as it sends away, so its FLOPs do not change.

    Args:
        graph: One with routed experts, whose number `ranks` divides.
        ranks: The GPUs that share each layer's experts.
        tensor_ranks: The GPUs that share each matmul. They hold equal rows, so each sends a share of them.
    """
    experts = routed_experts(graph)
    numbers, whole = [node.kernel for node in graph.nodes], graph.kernels
    own = np.flatnonzero(experts.nodes).tolist()
    kernels = list(whole)
    for number in {numbers[index] for index in own}:
        kernels[number] = _with_fewer_experts(whole[number], experts.per_layer, ranks)
    gradients = tuple(
        each._replace(size_bytes=each.size_bytes // ranks) if experts.nodes[each.node] else each
        for each in graph.gradients
    )
    trained = sum(each.size_bytes for each in gradients), sum(each.size_bytes for each in graph.gradients) or 1
    kernels = [update_kernel(each, *trained, len(gradients)) if each.phase == "optimizer" else each for each in kernels]

    # A storage has no name, so a weight goes by its size: as many of a size shrink as there are stacks of experts.
    stacks = Counter(
        x.size_bytes
        for index in own
        if (kernel := whole[numbers[index]]).phase == "forward"
        for x in kernel.inputs
        if _is_stack(x, experts.per_layer)
    )
    storages = []
    for storage in graph.storages:
        size, role, born, _ = storage
        if role == "weight" and stacks[size] > 0:
            stacks[size] -= 1
            storage = storage._replace(size_bytes=scaled(size, 1, ranks))
        elif role == "optimizer" or (role != "weight" and whole[numbers[born]].phase == "optimizer"):
            storage = storage._replace(size_bytes=scaled(size, *trained))
        elif role not in ("weight", "input") and experts.nodes[born] and not size.per_sample:
            storage = storage._replace(size_bytes=made_bytes(size, whole[numbers[born]], kernels[numbers[born]]))
        storages.append(storage)

    exchanges = _exchanges(graph, own, scaled(experts.row_bytes, 1, tensor_ranks))
    return replace(
        graph,
        kernels=tuple(kernels),
        storages=tuple(storages),
        gradients=gradients,
        parameters=round(graph.parameters * (1 - experts.weight_share * (1 - 1 / ranks))),
        collectives=tuple(sorted((*graph.collectives, *exchanges), key=lambda each: each.node)),
    )


def _exchanges(graph: Graph, own: list[int], size_bytes: Affine) -> list[Collective]:
    """Each pass through a layer sends the rows to their experts, and then brings the results back."""
    passes = defaultdict(list)
    for index in own:
        node = graph.nodes[index]
        if (kernel := graph.kernels[node.kernel]).experts:
            passes[_layer(node.module), kernel.phase, node.recomputed].append(index)
    ends = (node for nodes in passes.values() for node in (nodes[0] - 1, nodes[-1]))
    return [Collective("all_to_all", size_bytes, node, "expert") for node in ends]


def _with_fewer_experts(kernel: Kernel, count: int, ranks: int) -> Kernel:
    def cut(operands: tuple[Operand, ...], size_bytes: Affine) -> tuple[tuple[Operand, ...], Affine]:
        local = tuple(x._replace(shape=(count // ranks, *x.shape[1:])) if _is_stack(x, count) else x for x in operands)
        fewer = total(x.size_bytes for x in operands).fixed - total(x.size_bytes for x in local).fixed
        return local, size_bytes._replace(fixed=max(size_bytes.fixed - fewer, 0))

    (inputs, read_bytes), (outputs, written_bytes) = (
        cut(kernel.inputs, kernel.read_bytes),
        cut(kernel.outputs, kernel.written_bytes),
    )
    if (inputs, outputs) == (kernel.inputs, kernel.outputs):
        return kernel
    gemm = kernel.gemm
    if gemm and gemm.groups == Affine(count):  # an adapter's product for each expert
        gemm = gemm._replace(groups=Affine(count // ranks))
    return kernel._replace(
        inputs=inputs,
        outputs=outputs,
        read_bytes=read_bytes,
        written_bytes=written_bytes,
        flops=kernel.flops._replace(fixed=kernel.flops.fixed // ranks),
        gemm=gemm,
        launches=-(-kernel.launches // ranks),
        experts=kernel.experts and kernel.experts._replace(matrices=count // ranks),
    )


def _is_stack(x: Operand, count: int) -> bool:
    return x.batch_dim is None and len(x.shape) > 1 and x.shape[0] == count


def _stack(kernel: Kernel) -> Operand:
    return kernel.inputs[1]


def _layer(module: str) -> str:
    return module.partition(".base_layer")[0] + "."  # which peft adds
