"""Kernels that make each value on its own: activations, fills and random numbers.

An operator that PyTorch tags as pointwise needs no entry.
"""

from typing import Any

import torch

from gpucast.capture.ops.calls import Spec
from gpucast.capture.ops.registry import register
from gpucast.capture.ops.strides import copy_of, like


def _activation(x: Spec, *_: Any) -> Spec:
    return like([x], x.shape, x.dtype)


def _activation_backward(grad: Spec, x: Spec, *_: Any) -> Spec:
    return like([grad, x], x.shape, x.dtype)


def _relu_backward(grad: Spec, x: Spec, threshold: float) -> Spec:
    return like([x, grad], x.shape, grad.dtype)


register("hardswish hardsigmoid hardtanh", "elementwise", shape=_activation)
register("hardswish_backward hardsigmoid_backward hardtanh_backward", "elementwise", shape=_activation_backward)
register("threshold_backward", "elementwise", shape=_relu_backward)
register(
    """gelu silu mish elu celu leaky_relu prelu_kernel softplus glu log_sigmoid threshold hardshrink softshrink
    rrelu_with_noise masked_fill where tril triu floor_divide rsub complex polar isin bucketize searchsorted addr
    linalg_cross thnn_fused_lstm_cell thnn_fused_gru_cell""",
    "elementwise",
)

register("zeros ones full arange linspace logspace eye scalar_tensor tril_indices triu_indices", "fill")
register("fill zero zeros_like ones_like full_like new_zeros new_ones new_full", "fill", reads_first=False)
# These allocate, and launch nothing.
register("empty empty_strided empty_permuted", "fill", kernels=lambda _: None)
register("empty_like new_empty new_empty_strided", "fill", kernels=lambda _: None, reads_first=False)


def _dropout(x: Spec, *_: Any) -> tuple:
    return copy_of(x, x.dtype), copy_of(x, torch.bool)


register("native_dropout", "random", shape=_dropout)
register("bernoulli uniform normal random exponential rand randn randint randperm multinomial", "random")
register(
    "bernoulli_ uniform_ normal_ random_ exponential_ rand_like randn_like randint_like", "random", reads_first=False
)
