"""The only module that names private parts of PyTorch, so that a new version needs changes in one place.

Each name is looked up when it is used. One that a version lacks then fails in this file, which tells capture that
the version is at fault and not the model.
"""

import contextlib
import copy
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.torch_version import TorchVersion
from torch.utils import _python_dispatch, checkpoint

from gpucast.capture.blame import describe_error, is_ours
from gpucast.errors import GpucastError

MODULES = "torch._", "torch.utils._"  # how the names of private modules start
MODULE_CALL = nn.Module, "_call_impl"  # what calling a module calls, and what runs its hooks

OLDEST, NEWEST = "2.9", "2.14"  # that the tests have run on


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """This mode sees each operator that its thread runs, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import torch._dynamo, which takes seconds


def schema(op: Any) -> Any:
    """An operator's `arguments` and `returns`."""
    return op._schema


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def storage_id(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def dispatch_key(name: str) -> Any:
    return getattr(torch._C.DispatchKey, name)


@contextlib.contextmanager
def with_dispatch_key(key: Any) -> Iterator[None]:
    """Send this thread's operators through the kernels that are registered for `key`."""
    with torch._C._IncludeDispatchKeyGuard(key), torch._C._SetExcludeDispatchKeyGuard(key, False):
        yield


def below_autograd() -> Any:
    """A context in which operators skip autograd."""
    return torch._C._AutoDispatchBelowAutograd()


def next_sequence_number() -> int:
    """The number that autograd will give to this thread's next node."""
    return torch._C._autograd._get_sequence_nr()


def running_sequence_number() -> int | None:
    """The number of the node that the backward pass is running, or None while it accumulates a gradient."""
    node = torch._C._current_autograd_node()
    return None if node is None or hasattr(node, "variable") else node._sequence_nr()


def checkpoint_start() -> tuple[type, str]:
    """What a non-reentrant checkpoint calls as it starts. Its first argument is the function that will run again."""
    return checkpoint._CheckpointFrame, "__init__"


def import_compiler() -> None:
    """Import what an optimizer's first step would, which takes seconds."""
    importlib.import_module("torch._dynamo")


def reorder_mkldnn_conv2d_weight(weight: Tensor) -> Tensor:
    """The weight of an unpadded convolution of stride 1, in oneDNN's own layout."""
    return torch._C._nn.mkldnn_reorder_conv2d_weight(weight.to_mkldnn(), [0, 0], [1, 1], [1, 1], 1)


def free_cublas_workspaces() -> None:
    """Hand back the workspace that cuBLAS keeps for each thread and stream that has multiplied matrices."""
    torch._C._cuda_clearCublasWorkspaces()


def call_cpu_kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator's own kernel, so that a mode sees the operators which that calls and not the operator again."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    with without_function_modes(), _python_dispatch._disable_current_modes():
        yield


def backward(loss: Tensor) -> None:
    """Run the backward pass. `loss.backward()` would switch function modes off for a checkpoint's second pass."""
    gradient = torch.ones_like(loss, memory_format=torch.preserve_format)
    torch.autograd.graph._engine_run_backward(
        (loss,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def aim_autocast_at_cuda(context: Any, dtype: torch.dtype, enabled: bool) -> None:
    context.device, context.fast_dtype, context._enabled = "cuda", dtype, enabled


def checks_for_fast_path(frame: FrameType) -> bool:
    """Whether this is where one of PyTorch's attention layers asks if its tensors are on a device that it supports."""
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in {
        ("torch.nn.modules.activation", "_check_arg_device"),
        ("torch.nn.modules.transformer", "<genexpr>"),
        ("torch.nn.attention.flex_attention", "_validate_device"),
    }


def is_higher_order(function: Any) -> bool:
    return isinstance(function, torch._ops.HigherOrderOperator)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def uncompiled(function: FunctionType) -> Any:
    """What `function` wraps, if the compiler made it, and otherwise None."""
    is_wrapper = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return vars(function).get("_torchdynamo_orig_callable") if is_wrapper else None


def compiles(wrapper: FunctionType) -> bool:
    """Return whether the compiler's wrapper turns compiling on. Some wrappers turn it off."""
    return wrapper.__code__.co_name == "compile_wrapper"


def undo_compile_in_place(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The parameters and buffers of `module` itself, by name."""
    named = *module._parameters.items(), *module._buffers.items()
    return [(name, tensor) for name, tensor in named if tensor is not None]


def copy_script_module(module: Any, copy_of: Callable[[Any], Any]) -> nn.Module:
    """TorchScript keeps its attributes in C++. Each of them is replaced by `copy_of` it."""

    def copy_in_cpp(original: Any) -> Any:
        twin = copy.copy(original)
        for name, value in torch._C._jit_debug_module_iterators(original)["named_attributes"]:  # type: ignore[attr-defined]
            if isinstance(value, torch._C.ScriptModule):
                twin.setattr(name, copy_in_cpp(value))
            elif isinstance(value, (Tensor, list, tuple, dict)):
                twin.setattr(name, copy_of(value))
        return twin

    return torch.jit._recursive.wrap_cpp_module(copy_in_cpp(module._c))


def frozen_constants(module: Any) -> list[Tensor]:
    """The weights of a frozen TorchScript module, which freezing has made constants of its code."""
    if hasattr(module, "training") or not module._c._has_method("forward"):
        return []
    outputs = (node.output() for node in module.graph.findAllNodes("prim::Constant"))
    return [value for output in outputs if isinstance(value := output.toIValue(), Tensor) and value.dim()]


@contextlib.contextmanager
def callers_modes_set_aside() -> Iterator[None]:
    """Suspend the caller's modes, such as a default device or a FLOP counter. New modes can be entered inside."""
    function_modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _python_dispatch._disable_current_modes():
            yield
    finally:
        for mode in reversed(function_modes):
            torch.overrides._push_mode(mode)


def require_supported_torch() -> None:
    if TorchVersion(torch.__version__) < f"{OLDEST}.0.dev0":
        raise GpucastError(f"gpucast needs torch {OLDEST} or later, and this is {torch.__version__}. Upgrade torch.")


def version_fault(error: Exception) -> str | None:
    """A message if `error` says that this version of PyTorch lacks something, and None if the model is at fault."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    path = Path(frame.f_code.co_filename)
    owner = getattr(error, "obj", None) if isinstance(error, AttributeError) else None
    lacks_name = isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "torch"
    in_private = path.name == "torch_private.py" and isinstance(error, (AttributeError, ImportError))
    if is_ours(path) and (in_private or lacks_name):
        return (
            f"gpucast cannot capture with torch {torch.__version__}, which lacks something that it uses. The model is "
            f"not at fault: install a torch from {OLDEST} to {NEWEST}. {describe_error(error)}"
        )
    if lacks_name:
        return f"The model uses something that torch {torch.__version__} lacks. {describe_error(error)}"
    return None
