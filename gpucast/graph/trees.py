"""Tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the containers in `value`, with `change` applied to each tensor. Anything else is shared."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(change, item) for item in value]
        if isinstance(value, tuple) and all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if hasattr(value, "_make"):
            return value._make(items)
        return type(value)(items)
    if isinstance(value, (dict, UserDict)):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(change, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    elif isinstance(value, SimpleNamespace) or _holds_tensors(value):
        names = list(vars(value))
    else:
        return value
    fields = {name: map_tensors(change, getattr(value, name)) for name in names}
    if all(item is getattr(value, name) for name, item in fields.items()):
        return value
    twin = copy.copy(value)
    for name, item in fields.items():
        object.__setattr__(twin, name, item)  # also where the dataclass is frozen
    return twin


def _holds_tensors(value: Any) -> bool:
    """Whether `value` is a plain object with tensors as attributes, such as a batch class of the user's."""
    return not callable(value) and any(isinstance(item, Tensor) for item in getattr(value, "__dict__", {}).values())


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
