"""Norms, softmax and pooling, whose kernels all need dense inputs."""

from typing import Any

import torch

from gpucast.capture.ops.calls import Spec, dense, masked
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import register


def _on_dense_rows(launcher: Launcher) -> None:
    _launch_dense(launcher, channels_last=False)


def _on_dense_images(launcher: Launcher) -> None:
    """There is a kernel for each of the two layouts, and the input's decides."""
    _launch_dense(launcher, _main_input(launcher).suggests_channels_last())


def _main_input(launcher: Launcher) -> Spec:
    return launcher.slots["backward" in launcher.call.name]  # after its gradient, if there is one


def _launch_dense(launcher: Launcher, channels_last: bool) -> None:
    main = 1 + ("backward" in launcher.call.name)
    launcher.launch([launcher.densify(slot, channels_last) for slot in launcher.reads[:main]] + launcher.reads[main:])


def _statistics_dtype(x: Spec) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _batch_norm(x: Spec, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> tuple:
    statistic = dense((x.shape[1] if training else 0,), _statistics_dtype(x))
    return dense(x.shape, x.dtype, x.suggests_channels_last()), statistic, statistic


def _batch_norm_backward(grad: Spec, x: Spec, weight: Spec | None, *rest: Any) -> tuple:
    return masked((dense(x.shape, x.dtype, x.suggests_channels_last()), weight, weight), rest[-1])


register("native_batch_norm", "batch_norm", shape=_batch_norm, kernels=_on_dense_images)
register("native_batch_norm_backward", "batch_norm", shape=_batch_norm_backward, kernels=_on_dense_images)
register("native_batch_norm_legit native_batch_norm_legit_no_training", "batch_norm", kernels=_on_dense_images)


def _layer_norm(x: Spec, shape: tuple[int, ...], weight: Any = None, *rest: Any) -> tuple:
    if x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"a norm over {list(shape)} got an input of shape {list(x.shape)}")
    statistic = dense(x.shape[: -len(shape)] + (1,) * len(shape), _statistics_dtype(x))
    has_mean = len(rest) == 2
    return dense(x.shape, x.dtype), *[statistic] * (1 + has_mean)


def _layer_norm_backward(grad: Spec, x: Spec, shape: tuple[int, ...], *rest: Any) -> tuple:
    mask = rest[-1]
    return masked((dense(x.shape, x.dtype), *[dense(shape, x.dtype)] * (len(mask) - 1)), mask)


register("native_layer_norm _fused_rms_norm", "layer_norm", shape=_layer_norm, kernels=_on_dense_rows)
register(
    "native_layer_norm_backward _fused_rms_norm_backward",
    "layer_norm",
    shape=_layer_norm_backward,
    kernels=_on_dense_rows,
)


def _weight_norm_backward(grad: Spec, direction: Spec, length: Spec, *_: Any) -> tuple:
    return dense(direction.shape, direction.dtype), dense(length.shape, length.dtype)


register("weight_norm_interface", "layer_norm", kernels=_on_dense_rows)
register("_weight_norm_interface_backward", "layer_norm", shape=_weight_norm_backward, kernels=_on_dense_rows)


def _group_norm(
    x: Spec, weight: Any, bias: Any, batch: int, channels: int, pixels: int, groups: int, _: float
) -> tuple:
    statistic = dense((batch, groups), x.dtype)
    return dense(x.shape, x.dtype, not x.is_dense() and x.suggests_channels_last()), statistic, statistic


register("native_group_norm", "group_norm", shape=_group_norm, kernels=_on_dense_images)


def _softmax(x: Spec, dim: int, half_to_float: bool) -> Spec:
    return dense(x.shape, torch.float32 if half_to_float else x.dtype)


def _softmax_backward(grad: Spec, output: Spec, dim: int, input_dtype: torch.dtype) -> Spec:
    return dense(grad.shape, input_dtype)


register("_softmax _log_softmax", "softmax", shape=_softmax, kernels=_on_dense_rows)
register(
    "_softmax_backward_data _log_softmax_backward_data", "softmax", shape=_softmax_backward, kernels=_on_dense_rows
)
register("softmax log_softmax safe_softmax", "softmax", kernels=_on_dense_rows)


def _average_pool(launcher: Launcher) -> None:
    if "backward" in launcher.call.name:  # the input only lends its shape and layout
        launcher.launch([launcher.densify(0, _main_input(launcher).suggests_channels_last())])
    else:
        _on_dense_images(launcher)


register("avg_pool adaptive_avg_pool", "pool", kernels=_average_pool)
register(
    "max_pool max_pool_with_indices adaptive_max_pool fractional_max_pool max_unpool", "pool", kernels=_on_dense_images
)
