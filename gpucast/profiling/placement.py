"""Bring a model to its device and choose its kernels. It is cast and sharded first, since it may fit only then."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.prepare import prepare, step_dtype
from gpucast.capture.trace.capture import followed_details
from gpucast.capture.trace.example import Example
from gpucast.capture.trace.step import Detail
from gpucast.capture.trace.structural_copy import map_tensors
from gpucast.capture.trace.training import has_training_step, silence_logging, training_step
from gpucast.errors import GpucastError
from gpucast.graph.backend import ATTENTION_LIBRARIES
from gpucast.models.load import load_model
from gpucast.models.names import split_name
from gpucast.profiling.case import Case
from gpucast.workload import Precision


def load_placed(case: Case, device: torch.device) -> tuple[nn.Module, tuple, dict[str, Any]]:
    """The case's model and one process's inputs, on `device` and in the workload's mode, dtype and layout."""
    workload = case.workload
    module, args, kwargs = _load(case, device)
    training = workload.mode == "train" or not case.recipe.eval_mode
    if module.training != training:  # or else layers that the user has put in the other mode stay so
        module.train(training)
    details = _details(Example(module, args, kwargs, batch_dim=case.recipe.batch_dim), case)
    silence_logging(module)
    if "training_step" in details:
        module = _TrainingStep(module)
    own_dtypes = "own_dtypes" in details

    def convert(tensor: Tensor) -> Tensor:
        tensor = tensor.to(step_dtype(tensor.dtype, workload.numerics, own_dtypes, is_input=True))
        return _channels_last(tensor) if workload.channels_last else tensor

    args, kwargs = map_tensors(convert, (args, kwargs))
    return place(module, case, device, own_dtypes), args, kwargs


def place(module: nn.Module, case: Case, device: torch.device, own_dtypes: bool = False) -> nn.Module:
    """Prepare `module` itself for the case, and move it, or this rank's share, to `device`.

    With `own_dtypes`, float32 weights stay so and 16-bit ones stay 16-bit.
    """
    prepare(module, case.workload, case.recipe.attention, own_dtypes)
    if case.uses_fsdp or case.workload.mesh.tensor > 1:
        from gpucast.profiling.spreading import spread

        # FSDP takes contiguous weights only. A convolution runs channels-last as soon as its input is.
        return spread(module, case, device)
    if case.workload.channels_last:
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = _channels_last(tensor.data)
    return module.to(device)


def _load(case: Case, device: torch.device) -> tuple[nn.Module, tuple, dict[str, Any]]:
    workload = case.workload
    with contextlib.ExitStack() as building:
        # Drawing a language model's weights on the host takes minutes. transformers' constructors are made to work
        # with another default dtype and device, which other libraries' are not.
        if split_name(case.recipe.model)[0] in ("hf", "transformers"):
            building.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(getattr(torch, workload.numerics.weights))
            if workload.mesh.shard == workload.mesh.tensor == 1:
                building.enter_context(device)
        return load_model(case.recipe, workload.batch * workload.mesh.threads, str(device), workload.mode == "train")


def _details(example: Example, case: Case) -> set[Detail]:
    """Return the details of a user's module that `predict` follows, so that the crawl runs the same step."""
    is_own = split_name(case.recipe.model)[0] == "factory"
    if is_own and (example.mixes_dtypes or has_training_step(example.module)):
        with contextlib.suppress(GpucastError):  # a model that cannot be predicted can still be timed
            return followed_details(example, case.workload)
    return set()


class _TrainingStep(nn.Module):
    """A LightningModule's `training_step` as a forward pass, which is all that DDP, FSDP and the compiler wrap."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return training_step(self.module, args, kwargs)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def configure_kernels(precision: Precision, attention: str = "fused") -> None:
    """Set every switch, since a worker keeps them from one case to the next."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = precision.tf32_matmuls
    torch.backends.cudnn.allow_tf32 = precision.tf32_convolutions
    cuda = torch.backends.cuda
    is_any_fused = attention in ("fused", "fused-half")
    cuda.enable_flash_sdp(is_any_fused or attention == "flash2")  # PyTorch's flash kernel is that one
    cuda.enable_cudnn_sdp(is_any_fused or attention == "cudnn")
    cuda.enable_mem_efficient_sdp(is_any_fused)
    cuda.enable_math_sdp(attention not in ATTENTION_LIBRARIES)  # so that no call falls back on it unseen
    cuda.allow_fp16_bf16_reduction_math_sdp(attention != "fused")
