"""How each node of a step is divided, given the split products, and what the ranks must then exchange."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from gpucast.graph.ir import Affine, Collective, Graph, Kernel, Storage, per_graph
from gpucast.graph.transforms.edit import readers
from gpucast.graph.transforms.tensor.cuts import Cut, Dims, GemmAxis, Share, divided_dims, matrix_slots
from gpucast.graph.transforms.tensor.pairs import Split, features, find_pairs

_SEQUENCE = Cut("sequence")
_BY_TOKEN = ("elementwise", "cast", "copy", "random", "layer_norm", "reduce", "softmax", "concat")
# A sum over the ranks gives the same before and after one of these.
_LINEAR_KINDS = ("cast", "copy", "index")
_LINEAR_OPS = ("aten.add", "aten.add_", "aten.mul", "aten.mul_", "aten.sum")
_FORWARD, _RECOMPUTED, _GRADIENT, _OPTIMIZER = range(4)


class Flow(NamedTuple):
    shares: dict[int, Share]  # by node; the others stay whole
    collectives: list[Collective]
    scattered: set[int]  # nodes whose whole result is kept only until it has been reduced and scattered
    gathered: list[Storage]  # whole copies of divided tensors


class _Product(NamedTuple):
    """A forward product, or one of its two gradients."""

    split: Split | None
    tokens: GemmAxis
    inputs: GemmAxis  # the axis of the forward product's input features
    outputs: GemmAxis


@per_graph
def find_flow(graph: Graph, sequence_parallel: bool) -> Flow:
    """Return how each node is divided, which is the same for any number of ranks."""
    flow = _Flow(graph)
    flow.divide_features()
    flow.reduce(sequence_parallel)
    if sequence_parallel:
        flow.divide_sequence()
    flow.divide_sources()
    return Flow(flow.shares, sorted(flow.collectives, key=lambda each: each.node), flow.scattered, flow.gathered)


class _Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes, self.pairs = graph, graph.nodes, find_pairs(graph)
        self.kernels = [graph.kernels[node.kernel] for node in graph.nodes]
        passes = {"forward": _FORWARD, "backward": _GRADIENT, "optimizer": _OPTIMIZER}
        self.passes = [
            _RECOMPUTED if node.recomputed else passes[kernel.phase]
            for node, kernel in zip(self.nodes, self.kernels, strict=True)
        ]
        self.trains = _GRADIENT in self.passes
        self.shares: dict[int, Share] = {}
        self.collectives: list[Collective] = []
        self.scattered: set[int] = set()
        self.gathered: list[Storage] = []
        self._results: dict[int, Cut] = {}  # of the nodes whose result is divided
        self._products: dict[int, _Product] = {}
        self._partial: list[int] = []  # nodes that leave each rank with a part of a sum
        self._summing: set[int] = set()  # nodes that work on such parts
        self._dims: dict[tuple[int, Share], Dims] = {}
        self._in_module: dict[str, list[int]] = defaultdict(list)
        for index in self.pairs.products:
            self._in_module[self.nodes[index].module].append(index)

    def divide_features(self) -> None:
        """A node that reads a divided tensor is divided too, until a product that is split by rows."""
        in_module: dict[str, set[str]] = defaultdict(set)
        for index, (node, kernel) in enumerate(zip(self.nodes, self.kernels, strict=True)):
            if kernel.gemm and (product := self._product(index)):
                self._products[index] = product
                self._split_product(index, product)
            elif kernel.op.startswith("aten.embedding") and self._is_vocabulary(kernel):
                self._split_table(index)
            elif cut := next((self._results[each] for each in node.producers if each in self._results), None):
                was_divided = cut.along in in_module[node.module]
                if self.passes[index] == _FORWARD or was_divided:  # or else a gradient could divide the residuals
                    self._divide(index, cut)
            if self.passes[index] == _FORWARD and index in self.shares:
                in_module[node.module].add(self.shares[index].cut.along)

    def _product(self, index: int) -> _Product | None:
        if self.passes[index] == _FORWARD:
            return _Product(self.pairs.products[index], "m", "k", "n") if index in self.pairs.products else None
        own_pass = [each for each in self.nodes[index].producers if self.passes[each] == self.passes[index]]
        reads_divided = any(each in self._results for each in own_pass)
        expected = "rows" if self.passes[index] == _RECOMPUTED else "columns"
        found = [
            _Product(self.pairs.products[forward], *axes)
            for forward in self._in_module.get(self.nodes[index].module, ())
            if (axes := _axes(self.kernels[index], self.kernels[forward], self.passes[index] == _RECOMPUTED))
        ]
        # One module may hold both products of a pair, with the same two sizes.
        found.sort(
            key=lambda each: ((each.split is not None and each.split.by == expected) != reads_divided, not each.split)
        )
        return found[0] if found else None

    def _split_product(self, index: int, product: _Product) -> None:
        if not product.split:
            return
        by, cut = product.split
        axis = product.outputs if by == "columns" else product.inputs
        self.shares[index] = Share(cut, axis)
        if axis == "k":
            self._partial.append(index)
        elif cut.along == "vocabulary" and not self.trains:
            self.collectives.append(Collective("all_gather", self.kernels[index].outputs[0].size_bytes, index))
            self.gathered.append(
                Storage(self.kernels[index].outputs[0].size_bytes, "activation", index, len(self.nodes) - 1)
            )
        elif product.tokens == "k":  # a weight's gradient, of whose two sides only one is divided
            self._results[index] = self._of_one_width(index, len(self.kernels[index].inputs))
        else:
            self._results[index] = cut

    def _is_vocabulary(self, kernel: Kernel) -> bool:
        table = kernel.inputs[0] if kernel.op == "aten.embedding" else kernel.outputs[0]
        known = kernel.op in ("aten.embedding", "aten.embedding_dense_backward")
        return known and self.pairs.vocabulary is not None and table.shape[0] in self.pairs.vocabulary.widths

    def _split_table(self, index: int) -> None:
        """Each rank looks up the tokens that are in its rows, and writes zeros for the others."""
        assert self.pairs.vocabulary
        self.shares[index] = Share(self.pairs.vocabulary)
        if self.kernels[index].op == "aten.embedding":
            self._partial.append(index)
        else:
            self._results[index] = self.pairs.vocabulary

    def _divide(self, index: int, cut: Cut) -> None:
        kernel, self.shares[index] = self.kernels[index], Share(cut)
        dims = self._dims_of(index)
        if any(dim is not None for dim in dims[len(kernel.inputs) :]):
            self._results[index] = cut
        elif cut != _SEQUENCE and kernel.outputs and (kernel.phase == "forward" or self._own_readers(index)):
            self.collectives.append(Collective("all_reduce", kernel.outputs[0].size_bytes, index))
        if kernel.kind in ("softmax", "layer_norm") and dims[0] == len(kernel.inputs[0].shape) - 1:
            # The rows are divided, so the ranks combine a statistic of each: a softmax's maximum and then its sum.
            x = kernel.inputs[0]
            statistic = Collective("all_reduce", x._replace(shape=x.shape[:-1], dtype="float32").size_bytes, index)
            self.collectives += [statistic] * (1 if kernel.kind == "layer_norm" else 2 * ("backward" not in kernel.op))

    def reduce(self, scatter: bool) -> None:
        """Partial sums that are added up, as the gradients from queries, keys and values are, share an exchange."""
        paths = {start: self._linear_path(start) for start in self._partial}
        visits = Counter(index for path in paths.values() for index in path)
        ends: dict[int, int] = {}
        for start, path in paths.items():
            last = 0
            for step in range(1, len(path)):
                merges = visits[path[step]] > visits[path[step - 1]]
                # Each token's experts are added up first.
                shrinks = self.kernels[start].experts and self._elements(path[step]) < self._elements(path[step - 1])
                last = step if merges or shrinks else last
            ends[path[last]] = start
            self._summing.update(path[: last + 1])
        for end, start in ends.items():
            result = self.kernels[end].outputs[0]._replace(dtype=self.kernels[start].outputs[0].dtype)
            if scatter and not self.kernels[start].conv:
                self._results[end] = _SEQUENCE
                self.scattered.add(end)
            operation = "reduce_scatter" if end in self.scattered else "all_reduce"
            self.collectives.append(Collective(operation, result.size_bytes, end))  # type: ignore[arg-type]

    def _linear_path(self, start: int) -> list[int]:
        path = [start]
        while len(after := self._own_readers(path[-1])) == 1 and after[0] not in self.shares:
            kernel = self.kernels[after[0]]
            if not (kernel.outputs and (kernel.kind in _LINEAR_KINDS or kernel.op in _LINEAR_OPS)):
                break
            path += after
        return path

    def divide_sequence(self) -> None:
        """Between the pairs, each rank takes a share of the tokens. Whatever needs them all gathers them."""
        copies: dict[tuple[int, int], int] = {}  # the place in `gathered` of each source's copy, in each pass
        for index, (node, kernel) in enumerate(zip(self.nodes, self.kernels, strict=True)):
            sources = [each for each in node.producers if self._results.get(each) == _SEQUENCE]
            if not sources or (index in self._summing and index not in self.shares):
                continue
            product = self._products.get(index)
            if index not in self.shares and product and not (kernel.conv or kernel.experts):
                self.shares[index] = Share(_SEQUENCE, product.tokens)
                if product.tokens == "m":
                    self._results[index] = _SEQUENCE
            elif index not in self.shares and kernel.kind in _BY_TOKEN and not self._has_all_tokens(index, copies):
                self._divide(index, _SEQUENCE)
            else:
                for source in sources:
                    self._gather(source, index, copies)

    def _has_all_tokens(self, index: int, copies: dict[tuple[int, int], int]) -> bool:
        """The backward pass of a layer of experts needs this, since it weighs the partial results of every token."""
        module, own_pass = self.nodes[index].module, self.passes[index]
        return any(
            (each in self._summing and each not in self.scattered)
            or ((each, own_pass) in copies and self._gatherer(copies[each, own_pass]) == module)
            for each in self.nodes[index].producers
        )

    def _gatherer(self, place: int) -> str | None:
        first = self.gathered[place].born
        return None if first in self._products else self.nodes[first].module

    def _gather(self, source: int, index: int, copies: dict[tuple[int, int], int]) -> None:
        origin = source
        if self.kernels[source].kind == "cast" and len(self.nodes[source].producers) == 1:
            origin = self.nodes[source].producers[0]  # autocast casts one input for each product that reads it
        if (place := copies.get((origin, self.passes[index]))) is not None:
            self.gathered[place] = self.gathered[place]._replace(dies=index)
            return
        copies[origin, self.passes[index]] = len(self.gathered)
        self.gathered.append(Storage(self.kernels[source].outputs[0].size_bytes, "temporary", index, index))
        self.collectives.append(Collective("all_gather", self.kernels[source].outputs[0].size_bytes, index - 1))

    def divide_sources(self) -> None:
        """A tensor of zeros, or a cast of a weight, reads no other node. It is divided as its reader has it."""
        for index in reversed(range(len(self.nodes) - 1)):
            kernel = self.kernels[index]
            if index in self.shares or kernel.kind not in ("fill", "cast", "copy") or not kernel.outputs:
                continue
            if any(self.nodes[each].producers for each in self.nodes[index].producers):
                continue
            reader = next(iter(readers(self.graph)[index]), index + 1)
            if reader not in self.shares or (kernel.kind != "fill" and self.shares[reader].cut == _SEQUENCE):
                continue
            if self.kernels[reader].op == "aten.copy_":  # the gradient of a slice
                self.shares[index] = self.shares[reader]
                continue
            for slot, x in enumerate(self.kernels[reader].inputs):
                if self._dims_of(reader)[slot] is not None and math.prod(x.shape) == self._elements(index):
                    of_weight = self.shares[reader].axis
                    self.shares[index] = Share(self._of_one_width(reader, slot)) if of_weight else self.shares[reader]

    def _of_one_width(self, index: int, slot: int) -> Cut:
        kernel, dim = self.kernels[index], self._dims_of(index)[slot]
        assert dim is not None
        return self.shares[index].cut._replace(widths=frozenset({(*kernel.inputs, *kernel.outputs)[slot].shape[dim]}))

    def _dims_of(self, index: int) -> Dims:
        key = self.nodes[index].kernel, self.shares[index]
        if key not in self._dims:
            self._dims[key] = divided_dims(self.kernels[index], self.shares[index])
        return self._dims[key]

    def _own_readers(self, index: int) -> list[int]:
        return [each for each in readers(self.graph)[index] if self.passes[each] == self.passes[index]]

    def _elements(self, index: int) -> int:
        return math.prod(self.kernels[index].outputs[0].shape)


def _axes(kernel: Kernel, forward: Kernel, recomputed: bool) -> tuple[GemmAxis, GemmAxis, GemmAxis] | None:
    """Return where `kernel` has the tokens and the two widths of `forward`, if it derives from that product."""
    assert kernel.gemm and forward.gemm
    if recomputed:
        return ("m", "k", "n") if (kernel.op, kernel.gemm) == (forward.op, forward.gemm) else None
    if kernel.conv or forward.conv:
        same = kernel.conv is not None and forward.conv is not None and features(kernel) == features(forward)
        return None if not same else ("m", "n", "k") if kernel.gradient == "input" else ("k", "n", "m")
    a, weight = kernel.inputs[matrix_slots(kernel)[0]], forward.inputs[matrix_slots(forward)[1]]
    if kernel.kind != "matmul" or len(a.shape) != len(forward.inputs[matrix_slots(forward)[0]].shape):
        return None
    sizes: tuple[Affine, ...] = kernel.gemm[1:]
    _, tokens, outputs, inputs = forward.gemm
    # The gradient of a weight has the weight's own layout, and nn.Linear keeps its weight transposed.
    of_weight = [("k", "n", "m")] * (sizes == (outputs, inputs, tokens))
    of_weight += [("k", "m", "n")] * (sizes == (inputs, outputs, tokens))
    if sizes == (tokens, inputs, outputs) and not (of_weight and a.layout == "strided"):
        return "m", "n", "k"
    return of_weight[0 if weight.layout == "strided" else -1] if of_weight else None  # type: ignore[return-value]
