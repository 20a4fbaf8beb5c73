"""`nn.Bilinear` and its gradients, which are all `_trilinear`: a product of three factors, summed over some dimensions.

For each output feature, ATen/native/Linear.cpp multiplies the first two factors, then the third, and adds the term.
"""

import math
from typing import Any, NamedTuple

import torch

from gpucast.capture.ops.calls import Spec, dense
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import Work, register

aten = torch.ops.aten
_LOOPED_DIM = 1  # the output features


class _Factor(NamedTuple):
    slot: int
    sizes: dict[int, int]  # by dimension of the whole product


def _factors(args: tuple) -> list[_Factor]:
    """The arguments are three tensors, and for each the dimensions that it lacks."""
    factors = []
    for slot, (x, lacking) in enumerate(zip(args[:3], args[3:6], strict=True)):
        dims = [dim for dim in range(len(x.shape) + len(lacking)) if dim not in lacking]
        factors.append(_Factor(slot, dict(zip(dims, x.shape, strict=True))))
    return factors


def _shape(*args: Any) -> Spec:
    """The meta function would run the whole loop."""
    sizes = {dim: size for factor in _factors(args) for dim, size in factor.sizes.items()}
    return dense([sizes[dim] for dim in sorted(sizes) if dim not in args[6]], args[0].dtype)


def _kernels(launcher: Launcher) -> None:
    first, second, third = factors = _factors(launcher.call.args)
    loops = max([factor.sizes.pop(_LOOPED_DIM, 1) for factor in factors])
    summed, (result,) = set(launcher.call.args[6]) - {_LOOPED_DIM}, launcher.writes
    launcher.launch([], op=aten.zero_.default)
    pair = _multiply(launcher, first, second, summed - third.sizes.keys(), loops)
    term = _multiply(launcher, pair, third, summed & third.sizes.keys(), loops).slot
    touched = dict.fromkeys([result, term], loops * launcher.slots[term].size_bytes)
    launcher.launch([result, term], op=aten.add_.Tensor, work=Work(launches=loops), touched_bytes=touched)


def _multiply(launcher: Launcher, a: _Factor, b: _Factor, summed: set[int], loops: int) -> _Factor:
    """A batched matmul, or a broadcast multiplication where nothing is summed."""
    sizes, dtype = a.sizes | b.sizes, launcher.slots[0].dtype
    kept = {dim: sizes[dim] for dim in sorted(sizes.keys() - summed)}
    product = _Factor(launcher.temporary(dense(list(kept.values()), dtype)), kept)
    op, work = aten.mul.Tensor, Work(launches=loops)
    if summed:
        left, right = a.sizes.keys() - summed, b.sizes.keys() - summed
        groups, m, n, k = (
            math.prod(sizes[dim] for dim in dims) for dims in (left & right, left - right, right - left, summed)
        )
        op, work = aten.bmm.default, Work(2 * loops * groups * m * n * k, (loops * groups, m, n, k), launches=loops)
    touched = {x.slot: loops * math.prod(x.sizes.values()) * dtype.itemsize for x in (a, b, product)}
    launcher.launch([a.slot, b.slot], [product.slot], op=op, work=work, touched_bytes=touched)
    return product


register("_trilinear", "matmul", shape=_shape, kernels=_kernels)
