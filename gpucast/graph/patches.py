"""The few Python functions of PyTorch that refuse meta tensors or lose their values, mended during a trace."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpucast.graph.calls import META

_GPUS = ("meta", "cuda")
_lock = threading.RLock()


def _is_gpu(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and torch.device(device).type in _GPUS


def _from_data(original: Callable, data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    if not _is_gpu(device):
        return original(data, *args, device=device, **kwargs)
    return original(data, *args, **kwargs).to(META)


def _new_tensor(
    original: Callable, like: Tensor, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any
) -> Tensor:
    return torch.tensor(data, dtype=dtype or like.dtype, device=device or like.device, **kwargs)


def _to(original: Callable, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and _is_gpu(args[0]):
        args = (META, *args[1:])
    if _is_gpu(kwargs.get("device")):
        kwargs["device"] = META
    return original(tensor, *args, **kwargs)


def _autocast_init(
    original: Callable, self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
) -> None:
    if device_type not in _GPUS:
        return original(self, device_type, dtype, enabled, cache_enabled)
    original(self, "cpu", torch.bfloat16, False, cache_enabled)  # for "cuda" it would look for a GPU
    self.device, self.fast_dtype, self._enabled = "cuda", dtype or torch.get_autocast_dtype("cuda"), enabled
    return None


def _about_cuda(original: Callable, device_type: str = "cuda") -> Any:
    return original("cuda" if device_type == "meta" else device_type)


_PATCHES: list[tuple[Any, str, Callable]] = [
    (torch, "tensor", _from_data),
    (torch, "as_tensor", _from_data),
    (torch, "is_autocast_enabled", _about_cuda),
    (torch, "get_autocast_dtype", _about_cuda),
    (torch.amp, "is_autocast_available", _about_cuda),
    (torch.autocast, "__init__", _autocast_init),
    (Tensor, "new_tensor", _new_tensor),
    (Tensor, "to", _to),
    (Tensor, "__format__", lambda original, tensor, spec: original(tensor if tensor.dim() else tensor.cpu(), spec)),
    (Tensor, "cuda", lambda _, tensor, *args, **kwargs: tensor.to(META)),
]


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Other threads keep the original behaviour, and one trace runs at a time."""
    thread = threading.get_ident()

    def wrap(original: Callable, patch: Callable) -> Callable:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            mine = active and threading.get_ident() == thread
            return patch(original, *args, **kwargs) if mine else original(*args, **kwargs)

        return wrapper

    with _lock, contextlib.ExitStack() as undo:
        active = True
        for owner, name, patch in _PATCHES:
            original = getattr(owner, name)
            if name in vars(owner):
                undo.callback(setattr, owner, name, original)
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, wrap(original, patch))
        try:
            yield
        finally:
            active = False  # a module imported during the trace may have kept a wrapper
