"""Linear attention and state-space layers under `fused_kernels`, as flash-linear-attention and mamba-ssm run them.

Without those packages transformers falls back on a loop in float32, with dozens of operators for each chunk of tokens.
A long sequence has too many of those to trace, so the kernels replace the loop during the trace, and not afterwards.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.trace.patching import Patches


class _Kernel(torch.autograd.Function):
    """An operator of `capture/ops/rules/scans.py`. It keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(context: Any, name: str, state_width: int, *inputs: Tensor) -> Any:
        context.call = name, state_width
        context.save_for_backward(*inputs)
        return getattr(torch.ops.gpucast, name)(inputs, state_width)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        name, state_width = context.call
        return None, None, *getattr(torch.ops.gpucast, f"{name}_backward")(context.saved_tensors, state_width, gradient)


def _run(name: str, state_width: int, *arguments: Any) -> Tensor:
    """The first tensor gives the result its shape."""
    return _Kernel.apply(name, state_width, *(each for each in arguments if isinstance(each, Tensor)))


def _state(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty((x.shape[0], *shape), dtype=torch.float32)


def _convolution(_: Callable, x: Tensor, *args: Any, **options: Any) -> Tensor:
    return _run("causal_conv", 0, x, *args, *options.values())


def _delta_rule(_: Callable, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> tuple:
    result = _run("chunked_scan", k.shape[-1], v, q, k, *args, *options.values())
    return result, _state(v, v.shape[2], k.shape[-1], v.shape[-1]) if options.get("output_final_state") else None


def _mamba_2(_: Callable, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, *args: Any, **options: Any) -> Any:
    result = _run("chunked_scan", b.shape[-1], x, dt, a, b, *args, *options.values())
    return (result, _state(x, *x.shape[2:], b.shape[-1])) if options.get("return_final_states") else result


def _mamba(_: Callable, x: Tensor, dt: Tensor, a: Tensor, *args: Any, **options: Any) -> Any:
    result = _run("chunked_scan", a.shape[-1], x, dt, a, *args, *options.values())
    return (result, _state(x, *a.shape)) if options.get("return_last_state") else result


# By the name of the fallback, of which each model's file in transformers has a copy.
_KERNELS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    "mamba_selective_scan": _mamba,
}


def scan_kernels(layers: Iterable[nn.Module]) -> Patches:
    """Return a kernel for each fallback that these layers can call. Most models have none."""
    names = {type(layer).__module__ for layer in layers}
    files = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    return {(file, name): kernel for file in files for name, kernel in _KERNELS.items() if name in vars(file)}
