"""Finding the parts of any module by their structure: its blocks, its attention layers and its transformers models."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_ATTENTION_CLASS = re.compile(r"(Attention|Attn|MHA|MHSA)(\d[dD]|V\d|Cl|Rope)?$")
_ATTENTION_NAME = re.compile(r"(^|[._])(attn|attention)\d?$")


def blocks(parent: nn.Module) -> list[nn.Module]:
    """The members of `parent`'s lists that are made of several layers. A stage of such blocks is not one itself."""
    found = []
    for name, child in parent.named_children():
        if "expert" in name or not any(child.children()):
            continue
        inner = blocks(child)
        is_member = isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential) and _weights([child]) > 0
        found += [child] if is_member and not _is_stage(child, inner) else inner
    return list(dict.fromkeys(found))


def _is_stage(module: nn.Module, inner: list[nn.Module]) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # which cannot be called
        return True
    repeats = Counter(map(type, inner))
    repeated = inner if isinstance(module, nn.Sequential) else [each for each in inner if repeats[type(each)] > 1]
    return 2 * _weights(repeated) > _weights([module])


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def attention_layers(parent: nn.Module) -> list[nn.Module]:
    """The innermost layers that are attention by their class's name, or else by their own."""
    found = []
    for name, child in parent.named_children():
        is_named = _ATTENTION_NAME.search(name) and any(child.children()) and not hasattr(child, "base_layer")
        found += attention_layers(child) or ([child] if is_named or _is_attention_class(type(child)) else [])
    return list(dict.fromkeys(found))


def _is_attention_class(kind: type) -> bool:
    return any(_ATTENTION_CLASS.search(each.__name__) for each in kind.__mro__)


def transformers_models(module: nn.Module) -> Iterator[Any]:
    """The outermost models of transformers in `module`. Whoever has one has imported that library."""
    library = sys.modules.get("transformers.modeling_utils")
    if library and isinstance(module, library.PreTrainedModel):
        yield module
    elif library:
        for child in module.children():
            yield from transformers_models(child)
