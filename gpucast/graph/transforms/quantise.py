"""The frozen linear layers and experts of a graph, each in its narrow format."""

import itertools
import re
from collections import Counter
from functools import lru_cache

from gpucast.errors import GpucastError
from gpucast.graph.ir import Affine, Graph, Kernel, Operand, Storage, per_graph, total
from gpucast.graph.quantisation import Format, Method, Quantisation, Runtime, Scheme, chosen_quantisation, units_of
from gpucast.graph.transforms.dataflow import Dataflow, dataflow
from gpucast.graph.transforms.edit import Edit
from gpucast.graph.transforms.library_kernels import library_kernel
from gpucast.graph.transforms.linear_layers import Layer, Use, frozen_layers
from gpucast.graph.transforms.tensor import split_tensors, tensor_degrees
from gpucast.hardware.device import Device
from gpucast.workload import Workload

_DTYPES: dict[Format, str] = {
    "fp8": "float8_e4m3fn",
    "int8": "int8",
    "int4": "int4",
    "nf4": "int4",
    "fp4": "float4_e2m1fn_x2",
}
_SMALLEST_EXPERT_GROUP = (
    32  # vLLM halves the groups of AWQ's and GPTQ's experts down to this, until they suit the split
)
_UNQUANTISED = None, Runtime()

# A checkpoint keeps the paths that its modules had when it was saved, which transformers has since changed.
_DECODER = re.compile(r"(?:model\.)?(?:language_model\.)?(?:model\.)?(layers\..*)")
_DECODER_PREFIXES = ("model.", "language_model.model.", "model.language_model.")
_EXPERT_ENDINGS = {
    "up": (".gate_up_proj", ".0.gate_proj", ".0.up_proj", ".0.w1"),
    "down": (".down_proj", ".0.down_proj", ".0.w2"),
}


def step_quantisation(
    graph: Graph, workload: Workload, device: Device | None = None
) -> tuple[Quantisation | None, Runtime]:
    """The formats in which a step runs the whole model's `graph`, and what else decides their kernels."""
    trains, own = workload.mode == "train", graph.quantisation
    if not (own or workload.weights):
        return _UNQUANTISED
    # transformers widens 4-bit floats to train through them, and any weight that is itself trained is whole.
    if own and trains and (not workload.lora or "fp4" in own.formats):
        own = None
    return chosen_quantisation(own, workload.weights), Runtime(units_of(device), trains)


@per_graph
def quantised_layers(graph: Graph, quantisation: Quantisation, runtime: Runtime) -> list[tuple[Layer, Scheme]]:
    """Those of `frozen_layers` that have a narrow format, each with its scheme."""
    layers = frozen_layers(graph)
    if all(layer.is_head for layer in layers):
        raise GpucastError(
            "In training, narrow weights are for frozen linear layers, and this model has none. "
            "Give lora, the rank of adapters to train on the frozen model, or leave weights out."
            if graph.gradients
            else "Narrow weights are for linear layers before the head, and this model has none."
        )
    last_stacks = {layer.module: layer for layer in layers if layer.is_stack}
    found = []
    for layer in layers:
        part = "" if not layer.is_stack else "down" if last_stacks[layer.module] is layer else "up"
        scheme = _scheme_of(quantisation, layer.module, part, layer.is_head)
        if scheme and (not layer.is_stack or runtime.converts_stacks(scheme)):
            found.append((layer, scheme))
    return found


@per_graph
def schemes_in(graph: Graph, quantisation: Quantisation | None, runtime: Runtime) -> list[Scheme]:
    """The schemes that the graph's layers have, from that of the most weights down."""
    weights: Counter[Scheme] = Counter()
    for layer, scheme in quantised_layers(graph, quantisation, runtime) if quantisation else ():
        weights[scheme] += layer.weight.values.fixed
    return [scheme for scheme, _ in weights.most_common()]


def formats_text(schemes: list[Scheme], workload: Workload) -> str | None:
    """The formats as an answer names them, such as "fp4+fp8". None if no layer is narrow."""
    return (workload.weights or "+".join(dict.fromkeys(each.format for each in schemes))) if schemes else None


def check_groups(
    graph: Graph, quantisation: Quantisation, runtime: Runtime, ranks: int, cuts_experts: bool = True
) -> None:
    """Raise a `GpucastError` if tensor parallelism among `ranks` GPUs would part weights from their scale."""
    if fault := _cut_group(graph, quantisation, runtime, ranks, cuts_experts):
        suiting = [
            size for size in tensor_degrees(graph) if not _cut_group(graph, quantisation, runtime, size, cuts_experts)
        ]
        raise GpucastError(f"{fault} The tensor degrees that suit these weights are {', '.join(map(str, suiting))}.")


@per_graph
def _cut_group(
    graph: Graph, quantisation: Quantisation, runtime: Runtime, ranks: int, cuts_experts: bool
) -> str | None:
    share = split_tensors(graph, ranks)
    for layer, scheme in quantised_layers(graph, quantisation, runtime):
        if layer.is_stack and not cuts_experts:
            continue
        whole, own = (each.kernels[each.nodes[layer.uses[0].node].kernel].gemm for each in (graph, share))
        assert whole and own
        inputs = scheme.group_inputs
        if layer.is_stack and scheme.library in ("awq", "gptq"):
            inputs = min(inputs, _SMALLEST_EXPERT_GROUP)
        for before, after, group in ((whole.k, own.k, inputs), (whole.n, own.n, scheme.group_outputs)):
            if after != before and after.fixed % group:
                return (
                    f"{ranks:,} GPUs would each take {after.fixed:,} of the {before.fixed:,} columns of "
                    f"{layer.module}, which its quantised blocks of {group:,} do not divide."
                )
    return None


@per_graph
def quantise_weights(graph: Graph, quantisation: Quantisation, runtime: Runtime) -> Graph:
    """The graph with each of `quantised_layers` in its format. It has the same FLOPs.

    Args:
        graph: Of inference, or of training in which those layers are frozen.
        quantisation: Their formats.
        runtime: What decides the kernels that multiply by them.
    """
    flow, edit = dataflow(graph), Edit(graph)
    for layer, scheme in quantised_layers(graph, quantisation, runtime):
        share = _size_bytes(layer.weight, scheme.bits).fixed / layer.weight.size_bytes.fixed
        for number in layer.storages:
            storage = edit.storages[number]
            edit.storages[number] = storage._replace(size_bytes=storage.size_bytes.times(share))
        for use in layer.uses:
            _rewrite(edit, flow, use, scheme, runtime.method(scheme))
    return edit.finish()


@lru_cache(maxsize=8192)  # each graph of a model has the same layers
def _scheme_of(quantisation: Quantisation, module: str, expert_part: str, is_head: bool) -> Scheme | None:
    path = module.replace(".base_layer", "")  # which peft adds
    inner = _DECODER.fullmatch(path)
    paths = [prefix + inner[1] for prefix in _DECODER_PREFIXES] if inner else [path, path.removeprefix("model.")]
    if expert_part:
        endings = itertools.product(paths, (".mlp.", ".block_sparse_moe."), ("", *_EXPERT_ENDINGS[expert_part]))
        paths = [each.replace(".mlp.", block) + ending for each, block, ending in endings]
    return quantisation.scheme_of(paths, is_head)


def _rewrite(edit: Edit, flow: Dataflow, use: Use, scheme: Scheme, method: Method) -> None:
    if use.cast is not None:
        edit.remove(use.cast)
        if (number := flow.result_storage(use.cast)) is not None:
            edit.storages[number] = edit.storages[number]._replace(size_bytes=Affine(0))
    before, product = _kernels(flow.kernels[use.node], use.operand, scheme, method)
    producers = flow.nodes[use.node].producers
    if before:
        reads = producers if method == "narrow" else ()
        added = edit.insert(before, use.node, reads)
        edit.storages.append(Storage(before.written_bytes, "temporary", added, use.node))
        producers = (added, *(each for each in producers if each not in reads))
    edit.replace(use.node, product, producers)


@lru_cache(maxsize=1024)  # every block has the same few
def _kernels(product: Kernel, operand: int, scheme: Scheme, method: Method) -> tuple[Kernel | None, Kernel]:
    """The kernel that runs before the matmul, if any, and the matmul."""
    rows, weight = product.inputs[operand - 1], product.inputs[operand]
    if method == "dequantise":
        widen = library_kernel("fused.dequantise", "cast", product.phase, [weight], [weight])
        return _narrowed(widen, 0, scheme.format, scheme.bits), product
    product = _narrowed(product, operand, scheme.format, scheme.bits)
    if product.experts:
        matrix_bytes = _size_bytes(weight, scheme.bits).fixed // product.experts.matrices
        product = product._replace(experts=product.experts._replace(matrix_bytes=matrix_bytes))
    if method == "weight-only" or not (narrow := scheme.activations):
        return None, product
    bits = scheme.bits if narrow == "fp4" else 8
    cast = library_kernel("fused.quantise", "cast", product.phase, [rows], [rows._replace(dtype=_DTYPES[narrow])])
    op = product.op if len(weight.shape) > 2 else "aten._scaled_mm"
    # No int8 matmul was measured, so it is priced as 8-bit arithmetic, which the network knows from fp8.
    arithmetic = _DTYPES["fp8" if narrow == "int8" else narrow]
    product = _narrowed(product, operand - 1, narrow, bits)._replace(op=op, dtype=arithmetic)
    return cast._replace(written_bytes=_size_bytes(rows, bits)), product


def _narrowed(kernel: Kernel, operand: int, narrow: Format, bits: float) -> Kernel:
    """The kernel with one of its inputs in the narrow format."""
    wide = kernel.inputs[operand]
    return kernel._replace(
        inputs=(*kernel.inputs[:operand], wide._replace(dtype=_DTYPES[narrow]), *kernel.inputs[operand + 1 :]),
        read_bytes=total([kernel.read_bytes, wide.size_bytes.times(-1), _size_bytes(wide, bits)]),
    )


def _size_bytes(operand: Operand, bits: float) -> Affine:
    return operand.values.times(bits / 8)
