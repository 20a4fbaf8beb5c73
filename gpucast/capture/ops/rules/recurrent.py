"""cuDNN's recurrent layers: one operator for all of a module's layers and steps."""

from typing import Any

from gpucast.capture.ops.calls import Spec, dense, masked, ordered
from gpucast.capture.ops.registry import Work, register


def _work(x: Spec, weights: tuple[Spec, ...], per_layer: int, h: Spec, passes: int) -> Work:
    tokens, batch = x.numel // x.shape[-1], h.shape[1]
    steps = -(-tokens // batch)
    flops = passes * 2 * tokens * sum(weight.numel for weight in weights if len(weight.shape) == 2)
    cells = len(weights) // per_layer
    # Each layer and direction projects all its inputs at once, then takes a product and a gate kernel per step.
    gates, width = weights[1].shape
    return Work(flops, (1, batch, gates, width), launches=cells * (2 * steps + passes))


def _shape(x: Spec, weights: tuple, per_layer: int, flat: Any, h: Spec, c: Spec | None, *settings: Any) -> tuple:
    _, hidden, _, layers, batch_first, _, training, bidirectional, _, _ = settings
    directions = 1 + bidirectional
    tokens = x.numel // x.shape[-1]
    if x.shape[-1] != weights[0].shape[1]:
        raise RuntimeError(f"a recurrent layer of {weights[0].shape[1]} inputs got a shape of {list(x.shape)}")
    # cuDNN keeps every gate and the hidden state of every step for the backward pass.
    reserve = dense((training * tokens * layers * directions * (weights[0].shape[0] + hidden),), x.dtype)
    output = dense((*x.shape[:-1], directions * h.shape[-1]), x.dtype)
    if batch_first and len(x.shape) == 3:  # a transposed view of cuDNN's result
        output = ordered(output.shape, x.dtype, (2, 0, 1))
    nothing = dense((0,), x.dtype)
    return output, dense(h.shape, x.dtype), dense(c.shape, x.dtype) if c else nothing, reserve, nothing


@register("_cudnn_rnn", "recurrent", shape=_shape)
def _forward(x: Spec, weights: tuple, per_layer: int, flat: Any, h: Spec, *_: Any) -> Work:
    return _work(x, weights, per_layer, h, passes=1)


def _backward_shape(x: Spec, weights: tuple, per_layer: int, flat: Any, h: Spec, c: Spec | None, *rest: Any) -> tuple:
    return *masked((dense(x.shape, x.dtype), h, c), rest[-1][:3]), weights


@register("_cudnn_rnn_backward", "recurrent", shape=_backward_shape)
def _backward(x: Spec, weights: tuple, per_layer: int, flat: Any, h: Spec, *_: Any) -> Work:
    return _work(x, weights, per_layer, h, passes=2)
