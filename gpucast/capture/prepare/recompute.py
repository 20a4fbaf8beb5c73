"""Activation checkpointing, of whole blocks or of attention alone. It is PyTorch's non-reentrant kind."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from gpucast.capture.prepare.layers import attention_layers, blocks, transformers_models
from gpucast.errors import GpucastError

_PROJECTIONS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_SCORES = re.compile("bmm|softmax|scaled_dot_product")


def recompute_blocks(module: nn.Module) -> None:
    """Each block keeps only its inputs, and runs again in the backward pass."""
    _forgo_caches(module)
    covered: set[nn.Module] = set()
    for model in transformers_models(module):
        if model.supports_gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable(**{enable.__name__.replace("enable", "kwargs"): {"use_reentrant": False}})
            covered.update(model.modules())
    others = [] if module in covered else [block for block in blocks(module) if covered.isdisjoint(block.modules())]
    if not covered and not others:
        raise GpucastError(
            f"{type(module).__name__} has no blocks to recompute. A block is a module of several layers in an "
            "nn.ModuleList or nn.Sequential. Leave out recompute, or call torch.utils.checkpoint in the model."
        )
    for block in others:
        vars(block)["forward"] = functools.partial(_checkpointed, block.forward, checkpoint.noop_context_fn)


def recompute_attention(module: nn.Module) -> None:
    """Each attention layer keeps its input and its queries, keys and values, but no scores."""
    layers = attention_layers(nn.ModuleList([module]))
    if not layers:
        raise GpucastError(
            f"{type(module).__name__} has no attention layer to recompute: no layer has a name such as attn, or a "
            "class such as SelfAttention. Set recompute to full or none."
        )
    _forgo_caches(module)
    for layer in _checkpointed_layers(module):
        vars(layer)["gradient_checkpointing"] = False
    for layer in layers:
        vars(layer)["forward"] = functools.partial(_checkpointed, layer.forward, _keeping_projections)


def recomputes_blocks(module: nn.Module) -> bool:
    """Return whether transformers' own checkpointing is switched on in `module`."""
    return bool(_checkpointed_layers(module))


def _checkpointed_layers(module: nn.Module) -> list[nn.Module]:
    layers = (layer for model in transformers_models(module) for layer in model.modules())
    return [layer for layer in layers if vars(layer).get("gradient_checkpointing")]


def _forgo_caches(module: nn.Module) -> None:
    """A layer that ran twice would add to its key-value cache twice."""
    for layer in (layer for model in transformers_models(module) for layer in model.modules()):
        if hasattr(getattr(layer, "config", None), "sub_configs"):
            layer.config.use_cache = False


def _checkpointed(forward: Callable, contexts: Callable, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The checkpoint learns the device, and so which autocast to repeat, from its positional arguments.
    names, count = list(kwargs), len(args)

    def run(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return checkpoint.checkpoint(run, *args, *kwargs.values(), use_reentrant=False, context_fn=contexts)


def _keeping_projections() -> tuple:
    """The output projection needs no keeping: a checkpoint stops once it has all that the backward pass reads."""
    past_scores = set()  # the passes, first or second, that have come that far

    def policy(context: Any, op: Any, *_: Any, **__: Any) -> checkpoint.CheckpointPolicy:
        if _SCORES.search(str(op)):
            past_scores.add(context.is_recompute)
        keep = op in _PROJECTIONS and context.is_recompute not in past_scores
        return checkpoint.CheckpointPolicy.MUST_SAVE if keep else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE

    # Some layers scale their queries in place, and only the time of the second pass matters here.
    return checkpoint.create_selective_checkpoint_contexts(policy, allow_cache_entry_mutation=True)
