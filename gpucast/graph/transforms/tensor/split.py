"""The graph that one of several ranks runs under tensor parallelism, with the tensors that it holds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from gpucast.graph.ir import Affine, Gradient, Graph, Kernel, Storage, per_graph
from gpucast.graph.transforms.tensor.cuts import Share, matrix_slots, rank_kernel, scaled
from gpucast.graph.transforms.tensor.flow import Flow, find_flow
from gpucast.graph.transforms.tensor.pairs import find_pairs

_TENSORS_PER_LAUNCH = 64  # of a multi-tensor kernel. A rank has as many tensors as the whole model


@per_graph
def split_tensors(graph: Graph, ranks: int, sequence_parallel: bool = False) -> Graph:
    """Return the graph of the fullest rank. It has the nodes of `graph`, under the same numbers.

    Args:
        graph: The whole model's graph, in training or in inference.
        ranks: The GPUs that share each matmul. Heads and widths that they do not divide are rounded up.
        sequence_parallel: Whether they also divide the norms and residuals by position.
    """
    if ranks == 1:
        return graph
    flow = find_flow(graph, sequence_parallel)
    whole = [graph.kernels[node.kernel] for node in graph.nodes]
    local, known = list(whole), dict[tuple[int, Share], Kernel]()
    for index, share in flow.shares.items():
        key = graph.nodes[index].kernel, share
        local[index] = known.get(key) or known.setdefault(key, rank_kernel(whole[index], share, ranks))

    gradients = tuple(
        Gradient(name, made_bytes(Affine(size_bytes), whole[node], local[node]).fixed, node)
        for name, size_bytes, node in graph.gradients
    )
    trained = sum(each.size_bytes for each in gradients), sum(each.size_bytes for each in graph.gradients) or 1
    for index, kernel in enumerate(whole):
        if kernel.phase == "optimizer":
            local[index] = update_kernel(kernel, *trained, len(gradients))
    storages, fewer_parameters = _storages(graph, flow, whole, local, trained, ranks)

    numbers: dict[Kernel, int] = {}
    number_of = {key: numbers.setdefault(kernel, len(numbers)) for key, kernel in {id(k): k for k in local}.items()}
    return replace(
        graph,
        kernels=tuple(numbers),
        nodes=tuple(
            node._replace(kernel=number_of[id(kernel)]) for node, kernel in zip(graph.nodes, local, strict=True)
        ),
        storages=tuple(storages),
        gradients=gradients,
        parameters=graph.parameters - fewer_parameters,
        collectives=tuple(flow.collectives),
    )


def update_kernel(kernel: Kernel, kept: int, of: int, tensors: int) -> Kernel:
    """Return an optimizer's kernel on a rank that keeps `kept / of` of the trained bytes, in so many tensors."""
    inputs, outputs = (
        tuple(x._replace(shape=(-(-x.shape[0] * kept // of),)) if len(x.shape) == 1 else x for x in operands)
        for operands in (kernel.inputs, kernel.outputs)
    )
    return kernel._replace(
        inputs=inputs,
        outputs=outputs,
        read_bytes=scaled(kernel.read_bytes, kept, of),
        written_bytes=scaled(kernel.written_bytes, kept, of),
        launches=min(max(-(-kernel.launches * kept // of), -(-tensors // _TENSORS_PER_LAUNCH)), kernel.launches),
    )


def made_bytes(size_bytes: Affine, whole: Kernel, local: Kernel) -> Affine:
    """Return a rank's bytes of a kernel's result. It shrinks as the output of its size does, or else the first."""
    if whole is local or not whole.outputs:
        return size_bytes
    slot = next((slot for slot, x in enumerate(whole.outputs) if x.size_bytes == size_bytes), 0)
    return scaled(size_bytes, math.prod(local.outputs[slot].shape), math.prod(whole.outputs[slot].shape) or 1)


def _storages(
    graph: Graph, flow: Flow, whole: list[Kernel], local: list[Kernel], trained: tuple[int, int], ranks: int
) -> tuple[list[Storage], int]:
    """Return the rank's storages, and how many of the model's parameters it does not hold."""
    # A storage has no name, so a weight goes by its size: as many of a size shrink as there are operands that did.
    shrunk: dict[Affine, list[tuple[Affine, int]]] = defaultdict(list)
    for index, slot in _resident_operands(graph, flow, whole):
        before, after = whole[index].inputs[slot], local[index].inputs[slot]
        if before != after:
            fewer = math.prod(before.shape) - math.prod(after.shape)
            shrunk[before.size_bytes].append((after.size_bytes, fewer))
    storages, fewer_parameters = list(flow.gathered), 0
    made: dict[tuple[Affine, int], Affine] = {}
    for size_bytes, role, born, dies in graph.storages:
        if role in ("weight", "input"):
            if shrunk.get(size_bytes):
                size_bytes, fewer = shrunk[size_bytes].pop()
                fewer_parameters += fewer * (role == "weight")
        elif role == "optimizer" or whole[born].phase == "optimizer":
            size_bytes = scaled(size_bytes, *trained)
        else:
            key = size_bytes, id(local[born])
            size_bytes = made.get(key) or made.setdefault(key, made_bytes(size_bytes, whole[born], local[born]))
            if born in flow.scattered:
                storages.append(Storage(size_bytes, "temporary", born, born))
                size_bytes = scaled(size_bytes, 1, ranks)
        storages.append(Storage(size_bytes, role, born, dies))
    return storages, fewer_parameters


def _resident_operands(graph: Graph, flow: Flow, kernels: list[Kernel]) -> Iterator[tuple[int, int]]:
    """Yield the node and slot of each operand that no node has made: the weights, and a key-value cache."""
    products = find_pairs(graph).products
    for index in flow.shares:
        kernel, producers = kernels[index], graph.nodes[index].producers
        if kernel.phase != "forward":
            continue
        made = [x.size_bytes for each in producers for x in kernels[each].outputs]
        if index in products:
            activation = matrix_slots(kernel)[0]
            slots = [slot for slot in range(len(kernel.inputs)) if slot != activation]
            made = [kernels[each].outputs[0].size_bytes for each in producers if _prepares_weight(graph, each)]
        elif not producers or kernel.op == "aten.embedding":
            slots = list(range(len(kernel.inputs)))
        else:
            holds_cache = kernel.kind in ("concat", "index", "attention")
            slots = [
                slot
                for slot, x in enumerate(kernel.inputs)
                if len(x.shape) == 1 or (holds_cache and len(x.shape) >= 4 and x.layout == "contiguous")
            ]
        yield from ((index, slot) for slot in slots if kernel.inputs[slot].size_bytes not in made)


def _prepares_weight(graph: Graph, index: int) -> bool:
    node = graph.nodes[index]
    return graph.kernels[node.kernel].kind in ("cast", "copy") and not any(
        graph.nodes[each].producers for each in node.producers
    )
