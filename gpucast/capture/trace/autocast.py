"""CUDA's autocast, and its choice of kernels, for meta tensors.

The handlers sit on a dispatch key of their own, where autocast's do: above autograd, and inside composite operators
too. So autograd itself supplies the casts of the backward pass, and what is saved for it. The key is that of a device
that PyTorch no longer supports, and is switched on only in the tracing thread.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpucast.capture.ops import torch_private
from gpucast.capture.trace.attention import attend
from gpucast.capture.trace.on_cpu import RECURRENT_MODES
from gpucast.capture.trace.rewrites import REWRITES
from gpucast.capture.trace.structural_copy import map_tensors
from gpucast.capture.trace.tracer import Tracer

_KEY = "AutocastIPU"

# The lists of ATen/autocast_mode.h, and `binary_cross_entropy_banned` of autocast_mode.cpp.
_LISTS = {
    "lower": """_convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc cudnn_convolution
        cudnn_convolution_transpose conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution
        prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
        linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention """
    + " ".join(f"{mode}.input {mode}.data" for mode in RECURRENT_MODES),
    "float32": """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
        nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits linalg_matrix_sqrth dist pdist cdist renorm logsumexp upsample_nearest1d
        _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
        upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim""",
    "float32_result": """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
        linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList""",
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
    "refused": "binary_cross_entropy",
}
POLICIES = {name: policy for policy, names in _LISTS.items() for name in names.split()}


class _State(threading.local):
    tracer: Tracer
    casts: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]]  # of weights, kept until autocast ends
    inside = False  # an operator that autocast has handled


_state = _State()


@contextlib.contextmanager
def as_cuda(tracer: Tracer, autocast_dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast's state is CUDA's own, which a model can read and change as usual."""
    _install()
    if hasattr(torch.ops.torchvision, "nms"):
        _install_torchvision()
    _state.tracer, _state.casts = tracer, {}
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", autocast_dtype is not None)
    torch.set_autocast_dtype("cuda", autocast_dtype or torch.float16)
    try:
        with torch_private.with_dispatch_key(torch_private.dispatch_key(_KEY)):
            yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)
        del _state.tracer, _state.casts


def leave_autocast() -> None:
    torch.set_autocast_enabled("cuda", False)
    _state.casts.clear()


@functools.cache
def _install() -> list[torch.library.Library]:
    others, handled = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    rewrites = {**REWRITES, "scaled_dot_product_attention": _attend}
    for name in {*POLICIES, *rewrites}:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is None:  # this version of PyTorch lacks it
            continue
        handler = functools.partial(_handle, op, POLICIES.get(name), rewrites.get(name))
        handled.impl(name, handler, _KEY, with_keyset=True)
    return [others, handled]  # the handlers last as long as these do


@functools.cache
def _install_torchvision() -> torch.library.Library:
    library = torch.library.Library("torchvision", "IMPL")
    for name in ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"):
        handler = functools.partial(_in_float32, getattr(torch.ops.torchvision, name).default)
        library.impl(name, handler, _KEY, with_keyset=True)
    return library


def _attend(*args: Any, **kwargs: Any) -> Tensor | None:
    return attend(_state.tracer.choices, *args, **kwargs)


def _in_float32(op: Any, keys: Any, /, *args: Any) -> Any:
    """torchvision's operators compute in float32 under autocast, and return their input's dtype."""
    return map_tensors(lambda x: _cast(x, args[0].dtype), _handle(op, "float32", None, keys, *args))


def _handle(op: Any, policy: str | None, rewrite: Callable | None, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = _state
    inside = state.inside
    try:
        if policy and not inside and torch.is_autocast_enabled("cuda"):
            state.inside = True
            args, kwargs = _apply(op, policy, args, kwargs)
        result = rewrite(*args, **kwargs) if rewrite and args[0].is_meta else None
        if result is not None:
            return result
        return op.redispatch(keys.remove(torch_private.dispatch_key(_KEY)), *args, **kwargs)
    finally:
        state.inside = inside


def _eligible(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64 and (x.is_meta or x.dim() > 0)


def _apply(op: Any, policy: str, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if policy == "refused":
        raise RuntimeError(
            "On a GPU, autocast refuses binary_cross_entropy and BCELoss. Use binary_cross_entropy_with_logits or "
            "BCEWithLogitsLoss on the scores before the sigmoid, or a precision without amp"
        )
    if policy == "float32_result":
        if not _eligible(args[0]):
            return args, kwargs
        if torch_private.schema(op).arguments[-1].kwarg_only:
            return args, {**kwargs, "dtype": kwargs.get("dtype") or torch.float32}
        return (*args, torch.float32)[:3], kwargs
    dtype = torch.get_autocast_dtype("cuda")
    if policy == "float32" or (policy == "widest" and any(_eligible(x) and x.dtype == torch.float32 for x in args)):
        dtype = torch.float32
    return tuple(_cast(x, dtype) for x in args), kwargs


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, list):
        return [_cast(item, dtype) for item in x]
    if not _eligible(x) or x.dtype == dtype:
        return x
    is_weight = x.dtype == torch.float32 and x.requires_grad and x.is_leaf and not torch_private.is_view(x)
    if not is_weight:
        return x.to(dtype)
    # A copy made without gradients, as in a reentrant checkpoint, cannot serve a call that needs them.
    cached = _state.casts.get((id(x), dtype))
    if cached and (cached[1].requires_grad or not torch.is_grad_enabled()):
        return cached[1]
    copy = x.to(dtype)
    _state.tracer.buffer(copy).role = "autocast"
    if _state.tracer.phase == "forward":
        _state.casts[id(x), dtype] = x, copy
    return copy
