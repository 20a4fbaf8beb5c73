"""Timed norms, activations and other operators that are bound by memory. Most act on `rows` of `width` values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gpucast.capture.ops.calls import dense
from gpucast.capture.ops.one_node.launches import Launch, aten_launch, fused_launch

aten = torch.ops.aten
_EPSILON = 1e-5
_MOST_REPEATS = 64


def layer_norm(dtype: torch.dtype, rows: int, width: int, backward: bool = False) -> list[Launch]:
    x, row, statistic = dense((rows, width), dtype), dense((width,), dtype), dense((rows, 1), torch.float32)
    if not backward:
        return [aten_launch(aten.native_layer_norm.default, x, row.shape, row, row, _EPSILON, weights=[1, 2])]
    arguments = x, x, row.shape, statistic, statistic, row, row, (True, True, True)
    return [aten_launch(aten.native_layer_norm_backward.default, *arguments, weights=[4, 5], phase="backward")]


def rms_norm(dtype: torch.dtype, rows: int, width: int, backward: bool = False) -> list[Launch]:
    x, row = dense((rows, width), dtype), dense((width,), dtype)
    if not backward:
        return [aten_launch(aten._fused_rms_norm.default, x, row.shape, row, _EPSILON, weights=[1])]
    arguments = x, x, row.shape, dense((rows, 1), torch.float32), row, (True, True)
    return [aten_launch(aten._fused_rms_norm_backward.default, *arguments, weights=[3], phase="backward")]


def add_rms_norm(dtype: torch.dtype, rows: int, width: int) -> list[Launch]:
    """Adds the residual, and writes both that sum and its norm."""
    x = dense((rows, width), dtype)
    return [fused_launch("add_rms_norm", "layer_norm", [x, x, dense((width,), dtype)], [x, x], weights=[2])]


def batch_norm(dtype: torch.dtype, batch: int, channels: int, size: int) -> list[Launch]:
    """Normalise square images as training does, by their own statistics."""
    x, row = dense((batch, channels, size, size), dtype), dense((channels,), dtype)
    return [aten_launch(aten.native_batch_norm.default, x, row, row, row, row, True, 0.1, _EPSILON, weights=[1, 2])]


def instance_norm(dtype: torch.dtype, batch: int, channels: int, size: int) -> list[Launch]:
    """Normalise without weights. PyTorch runs this as a batch norm of one sample that has the channels of all."""
    x = dense((1, batch * channels, size, size), dtype)
    return [aten_launch(aten.native_batch_norm.default, x, None, None, None, None, True, 0.1, _EPSILON)]


def group_norm(dtype: torch.dtype, batch: int, channels: int, size: int, groups: int) -> list[Launch]:
    x, row = dense((batch, channels, size, size), dtype), dense((channels,), dtype)
    arguments = x, row, row, batch, channels, size * size, groups, _EPSILON
    return [aten_launch(aten.native_group_norm.default, *arguments, weights=[1, 2])]


def silu_mul(dtype: torch.dtype, rows: int, width: int) -> list[Launch]:
    """A gate and a value of `width` each, side by side, to their product."""
    return [fused_launch("silu_mul", "elementwise", [dense((rows, 2 * width), dtype)], [dense((rows, width), dtype)])]


def rotary(dtype: torch.dtype, rows: int, width: int) -> list[Launch]:
    """The rotary embedding of a token's queries and keys, which `width` counts together."""
    x = dense((rows, width), dtype)
    return [fused_launch("rotary", "elementwise", [x], [x])]


def embedding(dtype: torch.dtype, rows: int, width: int, vocabulary: int) -> list[Launch]:
    table, tokens = dense((vocabulary, width), dtype), dense((rows,), torch.int64)
    return [aten_launch(aten.embedding.default, table, tokens, weights=[0])]


def _unary(op: Any, constants: tuple, dtype: torch.dtype, rows: int, width: int) -> list[Launch]:
    return [aten_launch(op, dense((rows, width), dtype), *constants)]


def _binary(op: Any, dtype: torch.dtype, rows: int, width: int, repeats: int = 1) -> list[Launch]:
    """Return a binary operator, `repeats` times where several calls were timed together."""
    if repeats > _MOST_REPEATS:
        raise RuntimeError(f"repeats can be at most {_MOST_REPEATS}")
    x = dense((rows, width), dtype)
    return [aten_launch(op, x, x, made=[0] if earlier else []) for earlier in range(repeats)]


_BINARY = {"add": aten.add.Tensor, "mul": aten.mul.Tensor, "div": aten.div.Tensor, "pow": aten.pow.Tensor_Tensor}
OPERATORS: dict[str, Callable[..., list[Launch]]] = {
    "ln": layer_norm,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "batch_norm": batch_norm,
    "instance_norm": instance_norm,
    "group_norm": group_norm,
    "silu_mul": silu_mul,
    "rotary": rotary,
    "embedding": embedding,
    "softmax": partial(_unary, aten._softmax.default, (-1, False)),
    **{name: partial(_unary, getattr(aten, name).default, ()) for name in ("relu", "gelu", "tanh")},
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    # With a number as the second operand.
    **{f"{name}u": partial(_unary, op, (2.0,)) for name, op in (_BINARY | {"pow": aten.pow.Tensor_Scalar}).items()},
}
