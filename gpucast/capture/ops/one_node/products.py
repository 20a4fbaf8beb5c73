"""Timed matmuls, convolutions and layers of experts."""

from typing import Literal

import torch

from gpucast.capture.ops.calls import Call, Spec, dense, ordered
from gpucast.capture.ops.lowering import infer
from gpucast.capture.ops.one_node.launches import Format, Launch, aten_launch, fused_launch, in_formats
from gpucast.graph.ir import Experts

aten = torch.ops.aten


def matmul(
    dtype: torch.dtype, m: int, n: int, k: int, transpose: Literal["none", "a", "b"] = "none", accumulate: bool = False
) -> list[Launch]:
    """(m, k) by (k, n). `transpose` names a factor that is stored by columns; `accumulate` adds to the result."""
    a, b = _matrix((m, k), dtype, transpose == "a"), _matrix((k, n), dtype, transpose == "b")
    if accumulate:
        return [aten_launch(aten.addmm.default, dense((m, n), dtype), a, b)]
    return [aten_launch(aten.mm.default, a, b)]


def bmm(dtype: torch.dtype, groups: int, m: int, n: int, k: int) -> list[Launch]:
    return [aten_launch(aten.bmm.default, dense((groups, m, k), dtype), dense((groups, k, n), dtype))]


def linear(dtype: torch.dtype, m: int, n: int, k: int, bias: bool = True, quantise: Format = "plain") -> list[Launch]:
    """Multiply `m` rows of `k` inputs into `n` outputs. The rows are first cast to the weights' format, `quantise`."""
    x, weight = dense((m, k), dtype), _matrix((k, n), dtype, by_columns=True)
    if quantise != "plain":
        if bias:
            raise RuntimeError("a quantised layer has no bias")
        product = in_formats(aten_launch(aten.mm.default, x, weight, weights=[1], made=[0]), {0: quantise, 1: quantise})
        return [*_quantise(x, quantise), product._replace(kernel=product.kernel._replace(op="aten._scaled_mm"))]
    if bias:
        product = aten_launch(aten.addmm.default, dense((n,), dtype), x, weight, weights=[0, 2])
    else:
        product = aten_launch(aten.mm.default, x, weight, weights=[1])
    return [product._replace(views=1)]  # the weight's transpose


def conv(
    dtype: torch.dtype,
    batch: int,
    in_channels: int,
    out_channels: int,
    size: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    width: int = 0,
    kernel_width: int = 0,
    gradient: Literal["none", "input", "weight"] = "none",
) -> list[Launch]:
    """Convolve without a bias. The image and the filter are square, unless `width` and `kernel_width` say otherwise."""
    x = dense((batch, in_channels, size, width or size), dtype)
    weight = dense((out_channels, in_channels, kernel, kernel_width or kernel), dtype)
    settings = (stride,), (padding,), (1,), False, (0,), 1
    if gradient == "none":
        return [aten_launch(aten.convolution.default, x, weight, None, *settings, weights=[1])]
    y = infer(Call(aten.convolution.default, (x, weight, None, *settings), ()))
    arguments = y, x, weight, None, *settings, (gradient == "input", gradient == "weight", False)
    return [aten_launch(aten.convolution_backward.default, *arguments, weights=[2], phase="backward")]


def expert_layer(
    dtype: torch.dtype,
    tokens: int,
    hidden: int,
    width: int,
    experts: int,
    top_k: int,
    experts_read: int,
    shards: int = 1,
    gated: bool = True,
    weights: Format = "plain",
    activations: Format = "plain",
) -> list[Launch]:
    """Return one GPU's kernels of a layer of experts, from the router's logits to the weighted sum of results.

    Args:
        dtype: Of the tokens.
        tokens: Over all GPUs.
        hidden: The width of a token.
        width: The inner width of an expert on this GPU.
        experts: In the whole layer.
        top_k: Experts for each token.
        experts_read: Those on this GPU that get a token, and whose weights are therefore read.
        shards: The GPUs among which the experts are dealt. Each gets an equal share of the routed rows.
        gated: Whether an expert has a gate beside its first matrix.
        weights: Their format.
        activations: The format to which each product's rows are cast first, and so that of its arithmetic.
    """
    rows = -(-tokens * top_k // shards)
    x, routed = dense((tokens, hidden), dtype), dense((rows, hidden), dtype)
    wide, inner = dense((rows, width * (1 + gated)), dtype), dense((rows, width), dtype)
    shares, choices = (dense((tokens, top_k), each) for each in (torch.float32, torch.int32))

    def product(source: Spec, outputs: int, made: bool) -> Launch:
        stack = ordered((experts_read, source.shape[1], outputs), dtype, (1, 2, 0))
        offsets = dense((experts_read,), torch.int32)
        launch = aten_launch(
            aten._grouped_mm.default, source, stack, offsets, weights=[1], made=[0, 2] if made else [2]
        )
        launch = in_formats(launch, {0: activations, 1: weights})
        matrices = Experts(experts_read, launch.tensors[1].size_bytes // experts_read)
        return launch._replace(kernel=launch.kernel._replace(experts=matrices, launches=1))

    return [
        fused_launch("route", "sort", [dense((tokens, experts), dtype)], [shares, choices]),
        *_quantise(x, activations),
        product(routed, wide.shape[1], made=activations != "plain"),
        fused_launch("silu_mul" if gated else "squared_relu", "elementwise", [wide], [inner], made=[0]),
        *_quantise(inner, activations, made=True),
        product(inner, hidden, made=True),
        fused_launch("weighted_sum", "reduce", [routed, shares], [x], made=[0, 1]),
    ]


def _matrix(shape: tuple[int, int], dtype: torch.dtype, by_columns: bool) -> Spec:
    return ordered(shape, dtype, (0, 1) if by_columns else (1, 0))


def _quantise(x: Spec, to: Format, made: bool = False) -> list[Launch]:
    if to == "plain":
        return []
    return [in_formats(fused_launch("quantise", "cast", [x], [x], made=[0] if made else []), {1: to})]
