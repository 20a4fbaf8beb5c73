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
from gpucast.graph.tracer import Tracer
from gpucast.graph.trees import map_tensors
from gpucast.workload import Workload

_CASTS = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BOOKKEEPING = frozenset(vars(nn.Module()))
_PLAIN = frozenset({int, float, bool, str, type(None)})


class Twins:
    def __init__(self, tracer: Tracer, workload: Workload) -> None:
        self._tracer, self._workload = tracer, workload
        self._made: dict[int, Tensor] = {}  # by the original's id, so that shared weights stay shared
        self.parameters: dict[str, Tensor] = {}

    def twin(self, original: Tensor, role: Role, name: str = "", batch: int | None = None) -> Tensor:
        if id(original) in self._made:
            return self._made[id(original)]
        spec = self._spec(original, role, batch)
        if role == "weight" and self._tracer.scale.carries(spec.numel):
            raise NotAffine
        twin = spec.empty()
        if isinstance(original, nn.Parameter):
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
        if dtype.is_floating_point and dtype != torch.float64:
            dtype = _CASTS.get(self._workload.precision, torch.float32)
        last = len(shape) == 4 and (
            self._workload.channels_last or (not original.is_contiguous() and spec_of(original).is_dense(True))
        )
        return dense(shape, dtype, last)

    @contextlib.contextmanager
    def lent_to(self, model: nn.Module) -> Iterator[None]:
        """Each module works on a copy of its attributes meanwhile, so whatever `forward` changes is dropped."""
        originals = []
        try:
            for path, module in list(model.named_modules()):
                originals.append((module, vars(module)))
                object.__setattr__(module, "__dict__", self._attributes(module, path))
            yield
        finally:
            for module, attributes in originals:
                object.__setattr__(module, "__dict__", attributes)

    def _attributes(self, module: nn.Module, path: str) -> dict[str, Any]:
        attributes = dict(vars(module))
        prefix = f"{path}." if path else ""
        for group in ("_parameters", "_buffers"):
            attributes[group] = {
                name: tensor if tensor is None else self.twin(tensor, "weight", prefix + name)
                for name, tensor in attributes[group].items()
            }
        for name in attributes.keys() - _BOOKKEEPING:
            if type(attributes[name]) not in _PLAIN:
                attributes[name] = map_tensors(
                    functools.partial(self.twin, role="weight", name=prefix + name), attributes[name]
                )
        attributes["_modules"] = dict(attributes["_modules"])
        attributes["_non_persistent_buffers_set"] = set(attributes["_non_persistent_buffers_set"])
        # Calling a module goes through this attribute, which costs less than hooks and sets `Module.compile` aside.
        attributes["_compiled_call_impl"] = functools.partial(self._tracer.within, path, module._call_impl)
        return attributes
