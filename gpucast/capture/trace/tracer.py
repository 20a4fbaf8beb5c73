"""The dispatch mode that records each operator on meta tensors, and when each allocation lives."""

import bisect
import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpucast.capture.ops import registry, torch_private
from gpucast.capture.ops.calls import META, Call, NotAffine, Scale, Spec, freeze, specs_in, thaw
from gpucast.capture.ops.lowering import Lowering, infer, lower, mutated_arguments, mutated_slots
from gpucast.capture.ops.rules import operator_of
from gpucast.capture.trace.example import Example
from gpucast.capture.trace.readings import Reading, Readings
from gpucast.capture.trace.structural_copy import map_tensors
from gpucast.capture.trace.undisturbed import Draws, HostTensors
from gpucast.capture.trace.values import Buffer, Event, Refusal, Values
from gpucast.graph.backend import Backend, Choices
from gpucast.graph.ir import Kernel, Node, Phase, Role

MAX_OPERATORS = 250_000  # views included
MAX_REMEMBERED_CALLS = 20_000
SPARSE_MESSAGE = "The model makes a sparse tensor in a way that gpucast cannot price"
QUANTISED_MESSAGE = "The model is quantised, and gpucast cannot price its kernels. Give the model as it was before"

aten = torch.ops.aten
_SLICERS = {aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int, aten.unfold.default}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "set_", "resize_"}
_TO_SPARSE = {aten._to_sparse.default, aten._to_sparse.sparse_dim, aten._to_sparse_csr.default}
_EMPTY = aten.empty.memory_format
_READERS = {aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default}
_CHECKS = {aten._assert_async.default, aten._assert_async.msg, aten._assert_tensor_metadata.default}


class TooManyOperators(Refusal):
    """The step has more than `MAX_OPERATORS`."""


class _Known(NamedTuple):
    """What the process has worked out about a call. Most calls repeat, within a model and between models."""

    call: Call
    result: Any  # frozen
    mutated: list[int]
    lowerings: dict[tuple, Lowering]


_known_calls: dict[tuple, _Known] = {}


@functools.cache
def _is_quantised(op: Any) -> bool:
    return op.namespace in ("quantized", "_quantized", "onednn") or op is aten.quantize_per_tensor.default


@functools.cache
def _is_view(op: Any) -> bool:
    return op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket.__name__ in _UNDECLARED_VIEWS


def _changes_only_itself(call: Call) -> bool:
    """Return whether the call is an activation in place, whose meta function is slow to say so."""
    return bool(mutated_arguments(call.op)) and len(call.inputs) == 1 and operator_of(call.op).kind == "elementwise"


class Tracer(torch_private.DispatchMode):
    def __init__(
        self, scale: Scale, example: Example, backend: Backend, readings: Readings | None, even_routing: bool
    ) -> None:
        """`readings` replace the values that the model reads, and `even_routing` its choice of experts."""
        super().__init__()
        self.choices = Choices(backend)
        self.scale = scale
        self.phase: Phase = "forward"
        self.module = ""
        self.kernels: dict[Kernel, int] = {}
        self.nodes: list[Node] = []
        self.buffers: list[Buffer] = []
        self.warnings: dict[str, None] = {}
        self.draws = Draws()
        self.readings: list[Reading] = []  # what the model has read
        self.substitutes: dict[int, tuple[Tensor, Tensor]] = {}  # constants in compiled code, and their twins, by id
        self._given_readings = readings
        self.values = Values(scale, self.warn, example, self.draws, even_routing)
        self._expected: dict[int, Callable[[Buffer], None]] = {}
        self._host = HostTensors()
        self._live: dict[int, tuple[Buffer, weakref.ref]] = {}
        self._lowerings: dict[tuple[int, Phase], tuple[_Known, Lowering, list[int]]] = {}
        self._recomputing = False
        self._views = 0
        self._calls = 0
        self._imported = len(sys.modules)
        self._sequence_numbers = [0]  # autograd's, at each change of module
        self._modules = [""]

    def warn(self, sentence: str) -> None:
        self.warnings[sentence] = None

    def _enter_module(self, path: str) -> None:
        self.module = path
        self._sequence_numbers.append(torch_private.next_sequence_number())
        self._modules.append(path)

    def expect(self, tensor: Tensor, on_first_use: Callable[[Buffer], None]) -> None:
        """Have `on_first_use` called with the allocation behind `tensor`, if and when that starts to be followed."""
        self._expected[torch_private.storage_id(tensor.untyped_storage())] = on_first_use

    def buffer(self, tensor: Tensor, role: Role = "activation") -> Buffer:
        """The allocation behind `tensor`, which starts to be followed if it is new."""
        storage = tensor.untyped_storage()
        key = torch_private.storage_id(storage)
        if key in self._live:
            return self._live[key][0]
        buffer = Buffer(storage.nbytes(), role, len(self.nodes))
        if not tensor.is_meta:
            buffer.size_bytes, buffer.host = 0, storage

        def free(_: object) -> None:
            buffer.dies = len(self.nodes) - 1
            self._live.pop(key, None)
            self.values.note_death(buffer)

        self._live[key] = buffer, weakref.ref(storage, free)
        self.buffers.append(buffer)
        if key in self._expected:
            self._expected.pop(key)(buffer)
        return buffer

    def stop(self) -> None:
        """End the trace. Whatever is still alive stays so to the end of the step."""
        self._live.clear()
        self._expected.clear()
        self._host.restore()
        for buffer in self.buffers:  # they and their events form cycles, which only a slow, full collection would free
            buffer.events.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with torch_private.without_function_modes():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        self._calls += 1
        if self._calls > MAX_OPERATORS:
            raise TooManyOperators(
                f"The model launches more than {MAX_OPERATORS:,} operators in one step, which is the limit"
            )
        if len(sys.modules) != self._imported:
            # An import leaves cycles of frames, which reach the model's own and so would keep its tensors alive.
            self._imported = len(sys.modules)
            gc.collect(0)
        if self.substitutes:
            args = map_tensors(lambda tensor: self.substitutes.get(id(tensor), (tensor,))[-1], args)
        if _is_quantised(func):
            raise Refusal(QUANTISED_MESSAGE)
        if kwargs.get("layout", torch.strided) not in (torch.strided, None) or func in _TO_SPARSE:
            raise Refusal(SPARSE_MESSAGE)
        if func is _EMPTY and args[0] == [0] and kwargs.get("device") == META:
            return func(*args, **kwargs)  # each batch norm makes one, and it holds nothing
        if _is_view(func):
            return self._view(func, args, kwargs)
        tensors: list[Tensor] = []
        frozen = freeze(args, tensors)
        on_device = True
        for tensor in tensors:
            if not tensor.is_meta:
                self._host.protect(func, args, tensors)
                on_device = any(each.is_meta for each in tensors)
                break
        device = kwargs.get("device")
        to_host = device is not None and device.type == "cpu"
        if (not tensors or not on_device) and (to_host or device is None):
            with self.draws:
                return func(*args, **kwargs)
        if to_host and func is aten._to_copy.default:
            return self._read(Call(func, frozen, tuple(kwargs.items())), tensors)
        if device is not None:
            kwargs = {**kwargs, "device": META, "pin_memory": None}
        if kwargs.get("generator") is not None:  # it would make each call a new one
            kwargs = {**kwargs, "generator": None}
        key = func, frozen, freeze(list(kwargs.items()), tensors) if kwargs else (), tuple(map(type, args))
        known = _known_calls.get(key) or self._learn(Call(*key), tensors)
        if not isinstance(known, _Known):
            return known
        outputs: list[Tensor] = []
        result = self._results(known, tensors, outputs)
        self._record(known, tensors, outputs)
        return result

    def _view(self, func: Any, args: tuple, kwargs: dict) -> Any:
        self._views += func is not aten.detach.default
        result = func(*args, **kwargs)
        if not args[0].is_meta:
            self._host.protect(func, args, [args[0]])
        elif func is aten.resize_.default:
            self.buffer(result).size_bytes = result.untyped_storage().nbytes()
        if self.scale.probing:
            if func in _SLICERS:
                self.scale.check_kept(args[0].shape, (result if isinstance(result, Tensor) else result[0]).shape)
            elif func is aten.select.int and args[2] > 0:  # a loop over the samples
                self.scale.check_kept(args[0].shape, result.shape)
        return result

    def _learn(self, call: Call, tensors: list[Tensor]) -> Any:
        """Work out what `call` returns. The result is remembered if shapes alone decide it."""
        if call.op in _CHECKS:
            return None
        if call.op in _READERS:
            return self._read(call, tensors)
        try:
            result = call.inputs[0] if _changes_only_itself(call) else infer(call)
        except (RuntimeError, NotImplementedError) as error:
            dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(call.op.tags)
            if not (dynamic or isinstance(error, NotImplementedError) or call.op.namespace != "aten"):
                raise
            return _Known(call, self._run_for_shapes(call, tensors, bool(dynamic)), mutated_slots(call), {})
        if len(_known_calls) >= MAX_REMEMBERED_CALLS:
            _known_calls.clear()
        known = _known_calls[call] = _Known(call, result, mutated_slots(call) if mutated_arguments(call.op) else [], {})
        return known

    def _read(self, call: Call, tensors: list[Tensor]) -> Any:
        event = self._event(call, tensors)
        if self._given_readings:
            return self._given_readings.value(event)
        value = self.values.read(event)
        self.readings.append(Reading(call.op, value.clone() if isinstance(value, Tensor) else value))
        return value

    def _run_for_shapes(self, call: Call, tensors: list[Tensor], dynamic: bool) -> Any:
        """Run a call on the CPU for its shapes, if they depend on values or PyTorch has no meta kernel for it."""
        event = self._event(call, tensors)
        event.for_shape = True
        if self._given_readings:
            return self._given_readings.shapes(event)
        if self.scale.probing:
            raise NotAffine
        try:
            result = freeze([self.values.read(event)], [])[0]
        except (Refusal, NotImplementedError) as error:
            if dynamic or call.op.namespace != "aten":
                raise
            raise Refusal(
                f"torch {torch.__version__} can neither work out the shapes of {call.name} nor run it on the CPU at "
                "this size. The model is not at fault, and a later version of torch may do"
            ).with_traceback(error.__traceback__) from None
        self.readings.append(Reading(call.op, result))
        return result

    def _results(self, known: _Known, tensors: list[Tensor], outputs: list[Tensor]) -> Any:
        returns = torch_private.schema(known.call.op).returns if known.mutated else None
        if returns and returns[0].alias_info:
            for slot, spec in zip(known.mutated, specs_in(known.result), strict=False):
                if not tensors[slot].numel() and spec.numel:  # an empty `out` argument grows
                    self._view(aten.resize_.default, (tensors[slot], spec.shape), {})
            return tensors[known.mutated[0]] if len(returns) == 1 else tuple(tensors[slot] for slot in known.mutated)

        def make(spec: Spec) -> Tensor:
            outputs.append(spec.empty())
            return outputs[-1]

        result = thaw(known.result, make)
        return (
            tuple(result) if type(result) is list and len(torch_private.schema(known.call.op).returns) > 1 else result
        )

    def _event(self, call: Call, tensors: list[Tensor]) -> Event:
        return Event(call, [self.buffer(tensor) for tensor in tensors], [int(x.storage_offset()) for x in tensors])

    def _lower(self, known: _Known, has_outputs: bool) -> tuple[_Known, Lowering, list[int]]:
        variant = self.phase, self.scale, registry.USER_RULES.get(known.call.name) if registry.USER_RULES else None
        if variant not in known.lowerings:
            outputs = list(specs_in(known.result)) if has_outputs else []
            known.lowerings[variant] = lower(known.call, outputs, self.phase, self.scale)
        lowering = known.lowerings[variant]
        kernels = [self.kernels.setdefault(step.kernel, len(self.kernels)) for step in lowering.steps]
        self._lowerings[id(known), self.phase] = known, lowering, kernels
        return known, lowering, kernels

    def _record(self, known: _Known, tensors: list[Tensor], outputs: list[Tensor]) -> None:
        _, lowering, kernels = self._lowerings.get((id(known), self.phase)) or self._lower(known, bool(outputs))
        event = self._event(known.call, tensors)
        made = [self.buffer(tensor) for tensor in outputs]
        flops = sum(step.kernel.flops.fixed for step in lowering.steps)
        self.values.log(event, known.result, made, [event.buffers[slot] for slot in known.mutated], flops)
        slots = event.buffers + made
        for size_bytes in lowering.temporary_bytes:
            slots.append(Buffer(size_bytes, "temporary", len(self.nodes), len(self.nodes) + len(kernels) - 1))
            self.buffers.append(slots[-1])
        # A reentrant checkpoint's second pass shows only in that it turns gradients on again.
        recomputed = self.phase == "backward" and (self._recomputing or torch.is_grad_enabled())
        module = self.module if recomputed or self.phase == "forward" else self._backward_module()
        for step, kernel in zip(lowering.steps, kernels, strict=True):
            producers = sorted({slots[slot].writer for slot in step.reads} - {-1})
            for slot in step.writes:
                slots[slot].writer = len(self.nodes)
            self.nodes.append(Node(kernel, module, tuple(producers), self._views, recomputed))
            self._views = 0

    def _backward_module(self) -> str:
        number = torch_private.running_sequence_number()
        if number is None:  # accumulating a gradient belongs to whatever made it
            return self.nodes[-1].module if self.nodes else ""
        return self._modules[bisect.bisect_right(self._sequence_numbers, number) - 1]

    def start_checkpoint(self, original: Callable, frame: Any, again: Callable, /, *args: Any, **kwargs: Any) -> None:
        """Start a checkpoint whose second pass is put down to the module that ran the first."""
        original(frame, functools.partial(self._recompute, self.module, again), *args, **kwargs)

    def _recompute(self, path: str, again: Callable, /, *args: Any) -> None:
        outer, self._recomputing = self._recomputing, True
        try:
            self.within(path, again, *args)
        finally:
            self._recomputing = outer

    def within(self, path: str, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        outer = self.module
        self._enter_module(path)
        try:
            return function(*args, **kwargs)
        finally:
            self._enter_module(outer)
