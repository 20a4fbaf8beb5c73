"""`mixed-fp8`: the blocks' linear layers multiply 8-bit floats, as in TransformerEngine and torchao."""

from functools import lru_cache

from gpucast.errors import GpucastError
from gpucast.graph.ir import Graph, Kernel, Operand, Storage, per_graph, total
from gpucast.graph.transforms.edit import Edit
from gpucast.graph.transforms.library_kernels import library_kernel
from gpucast.graph.transforms.linear_layers import block_layers

_FP8 = "float8_e4m3fn"
_PRODUCTS = ("aten.mm", "aten.addmm", "aten._grouped_mm")


@per_graph
def fp8_linears(graph: Graph, fused: bool) -> Graph:
    """Return the graph with all three products of each such layer in FP8, and the casts that feed them.

    It has the same FLOPs. The weights and what is saved for the backward pass stay in 16 bits.

    Args:
        graph: One in 16 bits.
        fused: Whether the forward pass needs no casts of its own. In TransformerEngine the norm or the activation
            before a layer writes 8 bits, and a weight is cast once for all the passes of a step.
    """
    if not (layers := block_layers(graph)):
        raise GpucastError("mixed-fp8 is for the linear layers of a model's blocks, and this model has none.")
    edit, modules = Edit(graph), {layer.module for layer in layers}
    weight_slots = {use.node: use.operand for layer in layers for use in layer.uses}
    for index, node in enumerate(graph.nodes):
        if node.module not in modules or (kernel := graph.kernels[node.kernel]).op not in _PRODUCTS:
            continue
        # The product that gives a weight's gradient reads what was cast for the other two.
        is_forward, reads = kernel.phase == "forward" or node.recomputed, node.producers
        if index in weight_slots and not (fused and is_forward):
            cast = _cast(kernel, weight_slots[index], with_weight=is_forward)
            reads = (edit.insert(cast, index, reads),)
            edit.storages.append(Storage(cast.written_bytes, "temporary", reads[0], index))
        edit.replace(index, _product(kernel), reads)
    return edit.finish()


@lru_cache(maxsize=1024)  # every block has the same few
def _cast(product: Kernel, weight_slot: int, with_weight: bool) -> Kernel:
    """FP8 matmuls take one layout only, so training writes each operand twice: as it is, and transposed."""
    wide = product.inputs[weight_slot - 1 : weight_slot + with_weight]
    return library_kernel("fused.quantise", "cast", product.phase, wide, [*map(_narrow, wide)] * 2)


@lru_cache(maxsize=1024)
def _product(kernel: Kernel) -> Kernel:
    inputs = tuple(_narrow(x) if len(x.shape) > 1 else x for x in kernel.inputs)
    saved = [*(x.size_bytes for x in inputs), *(x.size_bytes.times(-1) for x in kernel.inputs)]
    return kernel._replace(
        op=kernel.op if "grouped" in kernel.op else "aten._scaled_mm",
        dtype=_FP8,
        inputs=inputs,
        read_bytes=total([kernel.read_bytes, *saved]),
        experts=kernel.experts and kernel.experts._replace(matrix_bytes=kernel.experts.matrix_bytes // 2),
    )


def _narrow(x: Operand) -> Operand:
    return x._replace(dtype=_FP8)
