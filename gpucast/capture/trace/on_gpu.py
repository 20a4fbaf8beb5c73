"""The Python functions of PyTorch that treat meta tensors unlike CUDA ones, mended for the tracing thread.

Code written on a laptop says "cpu" and code written on a server says "cuda". Both mean the model's device here.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gpucast.capture.ops import torch_private
from gpucast.capture.ops.calls import META
from gpucast.capture.trace import sparse
from gpucast.capture.trace.higher_order import run_higher_order
from gpucast.capture.trace.legacy_types import dtype_of, legacy_types
from gpucast.capture.trace.patching import Patches, ignored, patched
from gpucast.capture.trace.sparse import LOOKUPS, SparseGradients

HOST_COPY_WARNING = "The model copies tensors to the host. The copies are left out, and later work counts as the GPU's."

_CUDA = torch.device("cuda", 0)
_FACTORIES = "arange empty eye full linspace logspace ones rand randint randn randperm zeros"
_WINDOWS = "bartlett_window blackman_window hamming_window hann_window kaiser_window"
# Where these libraries ask for a GPU, it is to call a kernel from outside PyTorch, which a meta tensor cannot take.
_KEEP_TO_META = {"gpucast", "timm", "torch", "torch_geometric", "torchvision", "transformers"}


class OnGpu(TorchFunctionMode):
    def __init__(self, warn: Callable[[str], None], sparse_gradients: SparseGradients, claim_cuda: bool) -> None:
        """With `claim_cuda`, code that asks whether it runs on a GPU is told that it does."""
        super().__init__()
        self._warn, self._sparse_gradients, self._claim_cuda = warn, sparse_gradients, claim_cuda
        self.was_asked = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if rule := _RULES.get(func):
            return rule(func, *args, **kwargs)
        if func in _QUESTIONS:
            return self._answer(func, args[0], sys._getframe(1))
        if func is Tensor.cpu:
            if args[0].is_meta:
                self._warn(HOST_COPY_WARNING)
            return args[0]
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": META}
        elif kwargs.get("sparse") and func in LOOKUPS:
            return self._sparse_gradients.look_up(func, *args, **kwargs)
        elif torch_private.is_higher_order(func) and func.name() != "custom_function_call":  # vmap runs that itself
            with self:  # the functions that it is given are the model's code
                return run_higher_order(func.name(), self._warn, *args, **kwargs)
        elif types and sparse.is_product(func, types):
            self._warn(sparse.SPARSE_WARNING)
        return func(*args, **kwargs)

    def _answer(self, question: Any, tensor: Tensor, caller: FrameType) -> Any:
        on_gpu = _QUESTIONS[question]
        if tensor.is_meta:
            if on_gpu is _CUDA and torch_private.checks_for_fast_path(caller):
                return on_gpu
            # A device that is only passed on had better stay meta, which every function takes.
            if (on_gpu is not _CUDA or _names_a_device(caller.f_code)) and self._claims_cuda_to(caller):
                return on_gpu
        return question(tensor)

    def _claims_cuda_to(self, caller: FrameType) -> bool:
        claims = self._claim_cuda and _library(caller) not in _KEEP_TO_META
        self.was_asked |= claims
        return claims

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Enter the mode, and patch the functions that do not pass through it."""

        def is_available(original: Callable) -> bool:
            return self._claims_cuda_to(sys._getframe(2)) or original()

        with patched({**_PATCHES, (torch.cuda, "is_available"): is_available}), legacy_types(), self:
            yield


def _library(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _names_a_device(code: CodeType) -> bool:
    constants = [item for each in code.co_consts for item in (each if type(each) in (tuple, frozenset) else (each,))]
    return any(type(each) is str and each.partition(":")[0] in ("cuda", "cpu") for each in constants)


def _is_gpu(device: Any) -> bool:
    if isinstance(device, (str, torch.device)):
        return torch.device(device).type != "cpu"
    return type(device) is int


def _factory(original: Callable, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    # A scalar, such as the coin that drops a layer, is the host's.
    is_scalar = bool(args) and isinstance(args[0], (list, tuple)) and not args[0]
    kwargs.pop("generator", None)  # the user's own would move on if values were needed
    return original(*args, device=None if is_scalar and not _is_gpu(device) else META, **kwargs)


def _from_data(original: Callable, data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    """Make the tensor on the host first, since it would lose its values on the meta device."""
    if isinstance(data, (list, tuple)):
        data = [item.item() if isinstance(item, Tensor) and item.is_meta else item for item in data]
    tensor = original(data, *args, **kwargs)
    return tensor.to(META) if _is_gpu(device) else tensor


def _new_tensor(_: Callable, like: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
    return _from_data(torch.tensor, data, dtype=dtype or like.dtype, device=device or like.device, **kwargs)


def _to(original: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], (str, torch.device, int)):
        args = (META, *args[1:])
    if kwargs.get("device") is not None:
        kwargs["device"] = META
    return original(tensor, *args, **kwargs)


def _type(original: Callable, tensor: Tensor, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if dtype is None:
        return original(tensor)
    return tensor.to(dtype) if isinstance(dtype, torch.dtype) else tensor.to(META, dtype_of(dtype))


def _with_values(original: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(tensor.cpu(), *args, **kwargs)


def _format(original: Callable, tensor: Tensor, spec: str) -> str:
    return original(tensor, spec) if tensor.dim() else format(tensor.item(), spec)


def _autocast_init(
    original: Callable, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    if device_type not in ("meta", "cuda"):
        original(self, device_type, dtype, enabled, cache_enabled)
        return
    original(self, "cpu", torch.bfloat16, False, cache_enabled)  # for "cuda" it would look for a GPU
    torch_private.aim_autocast_at_cuda(self, dtype or torch.get_autocast_dtype("cuda"), enabled)


def _about_cuda(original: Callable, device_type: str = "cuda") -> Any:
    return original("cuda" if device_type == "meta" else device_type)


def _has_torch_function(original: Callable, tensors: Any) -> bool:
    """Hide the mode from attention layers, which would leave their fast path on seeing one."""
    return not sys._getframe(2).f_globals["__name__"].startswith("torch.nn.modules") and original(tensors)


def _enter_inference_mode(_: Callable, self: Any) -> None:
    """Enter `no_grad` instead. It runs the same kernels, and shows what composite operators are made of."""
    self.was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(not self.mode)


def _compile(_: Callable, model: Any = None, **__: Any) -> Any:
    return (lambda function: function) if model is None else model


_QUESTIONS: dict[Any, Any] = {Tensor.is_cuda.__get__: True, Tensor.device.__get__: _CUDA}  # type: ignore[attr-defined]
_RULES: dict[Any, Callable] = {
    **{getattr(torch, name): _factory for name in (*_FACTORIES.split(), *_WINDOWS.split())},
    **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray], _from_data),
    **dict.fromkeys([Tensor.numpy, Tensor.tolist, Tensor.__array__], _with_values),
    torch.sparse_coo_tensor: lambda _, *args, **kwargs: sparse.from_coordinates(*args, **kwargs),
    torch.sparse_csr_tensor: lambda _, *args, **kwargs: sparse.from_compressed_rows(*args, **kwargs),
    **dict.fromkeys([Tensor.to_sparse, Tensor.to_sparse_csr], sparse.from_dense),
    Tensor.new_tensor: _new_tensor,
    Tensor.to: _to,
    Tensor.type: _type,
    Tensor.cuda: lambda _, tensor, *args, **kwargs: tensor.to(META),
    Tensor.pin_memory: lambda _, tensor: tensor,
    Tensor.__format__: _format,
}
_PATCHES: Patches = {
    (torch, "is_autocast_enabled"): _about_cuda,
    (torch, "get_autocast_dtype"): _about_cuda,
    (torch.amp, "is_autocast_available"): _about_cuda,
    (torch.autocast, "__init__"): _autocast_init,
    (torch.cuda, "synchronize"): ignored,
    (torch.cuda, "current_device"): lambda _: 0,
    (torch.overrides, "has_torch_function"): _has_torch_function,
    (torch.inference_mode, "__enter__"): _enter_inference_mode,
    (torch.inference_mode, "__exit__"): lambda _, self, *error: torch.set_grad_enabled(self.was_enabled) and None,
    (torch, "compile"): _compile,
}
