"""The linear layers and experts of a graph, and each frozen one with the storage of its weight."""

import re
from collections import Counter, defaultdict, deque
from typing import NamedTuple

from gpucast.graph.ir import Graph, Operand, per_graph
from gpucast.graph.transforms.dataflow import HEAVY, Dataflow, dataflow

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # of a block, in a module's path
_ADAPTER = re.compile(r"(?<![^.])lora_")  # peft's name for one, which marks it in inference too
_ROUTER_HOPS = 5  # from a router's logits, through its softmax and biases, to its choice


class Use(NamedTuple):
    """A matmul, forward or backward, that reads a weight."""

    node: int
    operand: int  # which of the kernel's inputs the weight is
    cast: int | None  # the node at which autocast has made a 16-bit copy of it


class Layer(NamedTuple):
    module: str
    weight: Operand  # as it is stored
    uses: list[Use]
    storages: list[int]  # several where one module has equal weights, and none where another layer has its own
    is_stack: bool = False  # the matrices of several experts are one parameter
    is_head: bool = False


@per_graph
def frozen_layers(graph: Graph) -> list[Layer]:
    """The head and those of the numbered blocks, or all if there are none. Never an expert router or an adapter."""
    flow = dataflow(graph)
    layers, unclaimed = _layers(flow), _frozen_weights(graph, flow)
    trained = {(gradient.parameter.rpartition(".")[0], gradient.size_bytes) for gradient in graph.gradients}
    layers = [layer for layer in layers if (layer.module, layer.weight.size_bytes.fixed) not in trained]
    for layer in layers:  # storages have no names, but are in the order of their first use
        equal = unclaimed[layer.weight.size_bytes.fixed]
        layer.storages.extend(equal.popleft() for use in layer.uses if equal and _is_first_pass(flow, use))
    has_blocks, head = any(_NUMBER.search(layer.module) for layer in layers), _head(flow, layers)
    layers = [
        layer
        for layer in layers
        if (_NUMBER.search(layer.module) or not has_blocks or layer is head) and not _stays_wide(flow, layer)
    ]
    # A layer without a storage of its size uses a slice of a larger one, as a loop over a stack of experts does.
    left = [size_bytes for size_bytes, numbers in unclaimed.items() if numbers]
    found = []
    for layer in layers:
        is_slice = not layer.storages and layer is not head and len(layer.weight.shape) == 2
        wholes = [size_bytes for size_bytes in left if is_slice and size_bytes % layer.weight.size_bytes.fixed == 0]
        layer.storages.extend(number for size_bytes in wholes for number in unclaimed.pop(size_bytes, ()))
        if layer.storages or wholes:
            found.append(layer._replace(is_stack=bool(wholes) or len(layer.weight.shape) > 2, is_head=layer is head))
    return found


def block_layers(graph: Graph) -> list[Layer]:
    """Those of the numbered blocks, frozen or not, and without their storages. Never a router or an adapter."""
    flow = dataflow(graph)
    return [layer for layer in _layers(flow) if _NUMBER.search(layer.module) and not _stays_wide(flow, layer)]


def _stays_wide(flow: Dataflow, layer: Layer) -> bool:
    return bool(_ADAPTER.search(layer.module)) or _routes(flow, layer.uses[0].node)


def _layers(flow: Dataflow) -> list[Layer]:
    found: dict[tuple[str, tuple[int, ...]], Layer] = {}
    for index, kernel in enumerate(flow.kernels):
        if kernel.kind != "matmul" or not (use := _use(flow, index)):
            continue
        module, weight = flow.nodes[index].module, kernel.inputs[use.operand]
        key = module, (*weight.shape[:-2], *sorted(weight.shape[-2:]))  # the backward pass reads it transposed
        if key in found:
            found[key].uses.append(use)
        elif kernel.phase == "forward":
            found[key] = Layer(module, weight if use.cast is None else flow.main_input(use.cast), [use], [])
    return list(found.values())


def _use(flow: Dataflow, index: int) -> Use | None:
    """None for a product of two activations, and for one that gives a weight's gradient."""
    kernel, producers = flow.kernels[index], flow.nodes[index].producers
    is_grouped = flow.ops[index] == "grouped_mm"
    operand = 1 if is_grouped else len(kernel.inputs) - 1
    weight = kernel.inputs[operand]
    if weight.batch_dim is not None or len(weight.shape) < 2 + is_grouped or not weight.values.fixed:
        return None
    if sum(not flow.constant[each] for each in producers) > 1 + is_grouped:  # the rows, and the experts' offsets
        return None
    casts = [
        each
        for each in producers
        if flow.ops[each] == "to_copy" and not flow.nodes[each].producers and flow.result(each).values == weight.values
    ]
    return Use(index, operand, casts[-1] if casts else None)


def _is_first_pass(flow: Dataflow, use: Use) -> bool:
    return flow.kernels[use.node].phase == "forward"


def _frozen_weights(graph: Graph, flow: Dataflow) -> dict[int, deque[int]]:
    """The numbers of their storages by size, without the tables of embeddings."""
    taken = Counter(gradient.size_bytes for gradient in graph.gradients)
    tables = {(flow.nodes[index].module, flow.kernels[index].inputs[0]) for index in flow.with_op("embedding")}
    taken |= Counter(table.size_bytes.fixed for _, table in tables)
    found: dict[int, deque[int]] = defaultdict(deque)
    for number, (size, role, _, _) in enumerate(graph.storages):
        if role == "weight":
            taken[size.fixed] -= 1
            if taken[size.fixed] < 0:
                found[size.fixed].append(number)
    return found


def _head(flow: Dataflow, layers: list[Layer]) -> Layer | None:
    """The layer that runs last, unless it is one of several that are alike."""
    calls = [(use.node, layer) for layer in layers for use in layer.uses if _is_first_pass(flow, use)]
    if not calls:
        return None
    _, last = max(calls, key=lambda call: call[0])
    path = _NUMBER.sub("", last.module)
    alike = sum(layer.weight == last.weight and _NUMBER.sub("", layer.module) == path for _, layer in calls)
    return last if alike == 1 else None


def _routes(flow: Dataflow, index: int) -> bool:
    """Whether the layer's result chooses experts."""
    reached, width = {index}, flow.result(index).shape[-1]
    for _ in range(_ROUTER_HOPS):
        reached = {
            reader
            for each in reached
            for reader in flow.forward_readers(each)
            if flow.kernels[reader].kind not in HEAVY and flow.main_input(reader).shape[-1:] == (width,)
        }
        if any(flow.ops[each] == "topk" for each in reached):
            return True
    return False
