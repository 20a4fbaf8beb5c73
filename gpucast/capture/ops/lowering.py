"""What an operator call returns on CUDA, and the kernels that it launches, with the copies that it makes inside."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpucast.capture.ops import torch_private
from gpucast.capture.ops.calls import Call, Scale, Spec, freeze, specs_in
from gpucast.capture.ops.launcher import Launcher, SlotKernel
from gpucast.capture.ops.rules import operator_of
from gpucast.capture.ops.strides import broadcast, like
from gpucast.graph.ir import Phase

_pointwise_dtypes: dict[tuple, torch.dtype] = {}


class Lowering(NamedTuple):
    steps: tuple[SlotKernel, ...]
    temporary_bytes: tuple[int, ...]


@functools.cache
def mutated_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(torch_private.schema(op).arguments)
    return tuple((index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write)


def mutated_slots(call: Call) -> list[int]:
    """The input tensors that `call` writes to."""
    mutated = {key for pair in mutated_arguments(call.op) for key in pair}
    keys = [key for key, value in (*enumerate(call.args), *call.kwargs) for _ in specs_in(value)]
    return [slot for slot, key in enumerate(keys) if key in mutated]


def reads_first_input(call: Call) -> bool:
    """Return False if the first tensor only lends its shape, or is overwritten."""
    return operator_of(call.op).reads_first


def lower(call: Call, outputs: Sequence[Spec], phase: Phase, scale: Scale) -> Lowering:
    """Return the kernels and temporaries of `call`. `outputs` are the new tensors that it returns."""
    operator, inputs = operator_of(call.op), call.inputs
    slots = [*inputs, *outputs]
    reads = list(range(not operator.reads_first, len(inputs)))
    writes = mutated_slots(call) + list(range(len(inputs), len(slots)))
    launcher = Launcher(call, slots.copy(), reads, writes, phase, scale)
    if any(slots[slot].numel for slot in writes or reads):
        (operator.kernels or Launcher.launch)(launcher)
    return Lowering(tuple(launcher.steps), tuple(x.size_bytes for x in launcher.slots[len(slots) :]))


def infer(call: Call) -> Any:
    """The result of `call`, frozen like its arguments."""
    rule, kwargs = operator_of(call.op).shape, dict(call.kwargs)
    result = rule(*call.args, **kwargs) if rule and not mutated_arguments(call.op) else None
    if result is not None:
        return result
    if torch.Tag.pointwise in call.op.tags and len(torch_private.schema(call.op).returns) == 1 and "out" not in kwargs:
        return _pointwise(call)
    return _from_meta_function(call)


def _from_meta_function(call: Call) -> Any:
    args, kwargs = call.thaw()
    return freeze([call.op(*args, **kwargs)], [])[0]


def _pointwise(call: Call) -> Spec:
    inputs = call.inputs
    shape = broadcast(inputs)
    signature = (call.op, call.types, call.kwargs and str(call.kwargs), *((x.dtype, not x.shape) for x in inputs))
    if signature not in _pointwise_dtypes:
        _pointwise_dtypes[signature] = _from_meta_function(call).dtype
    return like(inputs, shape, _pointwise_dtypes[signature])
