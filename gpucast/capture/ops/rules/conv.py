"""Convolutions, as cuDNN and PyTorch's depthwise kernel run them."""

import math
from typing import Any

import torch

from gpucast.capture.ops.calls import Spec, check_dtypes, dense, masked
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import Work, register
from gpucast.graph.ir import Conv, ConvGradient

aten = torch.ops.aten


def _is_channels_last(x: Spec, weight: Spec) -> bool:
    return x.suggests_channels_last() or weight.suggests_channels_last()


def _work(y: Spec, x: Spec, weight: Spec, settings: tuple, gradient: ConvGradient = "none") -> Work:
    """The convolution from `x` to `y`, or one of its gradients, which has the same FLOPs."""
    stride, _, dilation, transposed, _, groups = settings[:6]
    area = math.prod(weight.shape[2:])
    # A transposed convolution is the input gradient of a plain one, so its work follows its input.
    source = x if transposed else y
    rows = source.numel // source.shape[1]
    narrow, deep = weight.shape[0] // groups, weight.shape[1] * area
    m, n, k = (rows, deep, narrow) if transposed else (rows, narrow, deep)
    if gradient == "input":
        n, k = (k, n) if transposed else (weight.shape[1], narrow * area)
        m = x.numel // x.shape[1]
    elif gradient == "weight":
        m, n, k = narrow, deep, rows
    pixels, last = math.prod(y.shape[2:]), _is_channels_last(x, weight)
    conv = Conv(x.shape[1], y.shape[1], groups, area, max(stride), max(dilation), pixels, last, transposed)
    return Work(2 * groups * rows * narrow * deep, (groups, m, n, k), conv, gradient)


def _shape(x: Spec, weight: Spec, bias: Spec | None, *settings: Any) -> Spec:
    stride, padding, dilation, transposed, output_padding, groups = settings[:6]
    check_dtypes(x, weight)
    wide, narrow = weight.shape[0], weight.shape[1] * groups
    in_channels, out_channels = (wide, narrow) if transposed else (narrow, wide)
    if len(x.shape) != len(weight.shape) or x.shape[1] != in_channels:
        raise RuntimeError(f"a convolution of {in_channels} input channels got an input of shape {list(x.shape)}")
    sizes = []
    for dim, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step, pad, spread, extra = (each[dim % len(each)] for each in (stride, padding, dilation, output_padding))
        reach = spread * (kernel - 1) + 1
        sizes.append(
            (size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1
        )
    if min(sizes) < 1:
        raise RuntimeError(f"an input of {list(x.shape[2:])} is too small for a kernel of {list(weight.shape[2:])}")
    return dense((x.shape[0], out_channels, *sizes), x.dtype, _is_channels_last(x, weight))


def _kernels(launcher: Launcher) -> None:
    (x, weight, bias), settings = launcher.call.args[:3], launcher.call.args[3:]
    _, _, dilation, transposed, _, groups = settings[:6]
    last, result = _is_channels_last(x, weight), launcher.writes[0]
    reads = [launcher.densify(0, last), launcher.densify(1, last)]
    # PyTorch's own depthwise kernel adds the bias itself. cuDNN takes channels-last and small fp16 filters.
    small = x.dtype == torch.float16 and max(dilation) == 1 and weight.shape[2:] in ((1, 1), (3, 3), (5, 5))
    native = 1 < groups == x.shape[1] and not (transposed or last or small)
    launcher.launch([*reads, 2] if bias and native else reads, work=_work(launcher.slots[result], x, weight, settings))
    if bias and not native:
        launcher.slots[2] = dense(bias.shape + (1,) * (len(x.shape) - 2), bias.dtype)
        launcher.launch([result, 2], op=aten.add_.Tensor)


register("convolution _convolution", "conv", shape=_shape, kernels=_kernels)


def _backward_shape(grad: Spec, x: Spec, weight: Spec, *settings: Any) -> tuple:
    last = _is_channels_last(x, weight)
    results = dense(x.shape, x.dtype, last), dense(weight.shape, x.dtype, last), dense(grad.shape[1:2], x.dtype)
    return masked(results, settings[-1])


def _backward_kernels(launcher: Launcher) -> None:
    (y, x, weight), settings = launcher.call.args[:3], launcher.call.args[4:]
    wants_input, wants_weight, wants_bias = settings[-1]
    last, results = _is_channels_last(x, weight), iter(launcher.writes)
    grad = launcher.densify(0, last)
    if wants_input:
        launcher.launch([grad, launcher.densify(2, last)], [next(results)], work=_work(y, x, weight, settings, "input"))
    if wants_weight:
        launcher.launch(
            [grad, launcher.densify(1, last)], [next(results)], work=_work(y, x, weight, settings, "weight")
        )
    if wants_bias:
        launcher.launch([grad], [next(results)], op=aten.sum.dim_IntList)


register("convolution_backward", "conv", shape=_backward_shape, kernels=_backward_kernels)
