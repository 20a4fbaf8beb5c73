"""Megatron's scheme, read off the dataflow of the forward pass: which products are split, and how.

A product that is split by columns leaves its result divided. It pairs with the next products, which are split by rows
and leave partial sums. That works only if all that lies between them can run on a share of the columns.
"""

import heapq
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpucast.graph.ir import Graph, Kernel, per_graph
from gpucast.graph.transforms.edit import readers
from gpucast.graph.transforms.tensor.cuts import Cut, matrix_slots

_MOVES = ("cast", "copy", "random")  # these only hand a tensor on
_BY_ELEMENT = (*_MOVES, "elementwise", "concat", "index", "fill", "other")
_BY_CHANNEL = (*_MOVES, "elementwise", "batch_norm", "pool", "resample")
_BY_ROW = ("reduce", "softmax", "layer_norm")


class Split(NamedTuple):
    by: Literal["columns", "rows"]
    cut: Cut


class Pairs(NamedTuple):
    products: dict[int, Split | None]  # by forward node; None for one that stays whole, as a router does
    vocabulary: Cut | None


@dataclass
class _Region:
    """Products that are split by columns, those that are split by rows after them, and the nodes between."""

    columns: set[int]
    rows: set[int] = field(default_factory=set)
    between: set[int] = field(default_factory=set)


def features(kernel: Kernel) -> tuple[int, int]:
    """Return the input and output features of a forward product."""
    if kernel.conv:
        return kernel.conv.in_channels, kernel.conv.out_channels
    assert kernel.gemm
    return kernel.gemm.k.fixed, kernel.gemm.n.fixed


@per_graph
def find_pairs(graph: Graph) -> Pairs:
    return _Search(graph).pairs()


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers = graph, readers(graph)
        self.kernels = [graph.kernels[node.kernel] for node in graph.nodes]
        self.forward = [index for index, kernel in enumerate(self.kernels) if kernel.phase == "forward"]
        self.weight_sizes = {storage.size_bytes for storage in graph.storages if storage.role == "weight"}
        self.products: dict[int, Split | None] = dict.fromkeys(filter(self._multiplies_weights, self.forward))

    def pairs(self) -> Pairs:
        region_of: dict[int, _Region] = {}
        for index in self.products:
            if index in region_of or not (region := self._follow(index)):
                continue
            # Queries, keys and values meet, and so do the two halves of a gated layer.
            for other in {id(each): each for node in region.between if (each := region_of.get(node))}.values():
                region = _Region(
                    region.columns | other.columns, region.rows | other.rows, region.between | other.between
                )
            region_of.update(dict.fromkeys(region.columns | region.rows | region.between, region))
        for region in {id(each): each for each in region_of.values()}.values():
            if cut := self._cut(region):
                self.products.update(dict.fromkeys(region.columns, Split("columns", cut)))
                self.products.update(dict.fromkeys(region.rows, Split("rows", cut)))
        return Pairs(self.products, self._split_vocabulary())

    def _multiplies_weights(self, index: int) -> bool:
        kernel = self.kernels[index]
        if kernel.conv:
            return kernel.conv.groups == 1 and not kernel.conv.transposed and len(kernel.inputs) == 2
        a, b = matrix_slots(kernel)
        if kernel.kind != "matmul" or not kernel.gemm or len(kernel.inputs) <= b:
            return False
        if kernel.gemm.k.per_sample or kernel.gemm.n.per_sample or min(len(kernel.inputs[i].shape) for i in (a, b)) < 2:
            return False
        weight, producers = kernel.inputs[b], self.graph.nodes[index].producers
        casts = [
            each for each in producers if self.kernels[each].kind == "cast" and not self.graph.nodes[each].producers
        ]
        if kernel.experts or len(weight.shape) == 2:
            return bool(kernel.experts) or len(producers) - len(casts) <= 1
        # A batched product, of which attention's own must be told apart.
        sizes = {weight.size_bytes, *(self.kernels[each].read_bytes for each in casts)}
        return len(producers) - len(casts) <= 1 and (weight.layout == "broadcast" or bool(sizes & self.weight_sizes))

    def _follow(self, start: int) -> _Region | None:
        """Return the nodes that a product's result reaches before the next products, or None if they cannot divide."""
        region, opener = _Region({start}), self.kernels[start]
        tokens = _rows(opener)
        attends = mixes_columns = computes = False
        waiting = sorted(self.readers[start])
        while waiting:
            index = heapq.heappop(waiting)
            kernel = self.kernels[index]
            if kernel.phase != "forward" or index in region.between or index in region.rows:
                continue
            if index in self.products:
                # Two products with nothing between them are a low-rank pair, whose first stays whole.
                fits = attends or (computes and not mixes_columns and _rows(kernel) <= tokens)
                if not fits or bool(kernel.conv) != bool(opener.conv):
                    return None
                region.rows.add(index)
                continue
            if region.rows and kernel.kind not in _MOVES:  # it goes around the pair, as a residual stream does
                return None
            if opener.conv:
                if kernel.kind not in _BY_CHANNEL:
                    return None
            elif _is_attention(kernel):
                attends = True
            elif kernel.kind in _BY_ROW:
                # A norm within each head has several rows for each token.
                mixes_columns |= math.prod(kernel.inputs[0].shape[:-1]) <= tokens
            elif kernel.kind not in _BY_ELEMENT:
                return None
            adds_bias = bool(opener.conv) and kernel.op == "aten.add_"
            computes |= kernel.kind not in _MOVES and not adds_bias
            region.between.add(index)
            for reader in self.readers[index]:
                heapq.heappush(waiting, reader)
        return region if region.rows else None

    def _cut(self, region: _Region) -> Cut | None:
        opened = {features(self.kernels[index])[1] for index in region.columns}
        closed = {features(self.kernels[index])[0] for index in region.rows}
        widths = frozenset(opened | closed)
        attention = [self.kernels[index] for index in sorted(region.between) if _is_attention(self.kernels[index])]
        if not attention:
            return Cut("channels" if self.kernels[min(region.columns)].conv else "width", widths)
        first, last = attention[0], attention[-1]
        assert first.gemm and last.gemm
        head_width = first.gemm.k.at(1)
        if first.kind == "attention":
            heads, kv_heads = first.inputs[0].shape[1], first.inputs[1].shape[1]
        else:
            heads = kv_heads = max(closed) // last.gemm.n.at(1)
            if not heads or last.gemm.groups.at(1) % heads:
                return None
        if kv_heads == heads:  # they may have been repeated, which leaves only the projections to tell
            kv_heads = _kv_heads(opened, heads, head_width)
        return Cut("heads", widths, heads, kv_heads, head_width) if heads > 1 else None

    def _split_vocabulary(self) -> Cut | None:
        """Return the embedding table that the model's head scores against, or else the largest one."""
        tables = {self.kernels[i].inputs[0].shape[0] for i in self.forward if self.kernels[i].op == "aten.embedding"}
        heads = [
            index
            for index, split in self.products.items()
            if not (split or self.kernels[index].conv) and features(self.kernels[index])[1] in tables
            if self._is_last(index)
        ]
        if not tables:
            return None
        size = max((features(self.kernels[index])[1] for index in heads), default=max(tables))
        cut = Cut("vocabulary", frozenset({size}))
        self.products.update({i: Split("columns", cut) for i in heads if features(self.kernels[i])[1] == size})
        return cut

    def _is_last(self, start: int) -> bool:
        """Return whether no later product depends on this one's result."""
        seen, waiting = set(), list(self.readers[start])
        while waiting:
            if (index := waiting.pop()) in self.products:
                return False
            if index not in seen and self.kernels[index].phase == "forward":
                seen.add(index)
                waiting += self.readers[index]
        return True


def _rows(product: Kernel) -> int:
    assert product.gemm
    return product.gemm.m.at(1) * product.gemm.groups.at(1)


def _is_attention(kernel: Kernel) -> bool:
    """Attention is a fused kernel, or one of the batched products of its explicit form."""
    if kernel.kind == "attention":
        return kernel.gemm is not None and len(kernel.inputs[0].shape) == 4
    return kernel.kind == "matmul" and kernel.gemm is not None and len(kernel.outputs[0].shape) == 3


def _kv_heads(projections: set[int], heads: int, head_width: int) -> int:
    counts = sorted(width // head_width for width in projections if width % head_width == 0)
    if len(projections) == len(counts) == 1 and counts[0] > heads:  # one for queries, keys and values
        counts = [(counts[0] - heads) // 2] * ((counts[0] - heads) % 2 == 0)
    return next((count for count in counts if count < heads and heads % count == 0), heads)
