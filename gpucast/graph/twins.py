"""Meta twins of a model's tensors, in the workload's dtype and layout, lent to the model for one trace."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpucast.graph.batching import NotAffine
from gpucast.graph.calls import Spec, dense, spec_of
from gpucast.graph.ir import Role
from gpucast.graph.tracer import SPARSE_MESSAGE, Tracer
from gpucast.graph.trees import PLAIN, map_tensors
from gpucast.graph.values import Refusal
from gpucast.workload import Workload

_CASTS = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BOOKKEEPING = frozenset(vars(nn.Module()))
_WEIGHT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Twins:
    def __init__(self, tracer: Tracer, workload: Workload) -> None:
        self._tracer, self._workload = tracer, workload
        self._made: dict[int, Tensor] = {}  # by the original's id, so that shared weights stay shared
        self.parameters: dict[str, Tensor] = {}

    def twin(
        self, original: Tensor, role: Role, name: str = "", batch: int | None = None, parameter: bool = False
    ) -> Tensor:
        if id(original) in self._made:
            return self._made[id(original)]
        if original.layout != torch.strided or original.is_nested or original.is_quantized:
            raise Refusal(SPARSE_MESSAGE)
        spec = self._spec(original, role, batch)
        if role == "weight" and self._tracer.scale.carries(spec.numel):
            raise NotAffine
        twin = spec.empty()
        if role == "weight" and (parameter or isinstance(original, nn.Parameter)):
            if original.dtype != spec.dtype == torch.float32:
                dtype, precision = str(original.dtype).removeprefix("torch."), self._workload.precision
                self._tracer.warn(f"The model has {dtype} weights, but precision {precision} makes them float32.")
            name = f"{name}.{len(self.parameters)}" if name in self.parameters else name  # several in one plain list
            twin = self.parameters[name] = nn.Parameter(twin, original.requires_grad)
        elif original.requires_grad:
            twin.requires_grad_()
        self._tracer.buffer(twin, role).source = name, original, spec
        self._made[id(original)] = twin
        return twin

    def _spec(self, original: Tensor, role: Role, batch: int | None) -> Spec:
        shape, dtype = tuple(original.shape), original.dtype
        if batch is not None:
            shape = (batch, *shape[1:])
        if dtype in _WEIGHT_DTYPES:
            dtype = _CASTS.get(self._workload.precision, torch.float32)
        last = len(shape) == 4 and (
            self._workload.channels_last or (not original.is_contiguous() and spec_of(original).is_dense(True))
        )
        return dense(shape, dtype, last)

    @contextlib.contextmanager
    def lent_to(self, model: nn.Module) -> Iterator[None]:
        """Each module works on a copy of its attributes meanwhile, so whatever `forward` changes is dropped."""
        waiting, lent = list(model.named_modules()), set()
        with contextlib.ExitStack() as undo:
            for path, module in waiting:  # grows by the modules that are kept in plain lists and dictionaries
                if id(module) in lent:
                    continue
                lent.add(id(module))
                if isinstance(module, torch.jit.ScriptModule):
                    self._lend_to_script(module, path, undo)
                else:
                    attributes = self._attributes(module, path, waiting)
                    undo.callback(object.__setattr__, module, "__dict__", vars(module))
                    object.__setattr__(module, "__dict__", attributes)
            yield

    def _attributes(self, module: nn.Module, path: str, waiting: list[tuple[str, nn.Module]]) -> dict[str, Any]:
        attributes = dict(vars(module))
        prefix = f"{path}." if path else ""
        for group in ("_parameters", "_buffers"):
            attributes[group] = {
                name: tensor if tensor is None else self.twin(tensor, "weight", prefix + name)
                for name, tensor in attributes[group].items()
            }
        for name, value in vars(module).items():
            if type(value) not in PLAIN and name not in _BOOKKEEPING:
                attributes[name] = self._attribute(value, prefix + name, waiting)
        attributes["_modules"] = dict(attributes["_modules"])
        attributes["_non_persistent_buffers_set"] = set(attributes["_non_persistent_buffers_set"])
        # Calling a module goes through this attribute, which costs less than hooks and sets `Module.compile` aside.
        attributes["_compiled_call_impl"] = functools.partial(self._tracer.within, path, module._call_impl)
        if isinstance(module, nn.TransformerEncoder):
            attributes["use_nested_tensor"] = False  # padding is priced like any other token
        return attributes

    def _attribute(self, value: Any, path: str, waiting: list[tuple[str, nn.Module]]) -> Any:
        if type(value) is tuple and all(type(item) in PLAIN for item in value):
            return value

        def on_module(module: nn.Module) -> None:
            waiting.extend(module.named_modules(prefix=f"{path}.{len(waiting)}"))

        return map_tensors(lambda tensor: self.twin(tensor, "weight", path), value, on_module)

    def _lend_to_script(self, module: Any, path: str, undo: contextlib.ExitStack) -> None:
        """TorchScript keeps its attributes in C++."""
        undo.callback(module._c.setattr, "training", module.training)
        for is_parameter, named in ((True, module.named_parameters), (False, module.named_buffers)):
            for name, tensor in list(named(recurse=False)):
                undo.callback(module._c.setattr, name, tensor)
                module._c.setattr(
                    name, self.twin(tensor, "weight", f"{path}.{name}".lstrip("."), parameter=is_parameter)
                )
