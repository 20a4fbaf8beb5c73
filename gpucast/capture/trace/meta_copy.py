"""A weightless copy of a model and its inputs: meta twins of their tensors, in the workload's dtype and layout."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.capture.ops import torch_private
from gpucast.capture.ops.calls import META, NotAffine, Spec, dense, dtype_name, spec_of
from gpucast.capture.prepare import prepare, step_dtype
from gpucast.capture.trace.example import Example, Inputs
from gpucast.capture.trace.legacy_types import LEGACY_TYPES
from gpucast.capture.trace.sparse import SparseMatrix
from gpucast.capture.trace.structural_copy import BOOKKEEPING, PLAIN, StructuralCopy, all_plain, tensors_in
from gpucast.capture.trace.tracer import QUANTISED_MESSAGE, Tracer
from gpucast.capture.trace.values import Buffer, Refusal
from gpucast.workload import Workload

_dense = functools.lru_cache(maxsize=1024)(dense)  # most weights repeat a few shapes
_QUANTISERS = ("bitsandbytes", "torchao", "optimum")  # their weights are subclasses of Tensor


class MetaCopy:
    """This copies a model with a meta twin for each tensor, and tells the tracer when each twin takes up memory."""

    def __init__(self, tracer: Tracer, workload: Workload, own_dtypes: bool) -> None:
        """With `own_dtypes`, float32 weights stay so and 16-bit ones stay 16-bit."""
        self._tracer, self._workload, self._own_dtypes = tracer, workload, own_dtypes
        self._copy = StructuralCopy(self._twin)
        for original, replacement in LEGACY_TYPES.items():
            self._copy.replace(original, replacement)
        self._input_shapes: dict[int, tuple[int, ...]] = {}
        self._names: dict[int, str] = {}  # of twins, by their id
        self._paths: dict[int, str] = {}  # of copied modules, by their id
        self._unsupported: set[int] = set()  # the ids of tensors that have no twin
        self.parameters: dict[str, Tensor] = {}
        self.module = nn.Module()

    @property
    def compiled(self) -> bool:
        return self._copy.compiled

    def make(self, example: Example, inputs: Inputs) -> tuple[tuple, dict[str, Any]]:
        """Copy the module into `self.module`, prepare that for the workload, and return the copy of the inputs."""
        self._input_shapes = inputs.shapes
        args, kwargs = self._copy((inputs.args, inputs.kwargs))
        self.module = self._adopt(example.module, "")
        for warning in prepare(self.module, self._workload, example.attention, self._own_dtypes):
            self._tracer.warn(warning)
        if self._workload.lora:
            self._adopt_adapters()
        for key in inputs.shapes:  # a key-value cache frees its tensors as it replaces them
            self._copy.forget(key)
        self._input_shapes = {}
        return args, kwargs

    def path_of(self, layer: nn.Module) -> str:
        return self._paths[id(layer)]

    def release(self) -> None:
        """Free the copy at once. Left to the garbage collector, it would bring on a slow, full collection."""
        self._copy.clear()
        self.module = nn.Module()

    def call(self, original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run in place of every module's call. A module that the model has not registered is copied now."""
        if id(module) not in self._paths:
            # One that is made during the step, as a parametrisation is, holds only tensors that are twins already.
            if all(id(each) in self._names for each in itertools.chain(module.parameters(), module.buffers())):
                return original(module, *args, **kwargs)
            with torch_private.outside_modes():
                module = self._adopt(module, f"{self._tracer.module}.{type(module).__name__}".lstrip("."))
        return self._tracer.within(self._paths[id(module)], original, module, *args, **kwargs)

    def _adopt(self, original: nn.Module, prefix: str) -> nn.Module:
        root = self._copy(original)
        for path, module in root.named_modules(prefix=prefix):
            if id(module) not in self._paths:
                self._paths[id(module)] = path
                self._make_traceable(module)
                self._register(module, f"{path}." if path else "")
        return root

    def _adopt_adapters(self) -> None:
        """Register LoRA's adapters, which are made on the meta device, and the new paths of the layers they wrap."""
        for path, module in self.module.named_modules():
            if id(module) not in self._paths:
                for weight in module.parameters(recurse=False):
                    self._tracer.expect(weight, functools.partial(self._count_weight, weight, weight, spec_of(weight)))
                self._register(module, f"{path}.")
            self._paths[id(module)] = path

    def _make_traceable(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            for constant in torch_private.frozen_constants(module):
                self._tracer.substitutes[id(constant)] = constant, self._twin(constant, parameter=True)
        elif ".quantized." in type(module).__module__ and torch.ScriptObject in map(type, vars(module).values()):
            raise Refusal(QUANTISED_MESSAGE)  # its weights are packed
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # padding is priced like any other token
        elif isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            vars(module)["forward"] = functools.partial(module.module)  # `gpus` says how many there are
        torch_private.undo_compile_in_place(module)

    def _register(self, module: nn.Module, prefix: str) -> None:
        """A module's own tensors take up memory whether it uses them or not."""
        named = torch_private.own_tensors(module)
        for name, value in vars(module).items():
            if not (name in BOOKKEEPING or type(value) in PLAIN or (type(value) is tuple and all_plain(value))):
                named += [(name, tensor) for tensor in tensors_in(value)]
        for name, tensor in named:
            if id(tensor) in self._unsupported:
                raise _refusal_of(tensor)
            for part in tensor.parts if type(tensor) is SparseMatrix else (tensor,):
                if not nn.parameter.is_lazy(part):
                    self._names.setdefault(id(part), prefix + name)
                    self._tracer.buffer(part)

    def _twin(self, original: Tensor, parameter: bool = False) -> Tensor:
        if nn.parameter.is_lazy(original):
            return type(original)(original.requires_grad, device=META, dtype=self._dtype(original, False))  # type: ignore[call-arg,arg-type]
        shape = self._input_shapes.get(id(original))
        if original.is_nested or original.is_quantized or (original.layout != torch.strided and original.dim() != 2):
            if shape is not None:
                raise _refusal_of(original)
            self._unsupported.add(id(original))
            return original
        if original.layout != torch.strided:
            matrix = original.detach().to_sparse_coo().coalesce()
            parts = matrix.indices(), matrix.values().requires_grad_(original.requires_grad)
            indices, values = (self._dense_twin(part, None if shape is None else part.shape, False) for part in parts)
            return SparseMatrix.of(indices, values, original.shape, original.layout)
        return self._dense_twin(original, shape, parameter or isinstance(original, nn.Parameter))

    def _dense_twin(self, original: Tensor, input_shape: tuple[int, ...] | None, parameter: bool) -> Tensor:
        is_input = input_shape is not None
        shape = tuple(original.shape if input_shape is None else input_shape)
        last = len(shape) == 4 and (
            self._workload.channels_last or (not original.is_contiguous() and spec_of(original).is_dense(True))
        )
        spec = _dense(shape, self._dtype(original, is_input), last)
        twin = spec.empty()
        if parameter and not is_input:
            twin = nn.Parameter(twin, original.requires_grad)
        elif original.requires_grad:
            twin.requires_grad_()
        if type(original) in (Tensor, nn.Parameter) and vars(original):
            vars(twin).update(vars(original))
        if is_input:
            buffer = self._tracer.buffer(twin, "input")
            buffer.source = "", original, spec
        else:
            self._tracer.expect(twin, functools.partial(self._count_weight, twin, original, spec))
        return twin

    def _count_weight(self, twin: Tensor, original: Tensor, spec: Spec, buffer: Buffer) -> None:
        if self._tracer.scale.carries(spec.numel):
            raise NotAffine
        if type(original).__module__.startswith(_QUANTISERS):
            raise Refusal(QUANTISED_MESSAGE)
        name = self._names.get(id(twin)) or f"{self._tracer.module}.tensor".lstrip(".")
        if isinstance(twin, nn.Parameter):
            if original.dtype != spec.dtype == torch.float32:
                dtype, precision = dtype_name(original.dtype), self._workload.precision
                self._tracer.warn(f"The model has {dtype} weights, but precision {precision} makes them float32.")
            name = f"{name}.{len(self.parameters)}" if name in self.parameters else name  # several in one plain list
            self.parameters[name] = twin
        buffer.role, buffer.source, buffer.born = "weight", (name, original, spec), 0

    def _dtype(self, original: Tensor, is_input: bool) -> torch.dtype:
        return step_dtype(original.dtype, self._workload.numerics, self._own_dtypes, is_input)


def _refusal_of(tensor: Tensor) -> Refusal:
    if tensor.is_quantized:
        return Refusal(QUANTISED_MESSAGE)
    return Refusal("The model uses a nested tensor, or a sparse one that is no matrix, which gpucast cannot price")
