"""An operator call with its tensors replaced by their metadata, and how its sizes grow with the batch.

A call can be a dictionary key. One trace serves every batch: it runs at a large prime, and whatever size that prime
divides grows with the batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpucast.graph.ir import Affine

META = torch.device("meta")
HALVES = (torch.float16, torch.bfloat16)

PROBE_BATCH = 10007


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def touched_bytes(self) -> int:
        """A broadcast dimension is read once."""
        return (
            math.prod(n for n, step in zip(self.shape, self.stride, strict=True) if step or not n) * self.dtype.itemsize
        )

    def empty(self, device: torch.device = META) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    def is_dense(self, channels_last: bool = False) -> bool:
        """Return what `Tensor.is_contiguous` would."""
        wanted = dense(self.shape, self.dtype, channels_last).stride
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.stride, wanted, strict=True))

    def suggests_channels_last(self) -> bool:
        """Follow `Tensor::suggest_memory_format`, which also settles the strides of dimensions of size one."""
        if len(self.shape) not in (4, 5) or self.stride[1] == 0:
            return False
        least = self.stride[1]
        for dim in _innermost_first(len(self.shape), channels_last=True):
            if self.stride[dim] < least or (dim == 0 and least == self.stride[1]):
                return False
            least = self.stride[dim] * max(self.shape[dim], 1)
        return True


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def dense(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Spec:
    return ordered(shape, dtype, _innermost_first(len(shape), channels_last))


def ordered(shape: Sequence[int], dtype: torch.dtype, innermost_first: Sequence[int]) -> Spec:
    stride, step = [0] * len(shape), 1
    for dim in innermost_first:
        stride[dim] = step
        step *= shape[dim] or 1
    return Spec(tuple(shape), tuple(stride), dtype)


def _innermost_first(rank: int, channels_last: bool) -> Sequence[int]:
    return (1, *range(rank - 1, 1, -1), 0) if channels_last else range(rank - 1, -1, -1)


class Call(NamedTuple):
    op: Any  # a torch OpOverload
    args: tuple
    kwargs: tuple[tuple[str, Any], ...]
    types: tuple[type, ...] = ()  # 1, 1.0 and True are equal keys, but promote differently

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket)

    @property
    def inputs(self) -> list[Spec]:
        return list(specs_in((self.args, self.kwargs)))

    def thaw(self, make: Callable[[Spec], Tensor] = Spec.empty) -> tuple[list, dict[str, Any]]:
        """The arguments, with a tensor from `make` for each spec, in the order of `inputs`."""
        return thaw(self.args, make), {key: thaw(value, make) for key, value in self.kwargs}


def freeze(values: Sequence, tensors: list[Tensor]) -> tuple:
    """Return `values` as nested tuples with a spec for each tensor, and append the tensors to `tensors`."""
    frozen: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            frozen.append(Spec(tuple(value.shape), value.stride(), value.dtype))
        elif isinstance(value, (list, tuple)):
            frozen.append(freeze(value, tensors))
        else:
            frozen.append(value)
    return tuple(frozen)


def thaw(value: Any, make: Callable[[Spec], Tensor]) -> Any:
    if type(value) is Spec:
        return make(value)
    return [thaw(item, make) for item in value] if type(value) is tuple else value


def specs_in(value: Any) -> Iterator[Spec]:
    if type(value) is Spec:
        yield value
    elif type(value) is tuple:
        for item in value:
            yield from specs_in(item)


def check_dtypes(*inputs: Spec) -> None:
    """Raise as PyTorch does for an operator that does not promote its inputs."""
    if len({x.dtype for x in inputs}) > 1:
        raise RuntimeError(f"expected tensors of one dtype, but got {' and '.join(str(x.dtype) for x in inputs)}")


def masked(gradients: Sequence[Spec | None], mask: Sequence[bool]) -> tuple:
    """Return the gradients as a backward operator does, with None for each that is not wanted."""
    return tuple(gradient if wanted else None for gradient, wanted in zip(gradients, mask, strict=True))


class NotAffine(BaseException):
    """The model has to be traced at its real batch. No Exception, so that the model's own handlers let it pass."""


class Scale(NamedTuple):
    probing: bool  # whether the trace runs at PROBE_BATCH; otherwise every size is fixed

    def carries(self, count: int) -> bool:
        return self.probing and count > 0 and count % PROBE_BATCH == 0

    def affine(self, count: int) -> Affine:
        if not self.carries(count):
            return Affine(count)
        if self.carries(count // PROBE_BATCH):
            raise NotAffine
        return Affine(0, count // PROBE_BATCH)

    def per_sample(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int | None]:
        """Return `shape` at a batch of one, and the dimension that grows."""
        for dim, size in enumerate(shape):
            if self.carries(size):
                return (*shape[:dim], size // PROBE_BATCH, *shape[dim + 1 :]), dim
        return shape, None

    def check_kept(self, before: Sequence[int], after: Sequence[int]) -> None:
        """Refuse a slice, pad or concatenation that turns a multiple of the batch into something else."""
        if any(map(self.carries, before)) and not any(map(self.carries, after)):
            raise NotAffine
