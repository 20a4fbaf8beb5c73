"""Which dimension of a tensor the ranks divide, and the kernel that is left to one of them."""

import math
from typing import Literal, NamedTuple

from gpucast.graph.ir import Affine, Kernel, Operand, total

GemmAxis = Literal["m", "n", "k"]
Dims = tuple[int | None, ...]  # of a kernel's inputs and then its outputs; None for one that stays whole

# Megatron pads each rank's share of a vocabulary to a multiple of this (`make_vocab_size_divisible_by`).
_VOCABULARY_MULTIPLE = 128
# For each axis of a convolution's implicit product, the dimension of its two inputs and of its output.
_CONV_DIMS: dict[tuple[str, GemmAxis], Dims] = {
    ("none", "n"): (None, 0, 1),
    ("none", "k"): (1, 1, None),
    ("input", "k"): (1, 0, None),
    ("input", "n"): (None, 1, 1),
    ("weight", "m"): (1, None, 0),
    ("weight", "n"): (None, 1, 1),
}
_MATMUL_DIMS: dict[GemmAxis, Dims] = {"m": (-2, None, -2), "n": (None, -1, -1), "k": (-1, -2, None)}


class Cut(NamedTuple):
    """How the tensors of one part of a model are divided. A graph keeps no views, so a dimension goes by its size."""

    along: Literal["width", "channels", "heads", "vocabulary", "sequence"]
    widths: frozenset[int] = frozenset()  # the sizes that the divided dimension has in the weights
    heads: int = 1
    kv_heads: int = 1
    head_width: int = 1

    def local(self, size: int, ranks: int) -> int:
        """Return the fullest rank's share of a divided dimension. Each rank has at least one key-value head."""
        share = -(-size // ranks)
        if self.along == "vocabulary" and size % ranks:
            return min(-(-share // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE, size)
        if self.along != "heads":
            return share
        heads, kv_heads = -(-self.heads // ranks), -(-self.kv_heads // ranks)
        if size in self.widths and size % self.head_width == 0:
            # Keys, values and queries may each have a projection, or share one.
            for of_q, of_kv in ((1, 0), (0, 1), (1, 2), (0, 2)):
                if size == (of_q * self.heads + of_kv * self.kv_heads) * self.head_width:
                    return (of_q * heads + of_kv * kv_heads) * self.head_width
        return size // self.heads * heads if size % self.heads == 0 else share

    def dim(self, x: Operand) -> int | None:
        """Return the dimension of `x` that is divided, if its size tells which."""
        shape, last = x.shape, len(x.shape) - 1
        if self.along == "sequence":
            longest = max(range(last), key=lambda dim: shape[dim], default=None)
            return longest if longest is not None and shape[longest] > 1 else None
        if self.along == "heads" and last >= 2 and (dim := self._head_dim(shape)) is not None:
            return dim
        order = (*([1] if self.along == "channels" and last > 0 else []), *range(last, -1, -1))
        return next((dim for dim in order if shape[dim] in self.widths), None)

    def _head_dim(self, shape: tuple[int, ...]) -> int | None:
        if len(shape) == 3 and shape[2] in self.widths and shape[2] != self.head_width:
            return 0 if shape[1] == shape[2] and shape[0] % self.heads == 0 else None  # scores, if they are square
        inner = range(1, len(shape) - 1)
        found = [dim for dim in inner if shape[dim] in (self.heads, self.kv_heads)]
        if several := [dim for dim in found if shape[dim] > 1]:
            return several[0]
        if len(shape) == 3 and shape[0] % self.heads == 0 and not (found and shape[2] == self.head_width):
            return 0  # the heads are folded into the batch
        return found[0] if found else None


class Share(NamedTuple):
    """How one node is divided."""

    cut: Cut
    axis: GemmAxis | None = None  # set for a product with weights, and for its gradients


def matrix_slots(kernel: Kernel) -> tuple[int, int]:
    """Return the slots of a product's two factors. Its inputs may begin with a bias and end with offsets."""
    first = int(kernel.kind == "matmul" and "add" in kernel.op)
    return first, first + 1


def divided_dims(kernel: Kernel, share: Share) -> Dims:
    operands, cut = (*kernel.inputs, *kernel.outputs), share.cut
    if share.axis:
        return _product_dims(kernel, share.axis)
    if kernel.op == "aten.embedding":
        return (0, *[None] * (len(operands) - 1))
    if kernel.op == "aten.embedding_dense_backward":
        return (*[None] * len(kernel.inputs), 0)
    if kernel.kind == "matmul":  # attention's own products, whose batch holds the heads
        return tuple(0 if len(x.shape) == 3 else None for x in operands)
    if kernel.kind == "attention":
        heads = cut.heads, cut.kv_heads
        return tuple(1 if len(x.shape) >= 3 and x.shape[1] in heads else None for x in operands)
    if kernel.kind in ("index", "batch_norm", "pool", "resample"):
        return tuple(map(cut.dim, operands))
    return _broadcast_dims(kernel, cut)


def _product_dims(kernel: Kernel, axis: GemmAxis) -> Dims:
    of_a, of_b, of_result = _CONV_DIMS[kernel.gradient, axis] if kernel.conv else _MATMUL_DIMS[axis]
    a, b = matrix_slots(kernel)
    dims: list[int | None] = [None] * len(kernel.inputs) + [of_result] + [None] * (len(kernel.outputs) - 1)
    dims[a], dims[b] = of_a, of_b
    if a and axis == "n":
        dims[0] = -1
    operands = (*kernel.inputs, *kernel.outputs)
    return tuple(
        None if dim is None or not x.shape else dim % len(x.shape) for dim, x in zip(dims, operands, strict=True)
    )


def _broadcast_dims(kernel: Kernel, cut: Cut) -> Dims:
    """The largest operand decides, and the others line up with it from the right, as in broadcasting."""
    largest = max((*kernel.outputs, *kernel.inputs), key=lambda x: math.prod(x.shape))
    dim = cut.dim(largest)
    if dim is None and cut.along != "sequence" and largest.shape and largest.shape[-1] > 1:
        dim = len(largest.shape) - 1  # a slice of the divided width

    def aligned(x: Operand) -> int | None:
        if dim is None:
            return None
        if kernel.kind == "reduce" and len(x.shape) < len(largest.shape):
            own = cut.dim(x)
            return own if own is not None and x.shape[own] == largest.shape[dim] else None
        own = dim - len(largest.shape) + len(x.shape)
        return own if own >= 0 and (x.shape[own] == largest.shape[dim] or kernel.kind == "concat") else None

    return tuple(map(aligned, (*kernel.inputs, *kernel.outputs)))


def rank_kernel(kernel: Kernel, share: Share, ranks: int) -> Kernel:
    """Return the part of a kernel that the fullest of `ranks` runs."""
    dims, count = divided_dims(kernel, share), len(kernel.inputs)
    whole = (*kernel.inputs, *kernel.outputs)
    local = [_rank_operand(x, dim, share.cut, ranks) for x, dim in zip(whole, dims, strict=True)]
    inputs, outputs = tuple(local[:count]), tuple(local[count:])
    looks_up = kernel.op.startswith(("aten.embedding", "aten.nll_loss"))  # what it reads goes by the tokens alone
    kernel = kernel._replace(
        inputs=inputs,
        outputs=outputs,
        read_bytes=kernel.read_bytes if looks_up else _touched(kernel.read_bytes, kernel.inputs, inputs),
        written_bytes=_touched(kernel.written_bytes, kernel.outputs, outputs),
    )
    sizes = (
        (new.shape[dim], old.shape[dim]) for old, new, dim in zip(whole, local, dims, strict=True) if dim is not None
    )
    kept, of = next(sizes, (1, 1))
    if kernel.gemm:
        axis = share.axis or "groups"
        gemm = kernel.gemm._replace(**{axis: scaled(getattr(kernel.gemm, axis), kept, of)})
        kernel = kernel._replace(gemm=gemm, flops=scaled(kernel.flops, kept, of))
    if kernel.experts:
        kernel = kernel._replace(experts=kernel.experts._replace(matrix_bytes=kernel.experts.matrix_bytes * kept // of))
    if kernel.conv:
        of_output = share.axis == {"none": "n", "input": "k", "weight": "m"}[kernel.gradient]
        conv = kernel.conv._replace(out_channels=kept) if of_output else kernel.conv._replace(in_channels=kept)
        kernel = kernel._replace(conv=conv)
    return kernel


def scaled(count: Affine, kept: int, of: int) -> Affine:
    """Return `kept / of` of a count, rounded up."""
    return Affine(-(-count.fixed * kept // of), -(-count.per_sample * kept // of))


def _rank_operand(x: Operand, dim: int | None, cut: Cut, ranks: int) -> Operand:
    if dim is None:
        return x
    shape = list(x.shape)
    shape[dim] = cut.local(shape[dim], ranks)
    if cut.along == "heads" and len(shape) == 5 and dim == 1 and x.shape[1] * x.shape[2] == cut.heads:
        shape[2] = -(-cut.local(cut.heads, ranks) // shape[1])  # the repeats of each key-value head
    return x._replace(shape=tuple(shape))


def _touched(size_bytes: Affine, whole: tuple[Operand, ...], local: tuple[Operand, ...]) -> Affine:
    """A kernel's bytes shrink as its operands do. A broadcast operand is far smaller than its shape."""
    counted = [slot for slot, x in enumerate(whole) if x.layout != "broadcast"] or list(range(len(whole)))
    before, after = (total([operands[slot].size_bytes for slot in counted]) for operands in (whole, local))
    parts = zip(size_bytes, after, before, strict=True)
    return Affine(*(size * kept // of if of else size for size, kept, of in parts))
