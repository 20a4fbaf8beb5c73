"""Tensor values on demand: when a model reads one, the operators that lead to it run for real on the CPU."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpucast.graph.batching import NotAffine, Scale
from gpucast.graph.calls import Call, Spec, specs_in
from gpucast.graph.ir import Role
from gpucast.graph.lowering import reads_first_input
from gpucast.graph.on_cpu import run_on_cpu

MAX_REAL_BYTES = 4 * 2**30
MAX_REAL_FLOPS = 2 * 10**12

VALUES_WARNING = (
    "The model reads tensor values, so that part was run on the CPU. The result holds for these inputs and weights."
)
RANDOM_WARNING = (
    "The model reads values that depend on weights or inputs which it was not given, so random ones stood in."
)
ROUTING_WARNING = "Tokens are assumed to be routed evenly over the experts."

aten = torch.ops.aten
_ROUTERS = {aten.topk.default, aten.argmax.default, aten.max.dim}
_CPU = torch.device("cpu")


class Refusal(BaseException):
    """Capture cannot go on. No Exception, so that the model's own handlers let it pass."""


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation during a trace."""

    size_bytes: int
    role: Role
    born: int
    dies: int | None = None
    writer: int = -1  # the last node that wrote to it
    events: list["Event"] = field(default_factory=list)  # the calls that wrote to it
    source: tuple[str, Tensor, Spec] | None = None  # the name and original of a weight or input, and how it lies here
    storage: torch.UntypedStorage | None = None  # its real contents, once they were needed


@dataclass(slots=True, eq=False)
class Event:
    call: Call
    buffers: list[Buffer]  # of the input tensors
    offsets: list[int]
    order: int = -1
    result: Any = None
    made: Iterable[Buffer] = ()
    flops: int = 0
    done: bool = False


class Values:
    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.warnings: dict[str, None] = {}
        self.stand_in_inputs = False  # whether the inputs are the library's usual ones, whose values mean nothing
        self._events: list[Event] = []
        self._settled = 0  # events before this one have all run
        self._held: set[Buffer] = set()
        self._flops = 0
        self._generator = torch.Generator().manual_seed(0)

    def log(self, event: Event, result: Any, made: list[Buffer], mutated: list[Buffer], flops: int) -> None:
        event.order, event.result, event.made, event.flops = len(self._events), result, made, flops
        self._events.append(event)
        for buffer in made + mutated:
            buffer.events.append(event)
        if mutated and any(buffer.storage is not None and buffer.size_bytes == 0 for buffer in mutated):
            event.done = True  # never write to a host tensor of the user's

    def read(self, event: Event) -> Any:
        """The real result of a call that is about to be made."""
        event.order = len(self._events)
        needed, sources = self._needs(event, stop_at_routers=True)
        routed = not any(_is_learned(buffer) for buffer in sources) and any(map(_is_router, needed))
        if not routed or self._has_real_values(event):
            routed = False
            needed, sources = self._needs(event, stop_at_routers=False)
        if self.scale.probing and (routed or any(map(_is_learned, sources))):
            raise NotAffine
        if not self._affordable(needed, sources):
            if self.scale.probing:
                raise NotAffine
            raise Refusal(
                "The model reads a tensor's values, and is too large to run on the CPU to find them (the limits are "
                f"{MAX_REAL_BYTES // 2**30} GiB and {MAX_REAL_FLOPS // 10**12} TFLOP). Try a smaller batch, or take "
                "the dependence on values out"
            )
        for buffer in sources:
            self._load(buffer)
        last_reader = {buffer: each for each in needed for buffer in each.buffers}
        for each in needed:
            self._run(each, routed and _is_router(each))
            self._release(each, last_reader, event)
        args, kwargs = event.call.thaw(_reader(event))
        return run_on_cpu(event.call.op, args, kwargs)

    def _has_real_values(self, event: Event) -> bool:
        needed, sources = self._needs(event, stop_at_routers=False)
        given = all(not buffer.source[1].is_meta for buffer in sources if buffer.source)
        return given and ROUTING_WARNING not in self.warnings and self._affordable(needed, sources)

    def _needs(self, event: Event, stop_at_routers: bool) -> tuple[list[Event], list[Buffer]]:
        """The calls that have yet to run before `event` can, in order, and the weights and inputs that they read."""
        needed: set[Event] = set()
        sources: dict[Buffer, None] = {}
        waiting = [event]
        while waiting:
            reader = waiting.pop()
            if stop_at_routers and _is_router(reader):
                continue
            lends_shape = not reads_first_input(reader.call) and not reader.call.name.endswith("_")
            for buffer in reader.buffers[lends_shape:]:
                if buffer.storage is None and (buffer.source or not buffer.events):
                    sources[buffer] = None
                for writer in buffer.events:
                    if not writer.done and writer.order < reader.order and writer not in needed:
                        needed.add(writer)
                        waiting.append(writer)
        return sorted(needed, key=lambda each: each.order), list(sources)

    def _affordable(self, needed: list[Event], sources: list[Buffer]) -> bool:
        if self._flops + sum(each.flops for each in needed) > MAX_REAL_FLOPS:
            return False
        size_bytes = sum(buffer.size_bytes for buffer in (*self._held, *sources))
        changes = []
        for buffer in (buffer for each in needed for buffer in each.made):
            changes += [
                (buffer.born, buffer.size_bytes),
                (math.inf if buffer.dies is None else buffer.dies + 0.5, -buffer.size_bytes),
            ]
        peak_bytes = size_bytes
        for _, change in sorted(changes):
            size_bytes += change
            peak_bytes = max(peak_bytes, size_bytes)
        return peak_bytes <= (MAX_REAL_BYTES // 8 if self.scale.probing else MAX_REAL_BYTES)

    def _allocate(self, buffer: Buffer) -> None:
        buffer.storage = torch.zeros(buffer.size_bytes, dtype=torch.uint8, device=_CPU).untyped_storage()
        self._held.add(buffer)

    def _load(self, buffer: Buffer) -> None:
        self._allocate(buffer)
        if buffer.source is None:
            return
        name, original, spec = buffer.source
        tensor = _view(buffer, spec, 0)
        if original.is_meta:
            _invent(tensor, name, buffer.role, self._generator)
        elif original.shape == tensor.shape:
            tensor.copy_(original)
        else:  # the example's samples, repeated or cut to another batch
            tensor.copy_(original[torch.arange(len(tensor), device=original.device) % len(original)])
        if _is_learned(buffer) or (buffer.role == "input" and not self.stand_in_inputs):
            self.warnings[RANDOM_WARNING if original.is_meta else VALUES_WARNING] = None

    def _run(self, event: Event, balance: bool) -> None:
        specs = list(specs_in(event.result))
        if balance:
            self.warnings[ROUTING_WARNING] = None
            choices = event.call.args[0].shape[-1]
            indices = torch.arange(specs[-1].numel, device=_CPU).view(specs[-1].shape) % choices
            results = [torch.ones((), device=_CPU), indices][-len(specs) :]
        else:
            args, kwargs = event.call.thaw(_reader(event))
            results = [
                each
                for each in torch.utils._pytree.tree_leaves(run_on_cpu(event.call.op, args, kwargs))
                if each is not None
            ]
            self._flops += event.flops
        for index, buffer in enumerate(event.made):
            self._allocate(buffer)
            # Where the CPU returns other side results than CUDA, only the backward pass reads them.
            if index < len(results) and (balance or results[index].shape == specs[index].shape):
                _view(buffer, specs[index], 0).copy_(results[index])
        event.done = True

    def _release(self, event: Event, last_reader: dict[Buffer, Event], wanted: Event) -> None:
        """Drop contents that the model has dropped too. They are computed again if a later read needs them."""
        for buffer in event.buffers:
            if (
                buffer.dies is not None
                and last_reader[buffer] is event
                and buffer in self._held
                and buffer not in wanted.buffers
            ):
                self._held.remove(buffer)
                buffer.storage = None
                for writer in buffer.events:
                    writer.done = False


def _is_learned(buffer: Buffer) -> bool:
    return buffer.source is not None and buffer.source[2].dtype.is_floating_point


def _is_router(event: Event) -> bool:
    """Whether the call picks the best few of each row of scores."""
    if event.call.op not in _ROUTERS or event.order < 0 or event.result is None:
        return False
    scores, *rest = event.call.args
    dim = (rest[1] if len(rest) > 1 else -1) if event.call.op is aten.topk.default else (rest[0] if rest else None)
    return scores.dtype.is_floating_point and len(scores.shape) > 1 and dim in (-1, len(scores.shape) - 1)


def _view(buffer: Buffer, spec: Spec, offset: int) -> Tensor:
    if buffer.storage is None:  # it only lends its shape
        return spec.empty(_CPU)
    return torch.empty(0, dtype=spec.dtype, device=buffer.storage.device).set_(
        buffer.storage, offset, spec.shape, spec.stride
    )


def _reader(event: Event) -> Callable[[Spec], Tensor]:
    places = zip(event.buffers, event.offsets, strict=True)

    def make(spec: Spec) -> Tensor:
        buffer, offset = next(places)
        return _view(buffer, spec, offset)

    return make


def _invent(tensor: Tensor, name: str, role: Role, generator: torch.Generator) -> None:
    """Values like those of a freshly initialised model, or of a plain input with nothing masked."""
    if not tensor.is_floating_point():
        tensor.fill_(role == "input")
    elif role == "input":
        tensor.uniform_(generator=generator)
    elif tensor.dim() > 1:
        bound = (tensor.numel() / max(len(tensor), 1) or 1) ** -0.5
        tensor.uniform_(-bound, bound, generator=generator)
    elif not name.endswith(("bias", "mean")):
        tensor.fill_(1)
