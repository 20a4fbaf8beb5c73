"""Operators that take functions, such as `torch.cond` and flex attention, run as plain code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpucast.capture.trace.values import Refusal

FLEX_WARNING = (
    "Flex attention is priced as compiled, fused attention in full, without its score function or block mask."
)


def run_higher_order(name: str, warn: Callable[[str], None], *args: Any, **kwargs: Any) -> Any:
    """The result of the operator called `name`."""
    if name not in _RULES:
        raise Refusal(f"The model uses the higher-order operator {name}, which gpucast cannot follow")
    if name == "flex_attention":
        warn(FLEX_WARNING)
    return _RULES[name](*args, **kwargs)


def _cond(predicate: Any, if_true: Callable, if_false: Callable, operands: tuple, **_: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Callable, body: Callable, carried: tuple, others: tuple, **_: Any) -> tuple:
    while condition(*carried, *others):
        carried = tuple(body(*carried, *others))
    return carried


def _scan(combine: Callable, carried: list, sequences: list, others: tuple = (), **_: Any) -> list:
    steps, count = [], len(carried)
    for items in zip(*sequences, strict=True):
        results = combine(*carried, *items, *others)
        carried = results[:count]
        steps.append(results[count:])
    return [*carried, *map(torch.stack, zip(*steps, strict=True))]


def _map(function: Callable, sequences: list, others: tuple, **_: Any) -> list:
    return _scan(function, [], sequences, others)


def _with_grad_mode(enabled: bool, function: Callable, *args: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return function(*args)


def _with_autocast(device: str, dtype: Any, enabled: bool, cache: Any, function: Callable, *args: Any) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return function(*args)


def _flex_attention(q: Tensor, k: Tensor, v: Tensor, score: Any, mask: Any, scale: float, *_: Any) -> tuple:
    result = functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    statistic = q.new_empty(q.shape[:-1], dtype=torch.float32)
    return result, statistic, statistic


_RULES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
    "flex_attention": _flex_attention,
}
