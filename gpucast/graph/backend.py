"""What PyTorch asks about a GPU when it chooses kernels. This module does not import torch.

The facts are those of PyTorch 2.14, from `native/transformers/cuda/sdp_utils.cpp` and `native/cuda/GroupedBlas.cpp`
under `aten/src/ATen`.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from gpucast.errors import GpucastError
from gpucast.hardware.device import Device
from gpucast.io.numbers import release_of

Answer = TypeVar("Answer")

_CUDNN_PREFERRED_FROM = (2, 9)
FLASH_LIBRARIES = ("flash2", "flash3")
ATTENTION_LIBRARIES = (*FLASH_LIBRARIES, "cudnn")


class Alignment(NamedTuple):
    """An attention head's width must be a multiple of these, by dtype. A 0 means that the kernel refuses the dtype."""

    float32: int
    float16: int
    bfloat16: int


class Backend(NamedTuple):
    """A class of GPUs that get the same kernels. The defaults are Ampere's."""

    name: str
    cudnn_attention: bool = False  # whether it comes before flash attention
    flash_attention: bool = True
    efficient_alignment: Alignment = Alignment(4, 8, 8)  # of the memory-efficient attention kernel
    efficient_grouped_queries: bool = True
    grouped_matmul: bool = False  # whether one kernel multiplies all the groups, in bfloat16
    attention: str = "fused"  # what the user has allowed, as in `Recipe.attention`. A trace sets it

    @staticmethod
    def of(device: Device, torch_version: str = "", attention: str = "fused") -> "Backend":
        """The back end of `device`. A CPU, and a GPU of unknown compute capability, get the default.

        Args:
            device: The GPU or CPU.
            torch_version: What a measurement ran on. Empty for a current PyTorch.
            attention: As in `Recipe.attention`. A library that has no kernels for the device is refused.
        """
        check_attention_library(attention, device)
        if device.vendor == "AMD":
            return ROCM
        if device.is_cpu or not device.compute_capability:
            return DEFAULT_BACKEND
        major = int(float(device.compute_capability))
        release = release_of(torch_version) or _CUDNN_PREFERRED_FROM
        if major in (9, 10) and (release >= _CUDNN_PREFERRED_FROM or attention == "cudnn"):
            return HOPPER
        return AMPERE if major >= 8 else VOLTA if major == 7 else PASCAL


PASCAL = Backend("pascal", flash_attention=False, efficient_alignment=Alignment(1, 1, 0))
VOLTA = Backend("volta", flash_attention=False, efficient_alignment=Alignment(1, 8, 0))  # and Turing
AMPERE = Backend("ampere")  # and Ada, and the RTX boards of Blackwell
HOPPER = Backend("hopper", cudnn_attention=True, grouped_matmul=True)  # and Blackwell for data centres
ROCM = Backend("rocm", efficient_grouped_queries=False)
BACKENDS = (PASCAL, VOLTA, AMPERE, HOPPER, ROCM)
DEFAULT_BACKEND = AMPERE


def check_attention_library(attention: str, device: Device) -> None:
    """Raise a `GpucastError` if `attention` names a library that has no kernels for `device`."""
    if attention in ATTENTION_LIBRARIES and attention not in (libraries := _attention_libraries(device)):
        choices = " or ".join(("fused", *libraries))
        raise GpucastError(f"The attention library {attention} does not run on the {device.name}. Choose {choices}.")


def _attention_libraries(device: Device) -> tuple[str, ...]:
    """All need Ampere or later. flash-attn 2 also has a port to AMD's GPUs, and flash-attn 3 is written for Hopper."""
    if device.vendor == "AMD":
        return ("flash2",)
    major = 0 if device.is_cpu else int(float(device.compute_capability or 8))
    return ATTENTION_LIBRARIES if major == 9 else ("flash2", "cudnn") if major >= 8 else ()


class Choices:
    """The choices of kernel that one trace makes, and the back ends that would have made all the same ones."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._alike = list(BACKENDS)

    def choose(self, question: Callable[[Backend], Answer]) -> Answer:
        answer = question(self.backend)
        self._alike = [other for other in self._alike if question(other) == answer]
        return answer

    @property
    def only_backends(self) -> tuple[str, ...] | None:
        """These are the back ends that would have chosen alike, or None if all would."""
        return None if len(self._alike) == len(BACKENDS) else tuple(each.name for each in self._alike)
