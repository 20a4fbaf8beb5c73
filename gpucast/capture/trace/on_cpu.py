"""Running a traced operator on the CPU, which lacks some of CUDA's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpucast.capture.ops.calls import HALVES
from gpucast.capture.trace.structural_copy import map_tensors

aten = torch.ops.aten
RECURRENT_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in cuDNN's order


def run_on_cpu(op: Any, args: list, kwargs: dict[str, Any]) -> Any:
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    if op in _STAND_INS:
        # Half precision is slow on most CPUs, and the caller casts the result back.
        args = map_tensors(lambda x: x.float() if x.dtype in HALVES else x, args)
        return (_STAND_INS[op] or op)(*args, **kwargs)
    return op(*args, **kwargs)


def _flash(q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, causal: bool = False, scale: Any = None) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def _biased(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, keep: bool, dropout: float = 0.0, causal: bool = False, **scale: Any
) -> Tensor:
    return functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=True, **scale)


def _recurrent(x: Tensor, weights: list, per_layer: int, flat: Any, h: Tensor, c: Any, *settings: Any) -> tuple:
    mode, _, _, layers, batch_first, _, _, bidirectional, batch_sizes, _ = settings
    state = h if c is None else [h, c]
    shared = weights, per_layer >= 4, layers, 0.0, False, bidirectional
    op = getattr(torch, RECURRENT_MODES[mode])
    return op(x, torch.tensor(batch_sizes), state, *shared) if batch_sizes else op(x, state, *shared, batch_first)


_STAND_INS: dict[Any, Any] = {
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_efficient_attention.default: _biased,
    aten._scaled_dot_product_cudnn_attention.default: _biased,
    aten._cudnn_rnn.default: _recurrent,
    aten.histc.default: lambda x, *bins: x.double().histc(*bins),  # CUDA also counts integers
    aten._softmax.default: lambda x, dim, _: x.softmax(dim),
    aten._log_softmax.default: lambda x, dim, _: x.log_softmax(dim),
    **dict.fromkeys([aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default]),
}
