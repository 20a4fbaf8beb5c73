"""A model with example inputs."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gpucast.capture.ops import torch_private
from gpucast.capture.ops.calls import HALVES
from gpucast.errors import GpucastError

BOXES_PER_IMAGE = 8  # COCO has about seven


@dataclass(frozen=True)
class Example:
    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    name: str = "The model"  # as an error message starts
    stand_in: bool = False  # the inputs are not the user's, so their values need no warning
    warnings: tuple[str, ...] = ()
    batch_dim: int | None = None  # of the first input, where the user has named it
    fixed_batch: bool = False  # the inputs were made for the batch that is asked about, and are never resized
    eval_mode: bool = True  # False leaves the module in training mode for inference
    attention: str = "fused"  # as `Recipe.attention`
    insists_on_fusing: bool = False  # the user asked for fused attention, even if the module is set to eager
    size: int | None = None  # the image's side, where the inputs' shapes do not show it

    @classmethod
    def of(cls, module: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, batch_dim: int | None = None) -> Self:
        """A user's module. Without inputs it must have an `example_input_array`, as a LightningModule may."""
        if not isinstance(module, nn.Module):
            raise GpucastError(f"The model must be a name or a torch.nn.Module, not {type(module).__name__}.")
        # A lone tensor or dictionary is the only argument.
        args = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
        if not args and not kwargs:
            own = getattr(module, "example_input_array", None)
            if own is None:
                raise GpucastError("A module needs example inputs: give args=(x,) or kwargs={'name': x}.")
            args, kwargs = ((), own) if isinstance(own, dict) else (own if isinstance(own, tuple) else (own,), None)
        return cls(module, args, dict(kwargs or {}), batch_dim=batch_dim)

    @functools.cached_property
    def layers(self) -> list[nn.Module]:
        """The module and all that are registered in it."""
        return list(self.module.modules())

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        """The parameters and buffers of the layers."""
        return [tensor for layer in self.layers for _, tensor in torch_private.own_tensors(layer)]

    @functools.cached_property
    def mixes_dtypes(self) -> bool:
        """Whether some of a user's parameters are 16-bit and others float32, as with adapters on a base model."""
        dtypes = {weight.dtype for weight in self.weights if isinstance(weight, nn.Parameter)}
        return not self.stand_in and torch.float32 in dtypes and not dtypes.isdisjoint(HALVES)

    @functools.cached_property
    def has_experts(self) -> bool:
        names = (f"{path} {type(module).__name__}" for path, module in self.module.named_modules())
        return re.search(r"[eE]xpert|M[oO][eE]|\bmoe\b", " ".join(names)) is not None


class Inputs(NamedTuple):
    """An example's inputs, and the shapes that their tensors are to be given."""

    args: tuple
    kwargs: dict[str, Any]
    shapes: dict[int, tuple[int, ...]]  # by each tensor's id
    batch: int | None  # None for the probe batch, which stands for every batch


def diagonal_boxes(side: float, device: str) -> Tensor:
    """Boxes along the diagonal of a square image, each as left, top, right and bottom.

    Detectors read them, so for the meta device they are real.
    """
    corners = torch.linspace(0, side / 2, BOXES_PER_IMAGE, dtype=torch.float32, device="cpu")[:, None].expand(-1, 2)
    return torch.cat([corners, corners + side / 3], 1).to("cpu" if device == "meta" else device)
