"""The choices that PyTorch makes for CUDA tensors inside composite operators, made for meta tensors.

Each rewrite takes the operator's arguments and returns its result, or None to leave the call alone.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpucast.capture.ops import torch_private
from gpucast.capture.trace.on_cpu import RECURRENT_MODES

aten = torch.ops.aten


def _dropout(x: Tensor, probability: float, training: bool) -> Tensor | None:
    return aten.native_dropout(x, probability, training)[0] if training and 0 < probability < 1 else None


def _softmax(kernel: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | None:
    return kernel(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
        with torch_private.below_autograd():  # above autograd, the operator falls apart on meta tensors
            result, rstd = aten._fused_rms_norm(x, shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        ctx.shape = shape
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, rstd, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        grad_x, grad_weight = aten._fused_rms_norm_backward(grad, x, ctx.shape, rstd, weight, wanted)
        return grad_x, None, grad_weight, None


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor | None:
    return _RmsNorm.apply(x, shape, weight, eps) if weight is None or weight.dtype == x.dtype else None


def _recurrent(mode: str, packed: bool, x: Tensor, *rest: Any) -> tuple:
    if packed:
        sizes, state, weights, _, layers, dropout, training, bidirectional = rest
        batch_sizes, batch_first = sizes.tolist(), False
    else:
        state, weights, _, layers, dropout, training, bidirectional, batch_first = rest
        batch_sizes = []
    h, c = state if mode == "lstm" else (state, None)
    hidden = (h if c is None else c).shape[-1]
    projection = h.shape[-1] if h.shape[-1] != hidden else 0
    per_layer = len(weights) // (layers * (1 + bidirectional))
    settings = RECURRENT_MODES.index(mode), hidden, projection, layers, batch_first, dropout, training, bidirectional
    output, h, c, *_ = aten._cudnn_rnn(x, weights, per_layer, None, h, c, *settings, batch_sizes, None)
    return (output, h, c) if mode == "lstm" else (output, h)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Pack a sequence with one slice for each run of equal batches. ATen cannot read lengths from a meta tensor."""
    x = x.transpose(0, 1) if batch_first else x
    ends = lengths.tolist()
    sizes, slices, start = [], [], 0
    for batch, end in reversed(list(enumerate(ends, 1))):
        if end > start:
            slices.append(x[start:end, :batch].flatten(0, 1))
            sizes += [batch] * (end - start)
            start = end
    return torch.cat(slices), torch.tensor(sizes)


def _multi_head_attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> tuple:
    """The fast path of `nn.MultiheadAttention`, which is for self-attention only."""
    defaults = (None, True, True, None)[len(rest) - 4 :]
    qkv_weight, qkv_bias, weight, bias, mask, need_weights, average, _ = rest + defaults
    weights = None
    if mask is None and not need_weights and width // heads % 8 == 0:
        q, k, v = functional.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(q, k, v)
    else:
        # One kernel adds the bias and splits the heads, and the softmax applies the mask itself.
        qkv = functional.linear(query, qkv_weight).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        q, k, v = qkv.contiguous()
        weights = (q @ k.mT).softmax(-1)
        context = weights @ v
    result = functional.linear(context.transpose(1, 2).flatten(2), weight, bias)
    if weights is None or not need_weights:
        return result, None
    return result, weights.mean(1) if average else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    attention, (gelu, norm_first, eps), norms, (up, up_bias, down, down_bias) = (
        rest[:4],
        rest[4:7],
        rest[7:11],
        rest[11:15],
    )
    mask = rest[15] if len(rest) > 15 else None

    def attend(h: Tensor) -> Tensor:
        return _multi_head_attention(h, h, h, width, heads, *attention, mask, False)[0]

    def feed_forward(h: Tensor) -> Tensor:
        hidden = aten._addmm_activation(up_bias, h.flatten(0, 1), up.t(), use_gelu=gelu)
        return functional.linear(hidden, down, down_bias).view(h.shape)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        norm = functools.partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = block(norm(x)).add_(x) if norm_first else norm(block(x).add_(x))
    return x


REWRITES: dict[str, Callable[..., Any]] = {
    "_pack_padded_sequence": _pack,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "dropout": _dropout,
    "softmax.int": functools.partial(_softmax, aten._softmax),
    "log_softmax.int": functools.partial(_softmax, aten._log_softmax),
    "rms_norm": _rms_norm,
    **{f"{mode}.input": functools.partial(_recurrent, mode, False) for mode in RECURRENT_MODES},
    **{f"{mode}.data": functools.partial(_recurrent, mode, True) for mode in RECURRENT_MODES},
}
