"""Mixtures of experts under random routing."""

import math
from dataclasses import replace

from gpucast.graph.ir import Affine, Experts, Gemm, Graph, Kernel, Operand, total
from gpucast.graph.transforms.edit import Edit


def expected_experts(experts: int, per_token: int, tokens: int) -> float:
    """How many experts the tokens reach, if each picks `per_token` different ones at random."""
    return experts * (1 - (1 - min(per_token / experts, 1)) ** tokens)


def randomly_routed(kernel: Kernel, batch: int, tokens_per_sample: int = 1) -> Kernel:
    """A grouped matmul that reads only the experts that are expected to be reached. Any other kernel is unchanged."""
    if not (kernel.experts and kernel.gemm):
        return kernel
    matrices, matrix_bytes = kernel.experts
    per_token = max(kernel.gemm.m.at(1) // tokens_per_sample, 1)
    reached = expected_experts(matrices, per_token, batch * tokens_per_sample)
    unread_bytes = round((matrices - reached) * matrix_bytes)
    return kernel._replace(
        experts=Experts(round(reached), matrix_bytes),
        read_bytes=kernel.read_bytes._replace(fixed=kernel.read_bytes.fixed - unread_bytes),
        launches=min(kernel.launches, 1 + round(reached)),
    )


def with_whole_experts(graph: Graph, gpus: int) -> Graph:
    """One GPU's part of a graph of experts, where each of `gpus` holds some of them whole. Its batch is their rows'."""

    def own(kernel: Kernel) -> Kernel:
        if not kernel.experts:
            return kernel
        matrices, matrix_bytes = kernel.experts
        kept = -(-matrices // gpus)
        read_bytes = kernel.read_bytes._replace(fixed=kernel.read_bytes.fixed - (matrices - kept) * matrix_bytes)
        return kernel._replace(experts=Experts(kept, matrix_bytes), read_bytes=read_bytes)

    return replace(graph, kernels=tuple(map(own, graph.kernels)))


def fullest_share(tokens: float, per_token: int, gpus: int) -> float:
    """The tokens whose rows are as many as the fullest GPU gets, if each GPU holds experts of its own."""
    rows = tokens * per_token / gpus
    # The largest of that many binomial counts lies about the root of their logarithm in deviations above the mean.
    return min((rows + math.sqrt(rows * (1 - 1 / gpus) * math.log(gpus))) / per_token, tokens)


def with_routed_rows(graph: Graph, per_token: int) -> Graph:
    """For a graph of one token, where every expert multiplies that token: only the chosen `per_token` do.

    Some models in transformers multiply by all experts and zero the rest, which no serving engine does.
    """
    edit, blocks = Edit(graph), {}
    for node in graph.nodes:
        kernel = graph.kernels[node.kernel]
        if kernel.op == "aten.bmm" and kernel.inputs[1].batch_dim is None and node.module.endswith("experts"):
            blocks[node.module] = blocks[node.module.rpartition(".")[0]] = kernel.inputs[1].shape[0]
    if not blocks or not per_token:
        return graph
    shares = {}
    for index, node in enumerate(graph.nodes):
        inside = node.module.rpartition(".")[0]
        if experts := blocks.get(node.module) or (inside.endswith("experts") and blocks.get(inside)):
            kernel = edit.kernel(index)
            edit.replace(index, routed := _for_rows(kernel, experts, per_token))
            shares[index] = routed.written_bytes.at(1) / max(kernel.written_bytes.at(1), 1)
    edit.storages = [
        each._replace(size_bytes=each.size_bytes.times(shares.get(each.born, 1))) for each in graph.storages
    ]
    return edit.finish()


def _for_rows(kernel: Kernel, experts: int, rows: int) -> Kernel:
    def routed(x: Operand) -> Operand:
        if x.batch_dim is None or x.shape[0] != experts:
            return x
        return Operand((rows, math.prod(x.shape[1:])), 0, x.dtype, "contiguous")

    inputs, outputs = tuple(map(routed, kernel.inputs)), tuple(map(routed, kernel.outputs))
    if kernel.kind == "matmul":
        _, depth, width = inputs[1].shape
        kernel = kernel._replace(
            op="aten._grouped_mm",
            flops=Affine(0, 2 * rows * depth * width),
            gemm=Gemm(Affine(1), Affine(0, rows), Affine(width), Affine(depth)),
            experts=Experts(experts, inputs[1].size_bytes.fixed // experts),
        )
        inputs += (Operand((experts,), None, "int32", "contiguous"),)  # where each expert's rows end
    return kernel._replace(
        inputs=inputs,
        outputs=outputs,
        read_bytes=total(each.size_bytes for each in inputs),
        written_bytes=total(each.size_bytes for each in outputs),
    )
