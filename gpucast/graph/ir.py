"""The operator graph: the kernels of one step in launch order, and the memory that they touch.

This module does not import torch. Sizes are affine in the batch, so that one graph serves every batch.
"""

import math
import re
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from gpucast.graph.quantisation import Quantisation

Phase = Literal["forward", "backward", "optimizer"]
Kind = Literal[
    "matmul",
    "conv",
    "attention",
    "recurrent",
    "batch_norm",
    "layer_norm",  # also RMS norm
    "group_norm",
    "softmax",
    "pool",
    "reduce",
    "elementwise",
    "cast",
    "copy",  # clone, contiguous, pad, roll, flip, repeat
    "concat",
    "index",  # gather, scatter, embedding, unfold
    "resample",
    "sort",
    "fill",
    "random",  # dropout too
    "foreach",  # an optimizer's multi-tensor kernel
    "other",
]
# What torch.compile generates code for, and so can fuse. The others stay library calls.
FUSIBLE = frozenset(get_args(Kind)) - {"matmul", "conv", "attention", "recurrent", "sort", "foreach", "other"}
Layout = Literal["contiguous", "channels_last", "strided", "broadcast"]
ConvGradient = Literal["none", "input", "weight"]  # which gradient a backward convolution computes
Role = Literal["weight", "gradient", "optimizer", "input", "activation", "autocast", "temporary"]

ROUTING_WARNING = "Tokens are assumed to be routed evenly over the experts."

Result = TypeVar("Result")

_ITSELF = object()  # stands for a result that is the graph, which would otherwise keep it alive for ever


class Affine(NamedTuple):
    """A count that is `fixed + per_sample * batch`."""

    fixed: int
    per_sample: int = 0

    def at(self, batch: int) -> int:
        return self.fixed + self.per_sample * batch

    def times(self, factor: float) -> "Affine":
        return Affine(round(self.fixed * factor), round(self.per_sample * factor))


def total(counts: Iterable[Affine]) -> Affine:
    return Affine(*map(sum, zip(Affine(0), *counts, strict=True)))


@cache
def element_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)  # bool is the one name without them
    return max(int(bits[0]) // 8, 1) if bits else 1


class Operand(NamedTuple):
    shape: tuple[int, ...]
    batch_dim: int | None  # this dimension is given per sample, and grows with the batch
    dtype: str  # torch's name without the prefix, such as "float16"
    layout: Layout

    @property
    def values(self) -> Affine:
        count = math.prod(self.shape)
        return Affine(count) if self.batch_dim is None else Affine(0, count)

    @property
    def size_bytes(self) -> Affine:
        return self.values.times(element_bytes(self.dtype))


class Gemm(NamedTuple):
    """`groups` products of (m, k) by (k, n).

    A convolution gives its implicit product (forward: m is batch x output pixels, n and k are per group), and
    attention gives groups = batch x heads, m = queries, n = keys, k = head width.
    """

    groups: Affine
    m: Affine
    n: Affine
    k: Affine


class Conv(NamedTuple):
    """The forward convolution, also on the kernels of its gradients."""

    in_channels: int
    out_channels: int
    groups: int
    kernel_area: int
    stride: int
    dilation: int
    out_pixels: int  # per sample and channel
    channels_last: bool
    transposed: bool


class Experts(NamedTuple):
    """The (k, n) matrices of a grouped matmul. Each of its m rows is multiplied by one of them."""

    matrices: int
    matrix_bytes: int


class Kernel(NamedTuple):
    """What one operator call does. Equal calls share one entry of `Graph.kernels`."""

    op: str  # such as "aten.convolution"
    kind: Kind
    phase: Phase
    dtype: str  # of the arithmetic
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    flops: Affine  # matmuls, convolutions, attention in full and recurrent layers; otherwise 0
    read_bytes: Affine  # with all of its `experts`; see `read_bytes_at`
    written_bytes: Affine
    gemm: Gemm | None = None
    conv: Conv | None = None
    gradient: ConvGradient = "none"
    causal: bool = False  # attention that skips the masked half of its `flops`
    launches: int = 1  # more for a multi-tensor kernel, and for a loop over time steps or experts
    known: bool = True  # False if it has no cost rule and is priced by its bytes
    experts: Experts | None = None

    def with_visible_pairs(self, span: int) -> "Kernel":
        """Return this attention kernel under a mask that leaves each query its last `span` keys.

        `causal` stands for half of a square, so any other mask is given by the work that it leaves.
        """
        assert self.gemm
        queries, keys = self.gemm.m.fixed, self.gemm.n.fixed

        def pairs_up_to(position: int) -> int:
            growing = min(position, span) if self.causal else 0
            return growing * (growing + 1) // 2 + (position - growing) * span

        pairs = pairs_up_to(keys) - pairs_up_to(keys - queries)
        flops = Affine(*(part // (queries * keys) * pairs for part in self.flops))
        return self._replace(flops=flops, gemm=self.gemm._replace(n=Affine(-(-pairs // queries))), causal=False)

    def read_bytes_at(self, batch: int) -> int:
        """Rows are spread evenly over the experts, so that fewer rows than experts leave some of them unread."""
        if not (self.experts and self.gemm):
            return self.read_bytes.at(batch)
        unread = max(self.experts.matrices - self.gemm.m.at(batch), 0)
        return self.read_bytes.at(batch) - unread * self.experts.matrix_bytes


class Node(NamedTuple):
    kernel: int  # index into Graph.kernels
    module: str  # dotted path in the model; a backward node has its forward node's
    producers: tuple[int, ...]  # earlier nodes whose results it reads, through any views
    views: int  # operators that launch nothing, dispatched since the previous node
    recomputed: bool = False  # a forward kernel that a checkpoint runs again. Its phase is "backward"


class Storage(NamedTuple):
    """One allocation, shared by all its views. It is live from node `born` to node `dies`, both included."""

    size_bytes: Affine
    role: Role
    born: int
    dies: int


class Gradient(NamedTuple):
    parameter: str
    size_bytes: int
    node: int  # the backward node after which it is complete


class Collective(NamedTuple):
    """An exchange among the GPUs along one axis of the mesh, which a transform adds and a trace never has."""

    operation: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    size_bytes: Affine  # of the whole tensor: after a gather, and before a scatter
    node: int  # the node after which it starts
    axis: str = "tensor"


@dataclass(frozen=True, kw_only=True)
class Graph:
    kernels: tuple[Kernel, ...]
    nodes: tuple[Node, ...]
    storages: tuple[Storage, ...]
    gradients: tuple[Gradient, ...]  # in the order in which they become ready
    parameters: int  # shared weights counted once
    input_bytes: Affine
    only_batch: int | None = None  # set if the graph holds for this batch alone; its sizes are then all fixed
    only_backends: tuple[str, ...] | None = None  # their names, if other back ends would choose other kernels
    only_fused_kernels: bool | None = None  # that keyword's value, if the other would have given another trace
    collectives: tuple[Collective, ...] = ()  # in the order of their nodes
    compiled: bool = False  # the module was wrapped in torch.compile
    checkpointed: bool = False  # transformers' checkpointing of every block was on, by `recompute` or by the module
    eager_attention: bool = False  # a model of transformers spelt its attention out, whatever was asked
    model_class: str | None = None
    size: int | None = None  # the side of the input image
    seq_len: int | None = None  # tokens per sample
    warnings: tuple[str, ...] = ()
    quantisation: Quantisation | None = None  # what the model's config names. It is read anew, and never cached

    def forward_flops(self, batch: int) -> int:
        kernels = (self.kernels[node.kernel] for node in self.nodes)
        return sum(kernel.flops.at(batch) for kernel in kernels if kernel.phase == "forward")


def per_graph(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keep results for as long as the graph lives. They go by its identity, since hashing a graph is slow."""
    results: dict[int, dict[tuple[Any, ...], Any]] = {}

    @wraps(function)
    def cached(graph: Graph, *arguments: Any) -> Any:
        if id(graph) not in results:
            results[id(graph)] = {}
            weakref.finalize(graph, results.pop, id(graph))
        known = results[id(graph)]
        if arguments not in known:
            result = function(graph, *arguments)
            known[arguments] = _ITSELF if result is graph else result
        return graph if known[arguments] is _ITSELF else known[arguments]

    return cached
