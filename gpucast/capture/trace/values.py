"""Tensor values on demand: when a model reads one, the operators that lead to it run for real on the CPU."""

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpucast.capture.ops.calls import Call, NotAffine, Scale, Spec, specs_in
from gpucast.capture.ops.lowering import reads_first_input
from gpucast.capture.trace.example import Example
from gpucast.capture.trace.on_cpu import run_on_cpu
from gpucast.capture.trace.structural_copy import tensors_in
from gpucast.capture.trace.undisturbed import Draws
from gpucast.graph.ir import ROUTING_WARNING, Role

MAX_REAL_BYTES = 4 * 2**30
MAX_REAL_FLOPS = 2 * 10**12
_MAX_PROBE_BYTES = 2**29  # past this, a trace at the real batch is cheaper
_INVENTED_SPREAD = 0.1  # small, as the outputs of a freshly initialised head are

VALUES_WARNING = (
    "The model reads tensor values, so that part was run on the CPU. The result holds for these inputs and weights."
)
RANDOM_WARNING = (
    "The model reads values that depend on weights or inputs which it was not given, so random ones stood in."
)
TOO_LARGE_WARNING = "The model reads values that are too costly to compute on the CPU, so random ones stood in."

aten = torch.ops.aten
_ROUTERS = {aten.topk.default, aten.argmax.default, aten.max.dim}
_MASKERS = {aten.index.Tensor, aten.masked_select.default}  # the mask alone decides their result's shape
_CPU = torch.device("cpu")
_order = operator.attrgetter("order")

_KEEP_THE_NUMBER = {aten.all.default, aten.any.default, aten._to_copy.default}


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
    host: torch.UntypedStorage | None = None  # the contents of a tensor that is not on the device


@dataclass(slots=True, eq=False)
class Event:
    call: Call
    buffers: list[Buffer]  # of the input tensors
    offsets: list[int]
    order: int = -1
    result: Any = None
    made: Sequence[Buffer] = ()
    mutated: Sequence[Buffer] = ()
    flops: int = 0
    for_shape: bool = False  # only the shape of the result is wanted


@dataclass(slots=True)
class _Contents:
    storage: torch.UntypedStorage
    version: int = 0  # how many of the buffer's events it reflects


class _Needs(NamedTuple):
    events: list[Event]  # in order
    sources: list[Buffer]  # weights, inputs and host tensors to load first
    stale: bool  # something at hand has since been overwritten


class Values:
    def __init__(
        self, scale: Scale, warn: Callable[[str], None], example: Example, draws: Draws, even_routing: bool
    ) -> None:
        """Without `even_routing`, tokens are spread evenly over experts only where their scores cannot be computed."""
        self._scale, self._warn, self._example, self._draws = scale, warn, example, draws
        self.was_routed = False  # the model has read which experts its tokens go to
        self.left_experts_idle = False  # even routing had too few tokens to reach them all
        self._balanced = even_routing
        self._inventing = False  # the results of matmuls and convolutions
        self._count = 0
        self._held: dict[Buffer, _Contents] = {}
        self._held_bytes = 0
        self._dead: list[Buffer] = []
        self._flops = 0
        self._generator = torch.Generator().manual_seed(0)

    def log(self, event: Event, result: Any, made: list[Buffer], mutated: list[Buffer], flops: int) -> None:
        event.order, event.result, event.made, event.mutated, event.flops = self._count, result, made, mutated, flops
        self._count += 1
        for buffer in made + mutated:
            buffer.events.append(event)

    def note_death(self, buffer: Buffer) -> None:
        """Free a dead buffer's contents only after the next read, which may still need them."""
        if buffer in self._held:
            self._dead.append(buffer)

    def read(self, event: Event) -> Any:
        """The real result of a call that is about to be made."""
        event.order = self._count
        needs = self._needs(event, self._balanced)
        is_made_up = self._example.stand_in and all(map(_is_made_up_ones, needs.sources))
        if is_made_up and (number := _read_uniform(event, needs.events, needs.sources)) is not None:
            return number
        if needs.stale:
            self._held, self._held_bytes = {}, 0
            needs = self._needs(event, self._balanced)
        self.was_routed |= any(map(_is_router, needs.events)) and self._example.has_experts
        if self.was_routed and not self._balanced and not self._is_real(needs):
            routed = self._needs(event, balanced=True)
            if any(map(_is_router, routed.events)):
                self._balanced, needs = True, routed
        if self._scale.probing and (self._balanced or any(map(_is_learned, needs.sources)) or not self._fits(needs)):
            raise NotAffine
        if not self._fits(needs):
            self._inventing = True
            needs = self._needs(event, self._balanced)
        if not self._fits(needs):
            raise Refusal(
                "The model reads a tensor's values, and the tensors that lead to them are too large for the CPU. The "
                f"limit is {MAX_REAL_BYTES // 2**30} GiB, so try a smaller batch or change the code that reads them"
            )
        for buffer in needs.sources:
            self._load(buffer)
        last_reader = {buffer: each for each in (*needs.events, event) for buffer in (*each.buffers, *each.made)}
        for each in needs.events:
            self._run(each)
            self._release(b for b in (*each.buffers, *each.made) if b.dies is not None and last_reader[b] is each)
        result = self._compute(event)
        self._release(self._dead)
        self._dead.clear()
        return result

    def _needs(self, event: Event, balanced: bool) -> _Needs:
        """Return what has yet to be computed before `event` can run. Balanced routers need no scores."""
        events: set[Event] = set()
        sources: list[Buffer] = []
        planned: dict[Buffer, int] = {}
        stale = False
        waiting = [event]
        while waiting:
            reader = waiting.pop()
            if (balanced and _is_router(reader)) or self._is_invented(reader):
                continue
            lends_shape = not reader.mutated and not reads_first_input(reader.call)
            lends_shape |= reader.for_shape and reader.call.op in _MASKERS
            for buffer in reader.buffers[lends_shape:]:
                held = self._held.get(buffer)
                version = bisect.bisect_left(buffer.events, reader.order, key=_order)
                stale |= held is not None and held.version > version
                if buffer not in planned:
                    planned[buffer] = held.version if held else 0
                    if held is None and not (buffer.events and buffer in buffer.events[0].made):
                        sources.append(buffer)
                writers = set(buffer.events[planned[buffer] : version]) - events
                planned[buffer] = max(planned[buffer], version)
                events |= writers
                waiting += writers
        return _Needs(sorted(events, key=_order), sources, stale)

    def _is_invented(self, event: Event) -> bool:
        return self._inventing and event.flops > 0 and not event.mutated

    def _compute(self, event: Event) -> Any:
        args, kwargs = event.call.thaw(self._reader(event))
        with self._draws:
            return run_on_cpu(event.call.op, args, kwargs)

    def _is_real(self, needs: _Needs) -> bool:
        return not any(buffer.source and buffer.source[1].is_meta for buffer in needs.sources) and self._fits(needs)

    def _fits(self, needs: _Needs) -> bool:
        made = [buffer for event in needs.events for buffer in event.made]
        changes: list[tuple[float, int]] = [(buffer.born, buffer.size_bytes) for buffer in made]
        changes += [(buffer.dies + 0.5, -buffer.size_bytes) for buffer in made if buffer.dies is not None]
        start_bytes = self._held_bytes + sum(buffer.size_bytes for buffer in needs.sources)
        peak_bytes = max(itertools.accumulate((change for _, change in sorted(changes)), initial=start_bytes))
        flops = self._flops + sum(event.flops for event in needs.events if not self._is_invented(event))
        return flops <= MAX_REAL_FLOPS and peak_bytes <= (_MAX_PROBE_BYTES if self._scale.probing else MAX_REAL_BYTES)

    def _allocate(self, buffer: Buffer) -> None:
        if buffer.host is None:
            storage = torch.zeros(buffer.size_bytes, dtype=torch.uint8, device=_CPU).untyped_storage()
        else:
            storage = buffer.host.cpu().clone()
        self._held[buffer] = _Contents(storage)
        self._held_bytes += buffer.size_bytes

    def _release(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if self._held.pop(buffer, None):
                self._held_bytes -= buffer.size_bytes

    def _load(self, buffer: Buffer) -> None:
        self._allocate(buffer)
        if buffer.source is None:
            return
        name, original, spec = buffer.source
        tensor = self._view(buffer, spec, 0)
        if original.is_meta:
            _invent(tensor, name, buffer.role, self._generator)
        else:
            tensor.copy_(tiled(original.detach(), tensor.shape))
        if _is_learned(buffer) or (buffer.role == "input" and not self._example.stand_in):
            self._warn(RANDOM_WARNING if original.is_meta else VALUES_WARNING)

    def _run(self, event: Event) -> None:
        specs = list(specs_in(event.result))
        if self._balanced and _is_router(event):
            self._warn(ROUTING_WARNING)
            if specs[-1].numel < event.call.args[0].shape[-1]:
                self.left_experts_idle = True
            experts = torch.arange(specs[-1].numel, device=_CPU) % event.call.args[0].shape[-1]
            results = [torch.ones(specs[-1].shape, device=_CPU), experts.view(specs[-1].shape)][-len(specs) :]
        elif self._is_invented(event):
            self._warn(TOO_LARGE_WARNING)
            results = [torch.randn(specs[0].shape, generator=self._generator, device=_CPU).mul_(_INVENTED_SPREAD)]
        else:
            results = tensors_in(self._compute(event))
            self._flops += event.flops
        for index, buffer in enumerate(event.made):
            if buffer in self._held:  # the call ran again for another of its results
                continue
            self._allocate(buffer)
            self._held[buffer].version = 1
            # Where the CPU returns other side results than CUDA, only the backward pass reads them.
            if index < len(results) and results[index].shape == specs[index].shape:
                self._view(buffer, specs[index], 0).copy_(results[index])
        for buffer in event.mutated:
            self._held[buffer].version += 1

    def _view(self, buffer: Buffer, spec: Spec, offset: int) -> Tensor:
        if buffer not in self._held:  # it only lends its shape
            return spec.empty(_CPU)
        tensor = torch.empty(0, dtype=spec.dtype, device=_CPU)
        return tensor.set_(self._held[buffer].storage, offset, spec.shape, spec.stride)

    def _reader(self, event: Event) -> Callable[[Spec], Tensor]:
        places = zip(event.buffers, event.offsets, strict=True)

        def make(spec: Spec) -> Tensor:
            buffer, offset = next(places)
            return self._view(buffer, spec, offset)

        return make


def tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `tensor` with its samples repeated or cut, so that it has `shape`."""
    for dim, size in enumerate(shape):
        if size != tensor.shape[dim]:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor


def _is_learned(buffer: Buffer) -> bool:
    return buffer.source is not None and buffer.source[2].dtype.is_floating_point


def _is_made_up_ones(buffer: Buffer) -> bool:
    return buffer.role == "input" and bool(buffer.source and buffer.source[1].is_meta) and not _is_learned(buffer)


def _is_router(event: Event) -> bool:
    """Whether the call picks the best few of each row of scores."""
    if event.call.op not in _ROUTERS or event.result is None:
        return False
    scores, *rest = event.call.args
    dim = (rest[1] if len(rest) > 1 else -1) if event.call.op is aten.topk.default else (rest[0] if rest else None)
    return scores.dtype.is_floating_point and len(scores.shape) > 1 and dim in (-1, len(scores.shape) - 1)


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


def _read_uniform(reader: Event, events: Sequence[Event], ones: Sequence[Buffer]) -> bool | float | None:
    """Return the number that `reader` reads after `events` on inputs that are all ones, or None if it cannot tell.

    It works on one element of each tensor. transformers asks whether a mask is all ones, and at the probe batch that
    mask would take gigabytes.
    """
    if reader.call.op is not aten._local_scalar_dense.default:
        return None
    numbers = {buffer: torch.ones((), dtype=buffer.source[2].dtype, device="cpu") for buffer in ones if buffer.source}
    for event in events:
        if len(event.made) != 1 or event.mutated or (result := _run_on_numbers(event, numbers)) is None:
            return None
        numbers[event.made[0]] = result
    last = numbers.get(reader.buffers[0])
    return None if last is None or last.dtype != reader.call.inputs[0].dtype else last.item()


def _run_on_numbers(event: Event, numbers: dict[Buffer, Tensor]) -> Tensor | None:
    op, specs = event.call.op, event.call.inputs
    given = [numbers[buffer] for buffer in event.buffers if buffer in numbers]
    if [x.dtype for x in given] != [spec.dtype for spec in specs] or not all(spec.numel for spec in specs):
        return None
    if not (op in _KEEP_THE_NUMBER or op is aten.sum.default or torch.Tag.pointwise in op.tags):
        return None

    def one_element(spec: Spec) -> Tensor:
        return given.pop(0).reshape([1] * len(spec.shape))

    args, kwargs = event.call.thaw(one_element)
    result = op(*args, **{name: value for name, value in kwargs.items() if name not in ("device", "pin_memory")})
    return result * specs[0].numel if op is aten.sum.default else result
