"""Products of matrices, plain and grouped."""

import math
from typing import Any

import torch

from gpucast.capture.ops.calls import Spec, check_dtypes, dense
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import Work, register
from gpucast.graph.ir import Experts


def _with_blas_layouts(launcher: Launcher) -> None:
    """cuBLAS takes its two matrices by rows or by columns, and any other layout is copied first."""
    *others, a, b = launcher.reads
    matrices = [slot if _suits_blas(launcher.slots[slot]) else launcher.densify(slot) for slot in (a, b)]
    launcher.launch([*others, *matrices])


def _suits_blas(x: Spec) -> bool:
    if len(x.shape) < 2 or 1 in x.shape[-2:]:
        return True
    (rows, columns), (row_step, column_step) = x.shape[-2:], x.stride[-2:]
    return (column_step == 1 and row_step >= columns) or (row_step == 1 and column_step >= rows)


def _product_shape(a: Spec, b: Spec, out_dtype: torch.dtype | None = None, **_: Any) -> Spec:
    check_dtypes(a, b)
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    return dense((*a.shape[:-1], b.shape[-1]), out_dtype or a.dtype)


@register("mm bmm", "matmul", shape=_product_shape, kernels=_with_blas_layouts)
@register("mv dot vdot int_mm scaled_mm", "matmul", kernels=_with_blas_layouts)
def _product(a: Spec, b: Spec, *_: Any, **__: Any) -> Work:
    groups, k = math.prod(a.shape[:-2]), a.shape[-1]
    m, n = a.shape[-2] if len(a.shape) > 1 else 1, b.shape[-1] if len(b.shape) > 1 else 1
    return Work(2 * groups * m * n * k, (groups, m, n, k))


def _biased_shape(bias: Spec, *rest: Any, **options: Any) -> Spec:
    return _product_shape(*rest, **options)


@register("addmm baddbmm _addmm_activation", "matmul", shape=_biased_shape, kernels=_with_blas_layouts)
@register("addbmm addmv", "matmul", kernels=_with_blas_layouts)
def _biased_product(bias: Spec, a: Spec, b: Spec, *_: Any, **__: Any) -> Work:
    return _product(a, b)


def _grouped_shape(a: Spec, b: Spec, offsets: Spec | None = None, *_: Any) -> Spec:
    """This rule takes every dtype, as CUDA does. The meta function takes only some."""
    ranks = len(a.shape), len(b.shape)
    groups = offsets.shape if offsets and ranks == (2, 2) else a.shape[:1] if ranks == (3, 3) else ()
    return dense((*groups, a.shape[-2], b.shape[-1]), a.dtype)


@register("_grouped_mm", "matmul", shape=_grouped_shape, kernels=_with_blas_layouts)
def _grouped_product(a: Spec, b: Spec, *_: Any) -> Work:
    """A stack of matrices shares out the rows of `a`, or the columns of `b`. Its launches depend on the back end."""
    if len(a.shape) == len(b.shape):
        return _product(a, b)
    m, n, k = a.shape[-2], b.shape[-1], a.shape[-1]
    stack, routed, width = (b, m, n) if len(b.shape) == 3 else (a, n, m)
    experts = Experts(stack.shape[0], stack.touched_bytes // stack.shape[0])
    return Work(2 * m * n * k, (1, routed, width, k), experts=experts)
