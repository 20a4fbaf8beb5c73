"""What a serving engine fuses beyond `fused_kernels`, in the graph of one token."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpucast.graph.ir import Affine, Graph, Kernel, Kind, Node, Operand, total
from gpucast.graph.transforms.edit import Edit, readers
from gpucast.graph.transforms.library_kernels import library_kernel

_QUANTISE = "fused.quantise"
_OWN_KERNELS = ("matmul", "attention", "conv", "layer_norm")


def as_served(graph: Graph) -> Graph:
    """The kernels that an engine launches. The storages are left out, since they no longer match."""
    return _with_fused_glue(_with_merged_projections(_without_constants(replace(graph, storages=()))))


def _without_constants(graph: Graph) -> Graph:
    """Tables of positions and casts of weights are made once. An engine's experts are one launch on any GPU."""
    edit = Edit(graph)
    for index, node in enumerate(graph.nodes):
        kernel = graph.kernels[node.kernel]
        if not kernel.read_bytes.per_sample and not kernel.written_bytes.per_sample:
            edit.remove(index)
        elif kernel.experts:
            edit.replace(index, kernel._replace(launches=1))
    return edit.finish()


def _with_merged_projections(graph: Graph) -> Graph:
    """The linear layers of one module that read the same rows become one: queries, keys and values; gate and value."""
    edit, groups = Edit(graph), defaultdict(list)

    def cast_before(index: int) -> list[int]:
        return [each for each in graph.nodes[index].producers if edit.kernel(each).op == _QUANTISE]

    for index, node in enumerate(graph.nodes):
        kernel = graph.kernels[node.kernel]
        if kernel.kind == "matmul" and kernel.gemm and len(kernel.outputs[0].shape) == 2 and not kernel.experts:
            rows = graph.nodes[next(iter(cast_before(index)), index)].producers
            formats = tuple(each.dtype for each in kernel.inputs)
            groups[node.module.rpartition(".")[0], rows, kernel.op, formats, kernel.gemm.k].append(index)
    for (parent, *_), members in groups.items():
        if len(members) > 1:
            for cast in {cast for index in members[1:] for cast in cast_before(index)} - {*cast_before(members[0])}:
                edit.remove(cast)
            names = "+".join(graph.nodes[index].module.rpartition(".")[2] for index in members)
            edit.merge(members, _side_by_side([edit.kernel(index) for index in members]), members[0])
            edit.nodes[members[0]] = edit.nodes[members[0]]._replace(
                module=f"{parent}.{names}", producers=graph.nodes[members[0]].producers
            )
    return edit.finish()


def _side_by_side(products: list[Kernel]) -> Kernel:
    first = products[0]
    assert first.gemm
    width = sum(each.outputs[0].shape[-1] for each in products)

    def widened(x: Operand) -> Operand:
        return x._replace(shape=(*x.shape[:-1], width))

    return first._replace(
        inputs=tuple(widened(x) if x.batch_dim is None else x for x in first.inputs),
        outputs=(widened(first.outputs[0]),),
        flops=total(each.flops for each in products),
        read_bytes=Affine(sum(each.read_bytes.fixed for each in products), first.read_bytes.per_sample),
        written_bytes=total(each.written_bytes for each in products),
        gemm=first.gemm._replace(n=Affine(width)),
    )


def _with_fused_glue(graph: Graph) -> Graph:
    """Whatever lies between two products or norms is one kernel, as engines write by hand or have compiled."""
    edit, read_by = Edit(graph), readers(graph)
    for run in _runs(graph):
        kernels = [edit.kernel(index) for index in run]
        if all(kernel.kind in ("copy", "concat") for kernel in kernels):  # its producers write in place
            for index in run:
                edit.remove(index)
        elif len(run) > 1:
            sources = sorted({each for index in run for each in graph.nodes[index].producers} - {*run})
            results = [index for index in run if not {*run}.issuperset(read_by[index])] or run[-1:]
            inputs, outputs = ([edit.kernel(index).outputs[0] for index in each] for each in (sources, results))
            op, kind = _glue_name(kernels)
            if kind == "sort":  # the experts' kernel gathers its own rows
                inputs, outputs = inputs[-1:], [x for x in outputs if x.shape[-1] < inputs[-1].shape[-1]] or inputs[-1:]
            edit.merge(run, library_kernel(op, kind, "forward", inputs or outputs, outputs), run[-1])
    return edit.finish()


def _runs(graph: Graph) -> Iterator[list[int]]:
    run: list[int] = []
    for index, node in enumerate(graph.nodes):
        kernel = graph.kernels[node.kernel]
        if kernel.kind in _OWN_KERNELS or kernel.op in (_QUANTISE, "aten.embedding"):
            yield run
            run = []
        else:
            run.append(index)
    yield run


def _glue_name(kernels: list[Kernel]) -> tuple[str, Kind]:
    """That of the timed kernel which it is most like."""
    kinds, ops = {kernel.kind for kernel in kernels}, {kernel.op for kernel in kernels}
    if "sort" in kinds:
        return "fused.route", "sort"
    if "reduce" in kinds:
        return "fused.weighted_sum", "reduce"
    return "fused.rotary" if "fused.rotary" in ops or "concat" in kinds else "fused.silu_mul", "elementwise"


def chain(kernels: tuple[Kernel, ...], calls: Iterable[tuple[str, int]]) -> Graph:
    """A graph of `calls`, each a module and a kernel's number. Each reads the one before it in its module."""
    nodes: list[Node] = []
    for module, number in calls:
        follows = bool(nodes) and nodes[-1].module == module
        nodes.append(Node(number, module, (len(nodes) - 1,) * follows, 0))
    return Graph(kernels=kernels, nodes=tuple(nodes), storages=(), gradients=(), parameters=0, input_bytes=Affine(0))


def sampling(vocabulary: int, dtype: str, greedy: bool) -> Graph:
    """From each request's logits to its token. A sample is the largest probability over exponential noise."""
    logits = Operand((1, vocabulary), 0, dtype, "contiguous")
    wide, token = logits._replace(dtype="float32"), Operand((1,), 0, "int64", "contiguous")
    steps: list[tuple[str, Kind, list[Operand], Operand]] = [("aten._to_copy", "cast", [logits], wide)]
    if not greedy:
        steps += [
            ("aten._softmax", "softmax", [wide], wide),
            ("aten.exponential_", "random", [wide], wide),
            ("aten.div_", "elementwise", [wide, wide], wide),
        ]
    steps.append(("aten.argmax", "reduce", [wide], token))
    kernels = tuple(library_kernel(op, kind, "forward", inputs, [result]) for op, kind, inputs, result in steps)
    return chain(kernels, (("sampling", number) for number in range(len(kernels))))


def only(graph: Graph, kept: Iterable[int]) -> Graph:
    """The graph of these nodes alone."""
    place = {index: number for number, index in enumerate(kept)}
    numbers: dict[int, int] = {}
    nodes = tuple(
        node._replace(
            kernel=numbers.setdefault(node.kernel, len(numbers)),
            producers=tuple(place[each] for each in node.producers if each in place),
        )
        for node in map(graph.nodes.__getitem__, place)
    )
    return replace(
        graph,
        kernels=tuple(graph.kernels[number] for number in numbers),
        nodes=nodes,
        storages=(),
        collectives=tuple(each._replace(node=place[each.node]) for each in graph.collectives if each.node in place),
    )


def joined(graphs: Sequence[Graph]) -> Graph:
    """One graph of these, one after the other."""
    kernels: list[Kernel] = []
    nodes: list[Node] = []
    for graph in graphs:
        first = len(nodes)
        nodes += [
            node._replace(kernel=node.kernel + len(kernels), producers=tuple(first + each for each in node.producers))
            for node in graph.nodes
        ]
        kernels += graph.kernels
    return replace(graphs[0], kernels=tuple(kernels), nodes=tuple(nodes), storages=())
