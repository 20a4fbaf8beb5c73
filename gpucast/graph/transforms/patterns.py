"""What libraries such as Liger and Megatron run as one kernel, found from the dataflow and the shapes alone.

Each function yields the regions of one pattern, from the last to the first, so that a checkpoint's second forward pass
takes the backward nodes before the first pass can.
"""

import math
from collections.abc import Iterator

from gpucast.graph.ir import Kernel, Operand, Phase
from gpucast.graph.transforms.dataflow import HEAVY, Dataflow, extent
from gpucast.graph.transforms.library_kernels import as_rows, library_kernel
from gpucast.graph.transforms.regions import INPUT, POINTWISE, Region, Search

_ACTIVATIONS = ("silu", "gelu", "relu", "tanh", "sigmoid", "erf", "mish", "softplus", "elu", "leaky_relu")
_ROOTS = ("rsqrt", "sqrt", "pow")
_ARITHMETIC = ("mul", "add", "sub", "div", "pow", "square", "to_copy")


def losses(search: Search) -> Iterator[Region]:
    """Cross-entropy on the result of a matmul, which then makes its logits in chunks and never keeps them."""
    flow = search.flow
    for loss in reversed(flow.with_op("nll_loss_forward")):
        chain, head = search.chain_before(loss, POINTWISE | {"softmax", "copy"})
        softmax = [each for each in chain if flow.ops[each] == "log_softmax"]
        if not softmax or head == INPUT:
            continue
        logits = flow.main_input(softmax[0])._replace(dtype=flow.result(head).dtype)
        per_row = as_rows(logits, 1)._replace(dtype="float32")
        is_whole = flow.kernels[head].kind != "matmul" or flow.only_reader(head) is None
        yield Region(
            members={loss, *chain},
            kernel=library_kernel("fused.cross_entropy", "softmax", flow.kernels[loss].phase, [logits], [per_row]),
            gradient_kernel=library_kernel("fused.cross_entropy_backward", "softmax", "backward", [logits], [logits]),
            saved=(head,),
            chunked=None if is_whole else head,
        )


def softmaxes(search: Search) -> Iterator[Region]:
    """Explicit attention's scaling, mask and softmax, in the dtype of the scores."""
    flow = search.flow
    for softmax in reversed(flow.with_op("softmax", "safe_softmax")):
        chain, product = search.chain_before(softmax)
        members = {softmax, *chain, *search.casts_after(softmax)}
        if product == INPUT or flow.ops[product] not in ("bmm", "baddbmm") or len(members) == 1:
            continue
        weights = flow.result(max(members))
        scores = weights._replace(dtype=flow.result(product).dtype)
        yield Region(
            members=members,
            kernel=library_kernel("aten._softmax", "softmax", flow.kernels[softmax].phase, [scores], [weights]),
            gradient_kernel=library_kernel(
                "aten._softmax_backward_data", "softmax", "backward", [weights, weights], [scores]
            ),
            saved=(max(members),),
        )


def norms(search: Search) -> Iterator[Region]:
    """RMS and layer norms that are written out. In inference an RMS norm also adds the residual before it."""
    flow = search.flow
    for statistic in reversed(flow.with_op("mean", "sum", "var", "var_mean", "std", "linalg_vector_norm")):
        scaling = _scaled_by(search, statistic) if search.free[statistic] else None
        found = None if scaling is None else search.converge(scaling)
        if scaling is None or found is None:
            continue
        members, source = found
        is_centred = any(flow.ops[each] == "sub" for each in members)
        x = flow.main_input(statistic)._replace(dtype=flow.main_input(min(members)).dtype)
        if search.only_feeds(source, members, "to_copy"):
            members.add(source)
            x, source = x._replace(dtype=flow.main_input(source).dtype), search.sources(source)[0]
        members.update(_affine_after(search, max(members)))
        y, phase = flow.result(max(members)), flow.kernels[statistic].phase
        weights = [Operand(x.shape[-1:], None, x.dtype, "contiguous")] * (1 + is_centred)
        if not (flow.trains or is_centred) and _is_residual(search, source):
            x, y = as_rows(x, x.shape[-1]), as_rows(y, y.shape[-1])
            kernel = library_kernel("fused.add_rms_norm", "layer_norm", phase, [x, x, *weights], [x, y])
            yield Region(members | {source}, kernel)
            continue
        op = "aten.native_layer_norm" if is_centred else "aten._fused_rms_norm"
        statistics = [flow.result(statistic)._replace(dtype="float32")] * len(weights)
        yield Region(
            members=members,
            kernel=library_kernel(op, "layer_norm", phase, [x, *weights], [y, *statistics]),
            gradient_kernel=library_kernel(
                f"{op}_backward", "layer_norm", "backward", [y, x, *statistics, *weights], [x, *weights]
            ),
            saved=() if source == INPUT else (source,),
            statistics=tuple(statistics),
        )


def _scaled_by(search: Search, statistic: int) -> list[int] | None:
    """The nodes from a reduction of each row to the one that scales the rows by its root, if there is one."""
    flow, path = search.flow, [statistic]
    x, row = flow.main_input(statistic), flow.result(statistic)
    if not x.shape or x.shape[-1] == 1 or row.shape != (*x.shape[:-1], 1):
        return None
    while extent(flow.result(path[-1])) == extent(row):
        # Of the mean and the variance that `var_mean` gives, follow the variance.
        following = [each for each in flow.forward_readers(path[-1]) if flow.ops[each] != "sub"]
        if len(following) != 1 or not search.is_pointwise(following[0]):
            return None
        path += following
    has_root = flow.ops[statistic] in ("std", "linalg_vector_norm") or any(flow.ops[i] in _ROOTS for i in path[:-1])
    return (
        path if has_root and flow.ops[path[-1]] in ("mul", "div") and flow.result(path[-1]).shape == x.shape else None
    )


def _affine_after(search: Search, last: int) -> set[int]:
    """The casts, the weight and the bias that end a norm, with whatever prepares those two."""
    flow, module = search.flow, search.flow.nodes[last].module
    found: set[int] = set()

    def is_own(index: int) -> bool:
        return search.is_pointwise(index) and flow.nodes[index].module == module

    while (reader := flow.only_reader(last)) is not None and is_own(reader):
        others = sorted(flow.kernels[reader].inputs, key=extent)[:-1]
        is_weight = [each.batch_dim is None and extent(each) < extent(flow.result(reader)) for each in others]
        if flow.ops[reader] not in ("mul", "add", "to_copy") or not all(is_weight) or len(flow.sources(reader)) > 1:
            break
        waiting = [reader]
        while waiting:
            found.add(index := waiting.pop())
            waiting += [i for i in flow.nodes[index].producers if i != last and is_own(i) and flow.only_reader(i)]
        last = reader
    return found


def _is_residual(search: Search, index: int) -> bool:
    inputs = search.flow.kernels[index].inputs
    is_sum = search.is_pointwise(index) and search.flow.ops[index] == "add" and len(inputs) == 2
    return is_sum and extent(inputs[0]) == extent(inputs[1])


def rotaries(search: Search) -> Iterator[Region]:
    """Rotary embedding, of the queries and the keys together. It saves nothing, so its backward pass is found apart."""
    flow = search.flow
    products = {index for index, op in enumerate(flow.ops) if op == "mul" and _turns(search, index)}
    parts = [
        _rotation(search, [index])
        for index in flow.with_op("add", "sub", "mul")
        if (len(flow.sources(index)) == 2 and products.issuperset(flow.sources(index)))
        or (index in products and flow.result(index).dtype.startswith("complex"))
    ]
    runs: list[set[int]] = []
    for part in sorted(filter(None, parts), key=min):
        if runs and min(part) <= max(runs[-1]) + 1:
            runs[-1] |= part
        else:
            runs.append(part)

    def shapes(index: int) -> tuple:
        return flow.nodes[index].module, *sorted(each.shape for each in flow.kernels[index].inputs)

    known = {shapes(index) for run in runs for index in run & products}
    gradients: list[set[int]] = []
    for index in sorted(each for each in products if not flow.forward[each] and shapes(each) in known):
        if not gradients or any(kernel.kind in HEAVY for kernel in flow.kernels[max(gradients[-1]) : index]):
            gradients.append(set())
        gradients[-1].add(index)
    for run in runs:
        yield Region(run, _rotary_kernel(flow, run, products, flow.kernels[min(run)].phase))
    for seeds in gradients:
        run = search.grow_gradient(seeds, set(), {flow.nodes[each].module for each in seeds})
        yield Region(run, _rotary_kernel(flow, run, products, "backward"))


def _turns(search: Search, index: int) -> bool:
    """Whether a product is of a layer's result and a table that has a value for each position and channel."""
    flow = search.flow
    inputs, producers = flow.kernels[index].inputs, flow.nodes[index].producers
    if not search.free[index] or len(inputs) != 2 or sum(not flow.constant[each] for each in producers) != 1:
        return False
    table = min(inputs, key=extent)
    is_squared = len(producers) == 1 and inputs[0].shape == inputs[1].shape
    return len(table.shape) > 1 and math.prod(table.shape[-2:]) > 1 and not is_squared


def _rotation(search: Search, members: list[int]) -> set[int]:
    """From one sum of two products to all that turns the queries, or the keys. Empty if they have two sources."""
    flow, last = search.flow, members[-1]
    reader = flow.only_reader(last)
    if reader is not None and search.free[reader] and flow.kernels[reader].kind == "concat":
        joins_channels = sum(x.shape[-1] for x in flow.kernels[reader].inputs) == flow.result(reader).shape[-1]
        if joins_channels and (longer := _rotation(search, [*members, reader])):
            return longer
    if not (found := search.converge(members)):
        return set()
    nodes, source = found
    if search.only_feeds(source, nodes, "to_copy"):
        nodes.add(source)
    return nodes.union(search.casts_after(last))


def _rotary_kernel(flow: Dataflow, members: set[int], products: set[int], phase: Phase) -> Kernel:
    """Each value is multiplied by a cosine and by a sine, or as half of one complex number."""
    turned = [flow.result(each) for each in members & products]
    values = sum(math.prod(x.shape) * (2 if x.dtype.startswith("complex") else 0.5) for x in turned)
    table = min(flow.kernels[min(members & products)].inputs, key=extent)
    rows = math.gcd(math.prod(table.shape[:-1]), int(values))
    x = as_rows(turned[0], int(values) // rows, rows)._replace(dtype=flow.result(max(members)).dtype)
    x = x._replace(dtype="float32") if x.dtype.startswith("complex") else x
    return library_kernel("fused.rotary", "elementwise", phase, [x], [x])


def activations(search: Search) -> Iterator[Region]:
    """An activation with its bias and its gate, and one that is written out, as GELU's approximation often is."""
    flow = search.flow
    for seed in reversed(flow.with_op(*_ACTIVATIONS)):
        if not search.free[seed]:
            continue
        members, last, gate = {seed}, seed, None
        while gate is None and (reader := flow.only_reader(last)) is not None and _continues(search, reader):
            if found := search.converge(members | {reader}):
                members = found[0]
            elif flow.ops[reader] == "mul":
                gate = reader
            else:
                break
            last = reader
        source = (search.converge(members) or (members, INPUT))[1]
        if search.only_feeds(source, members, "add"):  # the bias
            members.add(source)
        members.add(last)
        if len(members) == 1:
            continue
        inputs = tuple(each for each in flow.outside_producers(members) if not flow.constant[each])
        y = flow.result(last)
        is_gated = gate is not None or any(extent(flow.result(each)) > extent(y) for each in inputs)
        x, y = as_rows(flow.main_input(min(members)), y.shape[-1] * (1 + is_gated)), as_rows(y, y.shape[-1])
        op = "fused.silu_mul" if is_gated else "aten.gelu"
        yield Region(
            members=members,
            kernel=library_kernel(op, "elementwise", flow.kernels[seed].phase, [x], [y]),
            gradient_kernel=library_kernel(f"{op}_backward", "elementwise", "backward", [y, x], [x]),
            saved=inputs,
        )


def _continues(search: Search, index: int) -> bool:
    flow, result = search.flow, search.flow.result(index)
    if not (search.is_pointwise(index) and flow.ops[index] in _ARITHMETIC and result.shape):
        return False
    return all(extent(each) == extent(result) for each in flow.kernels[index].inputs)


PATTERNS = (losses, softmaxes, norms, rotaries, activations)  # an earlier one has the first choice of nodes
