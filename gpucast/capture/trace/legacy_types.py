"""Stand-ins for `torch.cuda.FloatTensor` and its like, whose constructors need a driver."""

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gpucast.capture.ops.calls import META
from gpucast.capture.trace.patching import restoring

_NAMES = [
    f"{kind}Tensor" for kind in ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]
]


class _LegacyType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        if all(type(size) is int for size in args) or isinstance(args[0], torch.Size):
            return torch.empty(*(args or (0,)), dtype=cls.dtype, device=META)
        return torch.as_tensor(args[0], dtype=cls.dtype, device=META)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_meta and value.dtype == cls.dtype


LEGACY_TYPES = {
    getattr(torch.cuda, name): _LegacyType(name, (), {"dtype": getattr(torch, name).dtype}) for name in _NAMES
}


class _ThisThread(threading.local):
    tracing = False


_here = _ThisThread()


def _attribute(name: str) -> property:
    return property(lambda module: LEGACY_TYPES[vars(module)[name]] if _here.tracing else vars(module)[name])


_CudaModule = type("module", (ModuleType,), {name: _attribute(name) for name in _NAMES})


@contextlib.contextmanager
def legacy_types() -> Iterator[None]:
    """In this thread, `torch.cuda` hands out the stand-ins. Other threads need the types themselves."""
    module_type, tracing = type(torch.cuda), _here.tracing

    def restore() -> None:
        torch.cuda.__class__, _here.tracing = module_type, tracing

    with restoring(restore):
        torch.cuda.__class__, _here.tracing = _CudaModule, True
        yield


def dtype_of(legacy_type: Any) -> torch.dtype:
    """Return the dtype that an argument of `Tensor.type` means. It is a dtype, a tensor type, or the name of one."""
    if isinstance(legacy_type, str):
        legacy_type = getattr(torch, legacy_type.rpartition(".")[2])
    return torch.float32 if legacy_type is Tensor else getattr(legacy_type, "dtype", legacy_type)
