"""The values that a model read in one trace, told to it again at the probe batch, where computing them is too costly.

The graph for every batch then follows the branches that the example took.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpucast.capture.ops.calls import PROBE_BATCH, NotAffine, Scale, Spec, dense
from gpucast.capture.ops.registry import stem
from gpucast.capture.trace.values import Event

aten = torch.ops.aten
_COUNTERS = {"sum", "bincount", "histc", "count_nonzero", "scatter_add", "index_add", "cumsum"}
_SELECTORS = {"nonzero", "masked_select", "repeat_interleave", "index"}  # their results are as long as they find


class Reading(NamedTuple):
    op: Any
    value: Any  # a number, a real tensor, or the specs of a result whose shape depends on values


class Readings:
    def __init__(self, readings: Sequence[Reading], per_sample: bool) -> None:
        """`per_sample` says that the readings are of one sample, and that every sample of a batch is like it."""
        self._waiting, self._per_sample = iter(readings), per_sample
        self._scale = Scale(probing=True)

    def value(self, event: Event) -> Any:
        """Return the earlier result of a call that gives a number, or that copies a tensor to the host."""
        value = self._next(event)
        if isinstance(value, Tensor) and value.shape != event.call.args[0].shape:
            raise NotAffine
        is_integer = not event.call.args[0].dtype.is_floating_point and event.call.args[0].dtype != torch.bool
        return self._grown(value) if is_integer and type(value) is not bool and self._counts_samples(event) else value

    def shapes(self, event: Event) -> Any:
        """Return the earlier result of a call whose shape depends on values, grown to the probe batch."""
        result = self._next(event)
        if not self._grows(event.call.inputs) or _stem(event) == "bincount":
            return result
        if _stem(event) not in _SELECTORS:
            raise NotAffine
        dim = 0
        if event.call.op is aten.index.Tensor:
            dim, mask = next((dim, each) for dim, each in enumerate(event.call.args[1]) if each is not None)
            if not self._grows([mask]):
                raise NotAffine
        shape = [self._grown(size) if index == dim else size for index, size in enumerate(result.shape)]
        return dense(shape, result.dtype)

    def _next(self, event: Event) -> Any:
        reading = next(self._waiting, None)
        if reading is None or reading.op is not event.call.op:
            raise NotAffine
        return reading.value

    def _grown(self, count: Any) -> Any:
        if not self._per_sample:
            raise NotAffine
        return count * PROBE_BATCH

    def _grows(self, specs: Sequence[Spec]) -> bool:
        return any(self._scale.carries(spec.numel) for spec in specs)

    def _counts_samples(self, event: Event) -> bool:
        """Whether `event` reads a sum over the batch, through anything but a comparison."""
        waiting, seen = [event], {event}
        while waiting:
            reader = waiting.pop()
            if self._grows(reader.call.inputs) and _stem(reader) in _COUNTERS:
                return True
            for buffer, spec in zip(reader.buffers, reader.call.inputs, strict=True):
                if spec.dtype != torch.bool and not self._grows([spec]):
                    waiting += set(buffer.events) - seen
                    seen.update(buffer.events)
        return False


def _stem(event: Event) -> str:
    return stem(event.call.name).removeprefix("aten.")
