"""The graph that one of several ranks runs under context parallelism, where each has a share of every sequence."""

from dataclasses import replace
from typing import Any

from gpucast.graph.ir import Affine, Collective, Gemm, Graph, Kernel, Operand, per_graph, total
from gpucast.workload import ContextExchange

# Below this many tokens on each GPU, attention is too short to hide its exchanges, and other axes do better.
_LEAST_TOKENS = 4096


def context_degrees(graph: Graph, gpus: int) -> list[int]:
    """Return the degrees that are worth trying on so many GPUs: the powers of two that leave each a long share."""
    sizes = (2**power for power in range(gpus.bit_length()))
    return [size for size in sizes if size == 1 or (gpus % size == 0 and (graph.seq_len or 0) >= size * _LEAST_TOKENS)]


@per_graph
def split_context(graph: Graph, ranks: int, exchange: ContextExchange) -> Graph:
    """Return the graph of one rank, with the nodes of `graph`. All that grows with the batch has a share of its size.

    Args:
        graph: One that holds for any batch, takes tokens and runs fused attention.
        ranks: The GPUs that share each sequence. The positions are dealt out so that a causal mask leaves each as
            much work.
        exchange: Under "ring" a rank attends to each other rank's keys and values in turn. Under "all-to-all" it
            attends to the whole sequence, with a share of the heads.
    """
    assert graph.seq_len
    kernels = tuple(_rank_kernel(kernel, graph.seq_len, ranks, exchange) for kernel in graph.kernels)
    collectives = [each._replace(size_bytes=_share(each.size_bytes, ranks)) for each in graph.collectives]
    for index, node in enumerate(graph.nodes):
        if (kernel := graph.kernels[node.kernel]).kind == "attention":
            is_gradient = kernel.phase == "backward" and not node.recomputed
            exchanges = _exchanges(kernel, is_gradient, ranks, exchange)
            collectives += [Collective(operation, size, index, "context") for operation, size in exchanges]
    return replace(
        graph,
        kernels=kernels,
        storages=tuple(
            each._replace(size_bytes=_share(each.size_bytes, ranks)) if each.size_bytes.per_sample else each
            for each in graph.storages
        ),
        input_bytes=_share(graph.input_bytes, ranks),
        collectives=tuple(sorted(collectives, key=lambda each: each.node)),
    )


def _exchanges(kernel: Kernel, is_gradient: bool, ranks: int, exchange: ContextExchange) -> list[tuple[Any, Affine]]:
    query, key, value = kernel.inputs[is_gradient:][:3]  # a backward kernel first takes the result's gradient
    if exchange == "ring":
        size_bytes = total([key.size_bytes, value.size_bytes])
        return [("all_gather", size_bytes), *[("reduce_scatter", size_bytes)] * is_gradient]
    # With fewer heads of keys than ranks, several ranks need the same one. The result is as large as the queries.
    repeats = max(ranks / key.shape[1], 1)
    sizes = query.size_bytes, key.size_bytes.times(repeats), value.size_bytes.times(repeats), query.size_bytes
    return [("all_to_all", _share(size, ranks)) for size in sizes]


def _rank_kernel(kernel: Kernel, seq_len: int, ranks: int, exchange: ContextExchange) -> Kernel:
    local = kernel._replace(
        inputs=tuple(_rank_operand(x, seq_len, ranks) for x in kernel.inputs),
        outputs=tuple(_rank_operand(x, seq_len, ranks) for x in kernel.outputs),
        flops=_share(kernel.flops, ranks),
        read_bytes=_share(kernel.read_bytes, ranks),
        written_bytes=_share(kernel.written_bytes, ranks),
        gemm=kernel.gemm and Gemm(*(_share(size, ranks) for size in kernel.gemm)),
    )
    if not (kernel.kind == "attention" and kernel.gemm and exchange == "ring"):
        return local
    # A kernel runs for each block of keys that the queries can see, and reads those queries and their result anew.
    groups, queries, keys, width = kernel.gemm
    block = -(-queries.fixed // ranks)
    blocks = -(-keys.fixed // block)
    return local._replace(
        gemm=Gemm(groups.times(blocks), Affine(block), Affine(-(-keys.fixed // blocks)), width),
        read_bytes=local.read_bytes.times(blocks),
        written_bytes=local.written_bytes.times(blocks),
        launches=blocks,
    )


def _rank_operand(x: Operand, seq_len: int, ranks: int) -> Operand:
    if x.batch_dim is None:
        return x
    # The batch's own dimension holds the positions where the two are flattened. Labels may be shifted by one.
    dim = next((dim for dim in (x.batch_dim, *range(len(x.shape))) if x.shape[dim] >= seq_len - 1), None)
    return x if dim is None else x._replace(shape=(*x.shape[:dim], -(-x.shape[dim] // ranks), *x.shape[dim + 1 :]))


def _share(count: Affine, ranks: int) -> Affine:
    return Affine(count.fixed, -(-count.per_sample // ranks))
