"""What a training step runs: the loss, or a LightningModule's own `training_step`. Lightning is not imported."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpucast.capture.trace.patching import ignored
from gpucast.capture.trace.structural_copy import tensors_in
from gpucast.errors import GpucastError


def training_loss(output: Any) -> Tensor:
    """The model's own loss if it returns one; else cross-entropy on each matrix of logits and the mean of the rest."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [tensor for tensor in tensors_in(output if own is None else own) if tensor.requires_grad]
    if not tensors:
        raise GpucastError("The model cannot be trained: nothing that it returns depends on a trainable parameter.")
    scalars = [tensor for tensor in tensors if tensor.dim() == 0]
    first, *others = scalars or [_stand_in(tensor) if own is None else tensor.mean() for tensor in tensors]
    return sum(others, first)


def _stand_in(output: Tensor) -> Tensor:
    if output.is_complex():
        return output.abs().mean()
    if output.dim() != 2:
        return output.mean()
    return functional.cross_entropy(output, output.new_zeros(len(output), dtype=torch.long))


def has_training_step(module: nn.Module) -> bool:
    owner = next((each for each in type(module).__mro__ if "training_step" in vars(each)), None)
    return is_lightning(type(module)) and owner is not None and owner.__name__ != "LightningModule"


def training_step(module: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The inputs are the batch: one argument itself, several as a tuple, or keywords as a dictionary."""
    if "batch" in kwargs or (args and kwargs) or (len(args) == 2 and type(args[1]) is int):
        return module.training_step(*args, **kwargs)  # they are already the arguments of `training_step`
    batch = args[0] if len(args) == 1 else args or kwargs
    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    return module.training_step(batch, 0) if takes_index else module.training_step(batch)


def silence_logging(copy: nn.Module) -> None:
    """The copy of a module shares its trainer, which must not be sent what the trace logs."""
    for each in copy.modules():
        if is_lightning(type(each)):
            vars(each).update(log=ignored, log_dict=ignored)


def is_lightning(kind: type) -> bool:
    return any(each.__name__ == "LightningModule" for each in kind.__mro__)
