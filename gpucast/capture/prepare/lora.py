"""LoRA adapters, which peft itself adds."""

import warnings
from collections.abc import Sequence

import torch
from torch import nn

from gpucast.capture.blame import describe_error
from gpucast.capture.prepare.layers import blocks, transformers_models
from gpucast.errors import GpucastError, suggest

NEEDS_PEFT = "LoRA needs peft: pip install 'gpucast[transformers]'."
_ALL_LINEAR = "all-linear"
# What the experts' layers were called before transformers stacked them. peft maps these to the stacks.
_EXPERT_LAYERS = ("gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_COPIED_EXPERTS = (
    "peft adds the experts' adapters to a copy of their weights, and each block keeps its copy for the backward pass. "
    "The copies count as activations. To avoid them, set recompute to full, or name only attention's layers in "
    "lora_targets."
)


def add_adapters(
    module: nn.Module, rank: int, targets: Sequence[str], dtype: torch.dtype, keeps_activations: bool
) -> list[str]:
    """Freeze `module`, give its `targets` adapters of `dtype`, and return what to warn about.

    `keeps_activations` says whether every block's activations wait for a backward pass.
    """
    try:
        import peft
    except ImportError as error:
        raise GpucastError(NEEDS_PEFT) from error
    if any(isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer) for layer in module.modules()):
        raise GpucastError("The model already has peft's adapters, and is priced with them. Leave out lora.")
    stacks = [path for path, weight in module.named_parameters() if "expert" in path and weight.dim() == 3]
    parameters = [name for name in targets if name not in _EXPERT_LAYERS and _ending_in(stacks, name)]
    layers = (
        _layer_targets(module, [name for name in targets if name not in parameters], bool(stacks)) if targets else None
    )
    config = peft.LoraConfig(
        r=rank,
        target_modules=_default_targets(module) if layers is None else layers,
        target_parameters=parameters or None,
        fan_in_fan_out=any(map(_is_transposed, module.modules())),
    )
    module.requires_grad_(False)
    try:
        with next(module.parameters()).device, warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, module)
    except (ValueError, TypeError) as error:
        raise GpucastError(f"peft cannot adapt these layers: {describe_error(error)}") from error
    adapters = {path: weight for path, weight in module.named_parameters() if weight.requires_grad}
    for weight in adapters.values():
        weight.data = weight.data.to(dtype)
    if stacks and any(".experts." in path for path in adapters):
        return [_COPIED_EXPERTS] if keeps_activations else []
    if stacks and not targets:
        names = ",".join(dict.fromkeys(path.rpartition(".")[2] for path in stacks))
        return [f"By default peft gives this model's experts no adapters. To adapt them, give lora_targets {names}."]
    return []


def _default_targets(module: nn.Module) -> str | list[str]:
    """peft knows the head of a model of transformers. In any other, only the blocks are surely not the head."""
    inside = {layer for block in blocks(module) or [module] for layer in block.modules()}
    paths = [path for path, layer in module.named_modules() if path and layer in inside and _is_linear(layer)]
    if not paths:
        raise GpucastError(
            f"{type(module).__name__} has no linear layer to adapt in its blocks. Name other layers, such as "
            "convolutions, in lora_targets."
        )
    return _ALL_LINEAR if module in transformers_models(module) else paths


def _layer_targets(module: nn.Module, targets: Sequence[str], has_stacks: bool) -> list[str]:
    """The paths of the layers that can take an adapter, but for the names that peft also finds among the experts."""
    adaptable, found = [path for path, layer in module.named_modules() if path and _is_adaptable(layer)], []
    for target in targets:
        if has_stacks and target.rpartition(".")[2] in _EXPERT_LAYERS:
            found.append(target)
        elif paths := _ending_in(adaptable, target):
            found += paths
        else:
            names = list(dict.fromkeys(path.rpartition(".")[2] for path in adaptable))
            advice = suggest(target, names) or (f" It has {', '.join(names[:12])}." if names else "")
            raise GpucastError(f"{type(module).__name__} has no layer {target!r} that can take an adapter.{advice}")
    return found


def _ending_in(paths: Sequence[str], target: str) -> list[str]:
    """As in peft, a target is the end of a path."""
    return [path for path in paths if f".{path}".endswith(f".{target}")]


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return type(layer).__name__ == "Conv1D"


def _is_linear(layer: nn.Module) -> bool:
    """PyTorch's own attention reads the weight of its output projection, and would never call an adapter on it."""
    is_called = not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return (isinstance(layer, nn.Linear) and is_called) or _is_transposed(layer)


def _is_adaptable(layer: nn.Module) -> bool:
    return _is_linear(layer) or isinstance(layer, nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d)
