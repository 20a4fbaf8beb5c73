"""Running a model's code without a mark on the process: its draws, warnings, logs and tensors stay as found."""

import contextlib
import functools
import gc
import logging
import random
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpucast.capture.ops import torch_private
from gpucast.capture.ops.lowering import mutated_arguments
from gpucast.capture.trace.patching import Patches, ignored, patched, restoring

_PYTHON_DRAWS = [name for name in random.__all__ if hasattr(random.Random, name)]
_NUMPY_DRAWS = [name for name in np.random.__all__ if hasattr(np.random.RandomState, name)]


class Draws(torch_private.DispatchMode):
    """Seeded generators that stand in for the global ones. As a mode, it gives PyTorch's operators theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    @functools.cached_property
    def python(self) -> random.Random:
        return random.Random(0)

    @functools.cached_property
    def numpy(self) -> np.random.RandomState:
        return np.random.RandomState(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((x.device for x in args if isinstance(x, torch.Tensor)), None)
        if device is not None and device.type != "cpu":
            return func(*args, **kwargs)
        names = [argument.name for argument in torch_private.schema(func).arguments]
        if "generator" not in names:  # such as `rand`, whose kernel calls an operator that does take one
            with self:
                return torch_private.call_cpu_kernel(func, *args, **kwargs)
        if names.index("generator") >= len(args) and kwargs.get("generator") is None:
            kwargs = {**kwargs, "generator": self.generator}
        return func(*args, **kwargs)

    def patches(self) -> Patches:
        seeding: dict[str, Callable] = {
            "manual_seed": lambda _, seed: self.generator.manual_seed(int(seed)),
            "seed": lambda _: self.generator.initial_seed(),
            "get_rng_state": lambda _: self.generator.get_state(),
            "set_rng_state": lambda _, state: self.generator.set_state(state),
        }
        return {
            **{(owner, name): patch for owner in (torch, torch.random) for name, patch in seeding.items()},
            **{(torch.cuda, name): ignored for name in ("manual_seed", "manual_seed_all")},
            **{(random, name): functools.partial(self._draw, "python", name) for name in _PYTHON_DRAWS},
            **{(np.random, name): functools.partial(self._draw, "numpy", name) for name in _NUMPY_DRAWS},
        }

    def _draw(self, library: str, name: str, _: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(self, library), name)(*args, **kwargs)


class _InThisThread(threading.local):
    """The pattern of a warning filter. It matches every message in the thread that set `match`, and none elsewhere."""

    match: Callable = frozenset().__contains__


def _log_errors_only(original: Callable, logger: logging.Logger, record: logging.LogRecord) -> None:
    if record.levelno > logging.WARNING:
        original(logger, record)


_QUIET: Patches = {
    (logging.Logger, "handle"): _log_errors_only,
    **{(logging, name): ignored for name in ("basicConfig", "disable")},
    **{(warnings, name): ignored for name in ("filterwarnings", "simplefilter", "resetwarnings")},
}


@contextlib.contextmanager
def shielded(draws: Draws) -> Iterator[None]:
    """Do what `undisturbed` does, but leave it to the caller to run PyTorch's random operators under `draws`."""
    with patched({**_QUIET, **draws.patches()}):
        pattern = _InThisThread()
        pattern.match = re.compile("").match
        mute = "ignore", pattern, Warning, None, 0
        filters: Any = warnings.filters
        collecting = gc.isenabled()

        def restore() -> None:
            current: Any = warnings.filters  # another thread's `catch_warnings` may have made a copy
            for each in (filters, current):
                if mute in each:
                    each.remove(mute)
            if collecting:
                gc.enable()

        with restoring(restore):
            filters.insert(0, mute)
            gc.disable()  # a collection would end the lifetimes of tensors at random moments
            yield


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """This thread draws from seeded generators of its own, so that a capture repeats, and keeps quiet."""
    draws = Draws()
    with shielded(draws), draws:
        yield


class HostTensors:
    """This undoes what a trace changes in real tensors, which a model can reach through globals and closures."""

    def __init__(self) -> None:
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}

    def protect(self, op: Any, args: tuple, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_meta and tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._gradients:
                self._gradients[id(tensor)] = tensor, tensor.grad
                tensor.grad = None
        for index, _ in mutated_arguments(op):
            target = args[index] if index < len(args) else None
            changes = isinstance(target, Tensor) and not target.is_meta and torch.Tag.inplace_view not in op.tags
            if changes and target is not None and id(target) not in self._contents:
                self._contents[id(target)] = target, target.clone()

    def restore(self) -> None:
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient
        for tensor, contents in reversed(self._contents.values()):
            if tensor.shape == contents.shape:
                tensor.data.copy_(contents)
