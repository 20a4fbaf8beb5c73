"""Building a model without allocating or initialising its weights."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpucast.errors import GpucastError

MAX_WEIGHTS = 50_000
_MAX_REAL_ELEMENTS = 2**16
_FILLERS = {torch.zeros, torch.ones, torch.randn, torch.rand}
_INITIALISERS = """uniform_ normal_ trunc_normal_ kaiming_uniform_ kaiming_normal_ constant_ fill_ zero_ erfinv_
    mul_ div_ add_ clamp_ copy_"""
_SKIPPED = frozenset(_INITIALISERS.split())


class _Weightless(TorchFunctionMode):
    """Weights go to the meta device. Small tensors stay real, since constructors compute widths with them."""

    weights = 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if (func is torch.empty or func in _FILLERS) and kwargs.get("device") is None:
            shape = args[0] if args and not isinstance(args[0], int) else args
            if func is torch.empty or math.prod(shape) > _MAX_REAL_ELEMENTS:
                self.weights += 1
                if self.weights > MAX_WEIGHTS:
                    raise GpucastError(f"The model has more than {MAX_WEIGHTS:,} weight tensors, which is the limit.")
                return torch.empty(*args, **{**kwargs, "device": "meta"})
        elif getattr(func, "__name__", "") in _SKIPPED:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, Tensor) and tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def build_weightless(build: Callable[[], nn.Module], large: bool = False) -> nn.Module:
    """The module that `build` returns, whatever the default device and dtype. Other threads are unaffected.

    `large` keeps the small tensors on the meta device too, if the constructor can bear it.
    """
    first, second = ("meta", "cpu") if large else ("cpu", "meta")
    try:
        module = _build_on(first, build)
    except (RuntimeError, NotImplementedError):  # the constructor read a meta tensor, or mixed it with real ones
        module = _build_on(second, build)
    return module if torch.get_default_dtype() == torch.float32 else module.float()


def _build_on(device: str, build: Callable[[], nn.Module]) -> nn.Module:
    # Naming a device slows every call, so the default is not named.
    with contextlib.nullcontext() if torch.get_default_device().type == device else torch.device(device), _Weightless():
        return build()
