"""`scaled_dot_product_attention` as a GPU runs it: the back end's first kernel that takes the call.

The conditions follow `cuda/sdp_utils.cpp`, and the work around each kernel `attention.cpp`, both in PyTorch's
`aten/src/ATen/native/transformers`. Where the user names a library, a call that it cannot take is refused.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpucast.capture.ops.calls import HALVES, dtype_name
from gpucast.errors import GpucastError
from gpucast.graph.backend import ATTENTION_LIBRARIES, Backend, Choices

aten = torch.ops.aten

_WIDEST_HEAD = 256  # of flash attention, and of cuDNN's forward pass
_CUDNN_WIDEST_TRAINED_HEAD = 128
_CUDNN_WIDER_TRAINED_HEADS = ((192, 128), (256, 256))  # of keys and of values
_FLASH3_UNEVEN_HEADS = (192, 128)  # those of latent attention
_CUDNN_DROPOUT_STEP = 1 / 16
_MASK_ALIGNMENT = 8


class _Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    scale: float | None
    enable_gqa: bool

    @property
    def is_trained(self) -> bool:
        tensors = self.q, self.k, self.v, self.mask
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def attend(
    choices: Choices,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The result, or None for a call that is empty or wrong, which is left to PyTorch."""
    if any(x.dtype != q.dtype or x.dim() < 2 or not x.numel() for x in (q, k, v)):
        return None
    call = _Attention(q, k, v, mask, dropout, causal, scale, enable_gqa)
    if (attention := choices.backend.attention) in ATTENTION_LIBRARIES:
        if fault := _fault(call, attention):
            raise GpucastError(f"The attention library {attention} {fault}, or leave attention out.")
        return choices.choose(lambda backend: _library_kernel(call, attention, backend))(call)
    may_fuse = attention != "explicit" and _is_fusible(call)
    kernel = choices.choose(lambda backend: _fused_kernel(call, backend)) if may_fuse else None
    return kernel(call) if kernel else _math(call, keep_half=attention != "fused")


def _is_fusible(call: _Attention) -> bool:
    """What every fused kernel asks."""
    q, k, v = call[:3]
    if any(x.dim() != 4 or x.stride(-1) != 1 or len(x) != len(q) for x in (q, k, v)):
        return False
    heads, key_heads = q.shape[1], k.shape[1]
    heads_match = key_heads == heads or (call.enable_gqa and heads % key_heads == 0)
    sizes_match = k.shape[-1] == q.shape[-1] and k.shape[1:3] == v.shape[1:3]
    return heads_match and sizes_match and q.dtype in (*HALVES, torch.float32)


def _fused_kernel(call: _Attention, backend: Backend) -> Callable[[_Attention], Tensor] | None:
    if backend.cudnn_attention and _suits_cudnn(call):
        return _cudnn
    if backend.flash_attention and _suits_flash(call):
        return _flash
    return _efficient if _suits_efficient(call, backend) else None


def _fault(call: _Attention, library: str) -> str | None:
    """Why the library has no kernel for this call, with what would do instead."""
    q, k, v, mask, dropout, causal = call[:6]
    heads = f"heads of {q.shape[-1]}" + f" with values of {v.shape[-1]}" * (v.shape[-1] != q.shape[-1])
    if q.dtype not in HALVES:
        return f"takes only 16-bit inputs, and these are {dtype_name(q.dtype)}. Choose a precision such as bf16"
    if not _is_fusible(call):
        return "takes only tensors of batch, heads, positions and width, which these are not. Choose fused"
    if library == "cudnn":
        if not _suits_cudnn(call._replace(mask=None, dropout=0.0)):
            return f"has no kernel for {heads} in this step. Choose flash2"
        return None if _suits_cudnn(call._replace(dropout=0.0)) else "has no kernel for this mask. Choose fused"
    if mask is not None or (causal and q.shape[2] != k.shape[2]):
        return "takes no mask but the causal one and a sliding window, and this model has another. Choose cudnn"
    if not v.shape[-1] <= q.shape[-1] <= _WIDEST_HEAD:
        return f"has no kernel for {heads}. Choose fused"
    return "has no dropout. Choose flash2" if library == "flash3" and dropout else None


def _library_kernel(call: _Attention, library: str, backend: Backend) -> Callable[[_Attention], Tensor]:
    """The operator of PyTorch that the library's kernel is priced as.

    What sets kernels apart is whether they use the asynchronous tensor cores of Hopper and Blackwell. flash-attn 3
    does, as cuDNN does on those GPUs. On earlier ones cuDNN has the same instructions as PyTorch's other kernels.
    """
    widths = call.q.shape[-1], call.v.shape[-1]
    if library == "cudnn":
        return _cudnn if backend.cudnn_attention else _flash if _suits_flash(call) else _efficient
    if library == "flash2":
        return _flash_with_even_heads
    return _cudnn if widths == _FLASH3_UNEVEN_HEADS else _cudnn_with_even_heads


def _with_even_heads(kernel: Callable[[_Attention], Tensor], call: _Attention) -> Tensor:
    """Narrow values are padded to the width of the keys, as transformers does for flash-attn."""
    width, missing = call.v.shape[-1], call.q.shape[-1] - call.v.shape[-1]
    return kernel(call._replace(v=functional.pad(call.v, (0, missing))))[..., :width] if missing else kernel(call)


def _suits_cudnn(call: _Attention) -> bool:
    q, k, v, mask, dropout = call[:5]
    widths = q.shape[-1], v.shape[-1]
    widest = _CUDNN_WIDEST_TRAINED_HEAD if call.is_trained else _WIDEST_HEAD
    return (
        q.dtype in HALVES
        and (widths in _CUDNN_WIDER_TRAINED_HEADS or all(width <= widest and width % 8 == 0 for width in widths))
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
        and k.shape[2] > 1
        and (not dropout or (q.shape[2] > 1 and dropout % _CUDNN_DROPOUT_STEP == 0))
    )


def _suits_flash(call: _Attention) -> bool:
    q, k, v, mask = call[:4]
    is_square = q.shape[2] == k.shape[2]
    fits = q.dtype in HALVES and q.shape[-1] == v.shape[-1] <= _WIDEST_HEAD
    return fits and mask is None and (is_square or not call.causal)


def _suits_efficient(call: _Attention, backend: Backend) -> bool:
    q, k, v = call[:3]
    alignment = getattr(backend.efficient_alignment, dtype_name(q.dtype))
    takes_heads = q.shape[1] == k.shape[1] or backend.efficient_grouped_queries
    return takes_heads and alignment > 0 and q.shape[-1] % alignment == v.shape[-1] % alignment == 0


def _additive(mask: Tensor | None, like: Tensor) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=like.dtype, device=like.device))


def _cudnn(call: _Attention) -> Tensor:
    q, k, v, mask, dropout, causal, scale, _ = call
    bias = _additive(mask, q)
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, call.is_trained, dropout, causal, scale=scale)[0]


def _flash(call: _Attention) -> Tensor:
    q, k, v, _, dropout, causal, scale, _ = call
    width = q.shape[-1]
    if width % 8:
        q, k, v = (functional.pad(x, (0, -width % 8)) for x in (q, k, v))
    result = aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale or width**-0.5)[0]
    return result[..., :width] if width % 8 else result


_flash_with_even_heads, _cudnn_with_even_heads = (partial(_with_even_heads, kernel) for kernel in (_flash, _cudnn))


def _efficient(call: _Attention) -> Tensor:
    q, k, v, mask, dropout, causal, scale, _ = call
    bias = _additive(mask, q)
    if bias is not None:
        keys = bias.shape[-1]
        if bias.stride(-1) != 1 or any(step % _MASK_ALIGNMENT for step in bias.stride()[:-1]):
            bias = functional.pad(bias, (0, _MASK_ALIGNMENT - keys % _MASK_ALIGNMENT))[..., :keys]
        bias = bias.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, call.is_trained, dropout, causal, scale=scale)[0]


def _math(call: _Attention, keep_half: bool) -> Tensor:
    """Plain matmuls around a stored matrix of scores. PyTorch's own takes `keep_half` from a process-wide flag."""
    dtype, bias = call.q.dtype, _additive(call.mask, call.q)
    q, k, v = (x.float() if dtype in HALVES and not keep_half else x for x in call[:3])
    factor = abs(call.scale or q.shape[-1] ** -0.5) ** 0.5
    scaled = aten.mul.Scalar(q, factor)
    if call.causal:
        if bias is not None:
            raise RuntimeError("scaled_dot_product_attention takes attn_mask or is_causal, and not both")
        bias = _additive(torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril(), q)
    keys, values = k, v
    if call.enable_gqa and not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        keys, values = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = scaled @ aten.mul.Scalar(keys.mT, factor)
    if bias is not None:
        scores = scores + bias
    scores = aten._safe_softmax(scores, -1)
    if call.dropout:
        scores = functional.dropout(scores, call.dropout)
    _unused = scores.to(dtype)  # PyTorch casts them for callers that want them
    return (scores @ values).to(dtype)
