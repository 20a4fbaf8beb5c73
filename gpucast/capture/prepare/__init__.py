"""Changing a module as a workload asks. The tracer does so to its copy, and the crawler to the module that it times."""

import itertools
import sys

import torch
from torch import nn

from gpucast.capture.prepare.flash import fuse_attention
from gpucast.capture.prepare.layers import transformers_models
from gpucast.capture.prepare.lora import add_adapters
from gpucast.capture.prepare.recompute import recompute_attention, recompute_blocks, recomputes_blocks
from gpucast.graph.backend import ATTENTION_LIBRARIES, FLASH_LIBRARIES
from gpucast.workload import Precision, Workload

_HALVES = (torch.float16, torch.bfloat16)


def prepare(module: nn.Module, workload: Workload, attention: str = "fused", own_dtypes: bool = False) -> list[str]:
    """Give `module` itself the workload's dtype, recomputation and adapters, and return what to warn about.

    Args:
        module: The model, on any device.
        workload: How it is run.
        attention: As `Recipe.attention`. "explicit" and a library's name change the module.
        own_dtypes: Whether float32 weights stay so and 16-bit ones stay 16-bit.
    """
    numerics, training = workload.numerics, workload.mode == "train"
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if (dtype := step_dtype(tensor.dtype, numerics, own_dtypes, is_input=False)) != tensor.dtype:
            tensor.data = tensor.data.to(dtype)
    if attention == "explicit":
        _spell_out_attention(module)
    elif attention in ATTENTION_LIBRARIES:
        fuse_attention(module, without_masks=attention in FLASH_LIBRARIES)
    if training and workload.recompute != "none":
        (recompute_blocks if workload.recompute == "full" else recompute_attention)(module)
    if not workload.lora:
        return []
    # peft trains adapters in float32 whatever the model's dtype. Over master weights, it is the masters that are so.
    adapters = getattr(torch, numerics.weights) if training and numerics.master else torch.float32
    keeps_activations = training and workload.recompute != "full" and not recomputes_blocks(module)
    return add_adapters(module, workload.lora, workload.lora_targets, adapters, keeps_activations)


def autocast_dtype(workload: Workload) -> torch.dtype | None:
    """The dtype of the autocast that the forward pass runs under, if any.

    Float32 adapters on a 16-bit model are trained under one, as by the Trainer's bf16 flag. Without it, their matmuls
    and the sums with their results would be float32 too, and the step an eighth slower.
    """
    numerics = workload.numerics
    has_wide_adapters = workload.lora and workload.mode == "train" and numerics.is_16_bit and not numerics.master
    return getattr(torch, numerics.arithmetic) if numerics.autocast or has_wide_adapters else None


def step_dtype(dtype: torch.dtype, numerics: Precision, own_dtypes: bool, is_input: bool) -> torch.dtype:
    """What a tensor of `dtype` is cast to before the step. With `own_dtypes`, each weight keeps its width."""
    if dtype not in (torch.float32, *_HALVES):
        return dtype
    weights = getattr(torch, numerics.weights)
    if not own_dtypes or (is_input and weights in _HALVES):
        return weights
    return getattr(torch, numerics.arithmetic) if dtype in _HALVES and numerics.is_16_bit else dtype


def _spell_out_attention(module: nn.Module) -> None:
    """Use the libraries' own switches. What still calls PyTorch's attention is kept from its fused kernels later."""
    for model in transformers_models(module):
        if model.config._attn_implementation != "eager":
            model.set_attn_implementation("eager")
    if "timm" in sys.modules:
        for layer in module.modules():
            if "fused_attn" in vars(layer):
                vars(layer)["fused_attn"] = False
