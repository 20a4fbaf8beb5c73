"""How PyTorch lays out the result of a pointwise operator."""

from collections.abc import Sequence

import torch

from gpucast.capture.ops.calls import Spec, dense, ordered


def broadcast(inputs: Sequence[Spec]) -> tuple[int, ...]:
    shape = [1] * max((len(x.shape) for x in inputs), default=0)
    for x in inputs:
        for dim, size in enumerate(x.shape, len(shape) - len(x.shape)):
            if size != 1:
                if shape[dim] not in (1, size):
                    raise RuntimeError(f"tensors of shapes {[list(x.shape) for x in inputs]} cannot be broadcast")
                shape[dim] = size
    return tuple(shape)


def like(inputs: Sequence[Spec], shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    """A dense result whose dimensions are ordered as TensorIterator orders them: earlier inputs decide."""
    rank = len(shape)
    if all(x.shape == shape for x in inputs):
        if all(x.is_dense() for x in inputs):
            return dense(shape, dtype)
        if rank == 4 and all(x.is_dense(channels_last=True) for x in inputs):
            return dense(shape, dtype, channels_last=True)
    strides = []
    for x in inputs:
        missing = rank - len(x.shape)
        strides.append(
            [0] * missing + [s if n == m else 0 for n, s, m in zip(x.shape, x.stride, shape[missing:], strict=True)]
        )

    def is_outer(a: int, b: int) -> bool | None:
        for stride in strides:
            if stride[a] and stride[b] and (stride[a] != stride[b] or shape[a] > shape[b]):
                return stride[a] >= stride[b]
        return None

    order = list(range(rank - 1, -1, -1))
    for start in range(1, rank):
        moving = start
        for other in range(start - 1, -1, -1):
            outer = is_outer(order[other], order[moving])
            if outer:
                order[other], order[moving] = order[moving], order[other]
                moving = other
            elif outer is not None:
                break
    return ordered(shape, dtype, order)


def copy_of(x: Spec, dtype: torch.dtype) -> Spec:
    """Lay out a copy as `torch.preserve_format` does. A dense tensor keeps all its strides."""
    result = like([x], x.shape, dtype)
    same = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride, result.stride, strict=True))
    return result._replace(stride=x.stride) if same else result
