"""The fused attention kernels. Which of them a call gets is decided in `capture/trace/attention.py`."""

from typing import Any

import torch

from gpucast.capture.ops.calls import Spec, dense, ordered
from gpucast.capture.ops.registry import Work, register
from gpucast.capture.ops.strides import like


def _work(q: Spec, k: Spec, widths: int, causal: bool) -> Work:
    """`widths` adds up the inner sizes of the products that each pair of a query and a key is in."""
    groups, queries, keys = q.shape[0] * q.shape[1], q.shape[-2], k.shape[-2]
    return Work(2 * groups * queries * keys * widths, (groups, queries, keys, q.shape[-1]), causal=causal)


@register("_scaled_dot_product_flash_attention", "attention")
def _forward(q: Spec, k: Spec, v: Spec, dropout: float = 0.0, causal: bool = False, *_: Any, **__: Any) -> Work:
    return _work(q, k, q.shape[-1] + v.shape[-1], causal)


def _cudnn_shape(q: Spec, k: Spec, v: Spec, *_: Any, **__: Any) -> tuple:
    """Give cuDNN's results an empty debug mask, as flash attention's have, so that the network prices both alike."""
    result = q._replace(shape=(*q.shape[:-1], v.shape[-1]))
    statistics, seed = dense((*q.shape[:-1], 1), torch.float32), dense((), torch.int64)
    lengths = None, None, q.shape[2], k.shape[2]
    return like([result], result.shape, q.dtype), statistics, *lengths, seed, seed, dense((0,), q.dtype)


@register("_scaled_dot_product_cudnn_attention", "attention", shape=_cudnn_shape)
@register("_scaled_dot_product_efficient_attention", "attention")
def _biased_forward(q: Spec, k: Spec, v: Spec, bias: Spec | None, keep_statistics: bool, *rest: Any, **_: Any) -> Work:
    return _forward(q, k, v, *rest)


def _backward_work(q: Spec, k: Spec, v: Spec, causal: bool) -> Work:
    """The backward pass recomputes the scores, and then takes two products for each forward one."""
    return _work(q, k, 3 * q.shape[-1] + 2 * v.shape[-1], causal)


@register("_scaled_dot_product_flash_attention_backward", "attention")
def _flash_backward(grad: Spec, q: Spec, k: Spec, v: Spec, *rest: Any, **_: Any) -> Work:
    *_saved, causal, _seed, _offset = rest
    return _backward_work(q, k, v, causal)


@register("_scaled_dot_product_cudnn_attention_backward", "attention")
def _cudnn_backward(grad: Spec, q: Spec, k: Spec, v: Spec, *rest: Any, **_: Any) -> Work:
    return _backward_work(q, k, v, causal=rest[-1])


def _efficient_backward_shape(grad: Spec, q: Spec, k: Spec, v: Spec, bias: Spec | None, *rest: Any, **_: Any) -> tuple:
    """The meta functions of older versions give the keys as many heads as the queries."""
    wanted, grad_bias = rest[5], None
    if bias and wanted[3]:
        padded = dense((*bias.shape[:-1], -(-bias.shape[-1] // 16) * 16), bias.dtype)
        grad_bias = padded._replace(shape=bias.shape)
    return *(ordered(x.shape, x.dtype, (3, 1, 2, 0)) for x in (q, k, v)), grad_bias


@register("_scaled_dot_product_efficient_attention_backward", "attention", shape=_efficient_backward_shape)
def _efficient_backward(grad: Spec, q: Spec, k: Spec, v: Spec, *rest: Any, **_: Any) -> Work:
    return _backward_work(q, k, v, causal=rest[-1] is True)  # the last argument is left out where it is False
