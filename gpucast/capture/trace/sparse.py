"""Sparse matrices and sparse gradients as dense indices and values, since meta tensors have no sparse kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpucast.capture.ops.calls import META, NotAffine, dtype_name
from gpucast.capture.ops.optimizer import state_bytes
from gpucast.capture.trace.tracer import Tracer
from gpucast.capture.trace.values import Buffer, Refusal
from gpucast.workload import Workload

SPARSE_WARNING = "A sparse product is priced as a weighted sum of gathered rows, and its FLOPs are not counted."

LOOKUPS = (functional.embedding, functional.embedding_bag)
SPARSE_GRADIENT_WARNING = (
    "Sparse gradients are priced as a row for each index, and the optimizer as one that updates those rows alone."
)


class SparseMatrix(Tensor):
    """This stand-in has a matrix's shape but no memory, and turns each call into dense ones on its `parts`."""

    parts: tuple[Tensor, Tensor]  # the 2 x n indices, and the n values
    sparse_layout: torch.layout

    @classmethod
    def of(cls, indices: Tensor, values: Tensor, shape: Sequence[int], layout: torch.layout) -> "SparseMatrix":
        matrix = torch.empty_strided(tuple(shape), (0, 0), dtype=values.dtype, device=META).as_subclass(cls)
        matrix.parts, matrix.sparse_layout = (indices, values), layout
        return matrix

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if name in _ABOUT_SHAPE:
            return Tensor.__torch_function__(func, (), args, kwargs)
        if name not in _RULES:
            raise Refusal(f"The model calls {name} on a sparse matrix, which gpucast cannot price")
        return _RULES[name](*args, **kwargs)


def is_product(func: Callable, types: Sequence[type]) -> bool:
    return SparseMatrix in types and _RULES.get(_name(func)) in (_product, _add_product)


def from_coordinates(indices: Any, values: Any, size: Sequence[int] | None = None, **_: Any) -> SparseMatrix:
    """Stand in for `torch.sparse_coo_tensor`."""
    indices, values = (torch.as_tensor(part).to(META) for part in (indices, values))
    size = size or (indices.amax(1) + 1).cpu().tolist()
    if len(size) != 2:
        raise Refusal("The model uses a sparse tensor that is no matrix, which gpucast cannot price")
    return SparseMatrix.of(indices, values, size, torch.sparse_coo)


def from_compressed_rows(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **_: Any) -> SparseMatrix:
    """Stand in for `torch.sparse_csr_tensor`."""
    starts, columns = (torch.as_tensor(part).to(META) for part in (crow_indices, col_indices))
    rows = torch.searchsorted(starts[1:], torch.arange(len(columns), device=META), right=True)
    return _in_layout(torch.sparse_csr)(from_coordinates(torch.stack([rows, columns]), values, size))


def from_dense(method: Callable, tensor: Tensor) -> Tensor:
    """Stand in for `Tensor.to_sparse` or `Tensor.to_sparse_csr`, whichever `method` is."""
    if not isinstance(tensor, SparseMatrix):
        indices = tensor.to(META).nonzero().t()
        tensor = from_coordinates(indices, tensor.to(META)[tuple(indices)], tensor.shape)
    return _RULES[_name(method)](tensor)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name.strip("_")


def _product(first: Tensor, second: Tensor, reduce: str = "sum") -> Tensor:
    if isinstance(second, SparseMatrix):
        if isinstance(first, SparseMatrix):
            raise Refusal("The model multiplies two sparse matrices, which gpucast cannot price")
        return _product(_transposed(second), first.t()).t()
    assert isinstance(first, SparseMatrix)
    if second.dim() == 1:
        return _product(first, second[:, None])[:, 0]
    if first.shape[1] != len(second):
        raise RuntimeError(f"matrices of shapes {list(first.shape)} and {list(second.shape)} cannot be multiplied")
    (_, columns), values = first.parts
    starts = _row_starts(first)[:-1]
    return functional.embedding_bag(columns, second, starts, mode="sum", per_sample_weights=values.to(second.dtype))


def _row_starts(matrix: SparseMatrix) -> Tensor:
    return torch.searchsorted(matrix.parts[0][0], torch.arange(matrix.shape[0] + 1, device=META))


def _add(first: Tensor, second: Tensor) -> Tensor:
    if not isinstance(first, SparseMatrix) or not isinstance(second, SparseMatrix):
        return torch.add(*(_to_dense(x) if isinstance(x, SparseMatrix) else x for x in (first, second)))
    indices, values = (torch.cat(parts, -1) for parts in zip(first.parts, second.parts, strict=True))
    order = indices[0].argsort()
    return SparseMatrix.of(indices[:, order], values[order], first.shape, first.sparse_layout)


def _in_layout(layout: torch.layout) -> Callable[..., SparseMatrix]:
    return lambda matrix, *_: SparseMatrix.of(matrix.parts[0], matrix.parts[1], matrix.shape, layout)


def _add_product(bias: Tensor, first: Tensor, second: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.add(bias if beta == 1 else bias * beta, _product(first, second), alpha=alpha)


def _transposed(matrix: SparseMatrix, *_: int) -> SparseMatrix:
    indices, values = matrix.parts
    order = indices[1].argsort()
    return SparseMatrix.of(indices.flip(0)[:, order], values[order], matrix.shape[::-1], matrix.sparse_layout)


def _to_dense(matrix: SparseMatrix) -> Tensor:
    indices, values = matrix.parts
    return values.new_zeros(matrix.shape).index_put_(tuple(indices), values, accumulate=True)


def _on_values(change: Callable[..., Tensor]) -> Callable[..., SparseMatrix]:
    def rule(matrix: SparseMatrix, *args: Any, **kwargs: Any) -> SparseMatrix:
        indices, values = matrix.parts
        return SparseMatrix.of(indices, change(values, *args, **kwargs), matrix.shape, matrix.sparse_layout)

    return rule


_ABOUT_SHAPE = {"shape", "size", "dim", "ndim", "len", "numel", "dtype", "device", "is_floating_point", "hash"}
_ABOUT_SHAPE |= {"is_meta", "is_cuda", "is_cpu", "is_nested", "is_quantized", "requires_grad"}
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["mm", "matmul", "spmm", "sparse_mm", "mv"], _product),
    **dict.fromkeys(["addmm", "sparse_addmm"], _add_product),
    **dict.fromkeys(["t", "T", "mT", "transpose"], _transposed),
    **dict.fromkeys(["coalesce", "coalesced", "to_sparse", "to_sparse_coo"], _in_layout(torch.sparse_coo)),
    "to_sparse_csr": _in_layout(torch.sparse_csr),
    "add": _add,
    "crow_indices": _row_starts,
    "col_indices": lambda matrix: matrix.parts[0][1],
    **{name: _on_values(getattr(Tensor, name)) for name in ("to", "float", "half", "bfloat16", "detach", "clone")},
    "to_dense": _to_dense,
    "indices": lambda matrix: matrix.parts[0],
    "values": lambda matrix: matrix.parts[1],
    "nnz": lambda matrix: len(matrix.parts[1]),
    "layout": lambda matrix: matrix.sparse_layout,
    "is_sparse": lambda matrix: matrix.sparse_layout == torch.sparse_coo,
    "is_coalesced": lambda _: True,
}


class _ToRows(torch.autograd.Function):
    """This passes a lookup's result on, and sends its gradient to `rows`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, rows: Tensor) -> Tensor:
        ctx.count = len(rows)
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        flat = gradient.flatten(0, -2) if gradient.dim() > 1 else gradient[None]
        return gradient, flat.index_select(0, flat.new_empty(ctx.count, dtype=torch.long))


class SparseGradients:
    """A table with `sparse=True` is trained through its looked-up rows, which are a small parameter of their own."""

    def __init__(self, tracer: Tracer, parameters: dict[str, Tensor]) -> None:
        """The rows are added to the model's `parameters`."""
        self._tracer, self._parameters = tracer, parameters
        self._unused: dict[str, int] = {}  # the elements of each table that are in no row
        self.elements = 0  # of all the rows, which are no parameters of the model

    def look_up(self, lookup: Callable, indices: Tensor, table: Tensor, **options: Any) -> Tensor:
        options["sparse"] = False
        self._tracer.buffer(table)
        name = next((name for name, parameter in self._parameters.items() if parameter is table), None)
        if name is None or not (table.requires_grad and torch.is_grad_enabled()):
            return lookup(indices, table, **options)
        if self._tracer.scale.probing:  # a graph's gradients have one size at every batch
            raise NotAffine
        self._tracer.warn(SPARSE_GRADIENT_WARNING)
        rows = nn.Parameter(table.new_empty(indices.numel(), table.shape[1]))
        self._tracer.buffer(rows).size_bytes = 0
        self._parameters[f"{name}.rows.{len(self._parameters)}"] = rows
        self._unused[name] = self._unused.get(name, table.numel()) - rows.numel()
        self.elements += rows.numel()
        return _ToRows.apply(lookup(indices, table.detach(), **options), rows)

    def add_optimizer_state(self, workload: Workload) -> None:
        """An optimizer keeps its state for the whole table, and not only for the rows of this step."""
        for name, numel in self._unused.items():
            dtype = dtype_name(self._parameters[name].dtype)
            self._tracer.buffers += [
                Buffer(size, "optimizer", 0) for size in state_bytes(workload, max(numel, 0), dtype)
            ]
