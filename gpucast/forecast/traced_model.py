"""The model that a question is about, captured once for each way of running it."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from gpucast.errors import GpucastError
from gpucast.graph.backend import Backend
from gpucast.graph.cache import names_for, names_of
from gpucast.graph.ir import Graph
from gpucast.models.build import build_graph, example_batch, with_quantisation
from gpucast.models.hf_config import module_config
from gpucast.models.names import with_usual_size
from gpucast.models.recipe import Recipe
from gpucast.schema import cache_key, keywords_of, plain
from gpucast.workload import Workload

if TYPE_CHECKING:
    from torch import nn

Model: TypeAlias = "str | nn.Module"
MODEL_KEYWORDS = ("args", "kwargs", *(each.name for each in keywords_of(Recipe)))


def is_module(model: object) -> "TypeGuard[nn.Module]":
    """Whoever has a module has imported torch, and nobody else need wait for it."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


class TracedModel:
    def __init__(
        self,
        model: Model,
        *,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        input: str | Sequence[str] | None = (),
        attention: str | None = None,
        **sizes: Any,
    ) -> None:
        shapes = (input,) if isinstance(input, str) else () if input is None else input
        if not isinstance(shapes, tuple | list) or not all(isinstance(shape, str) for shape in shapes):
            raise GpucastError(f"input must be a shape such as '8x3x224x224', or a list of them, not {input!r}.")
        if not isinstance(kwargs, Mapping | None):
            raise GpucastError(f"kwargs must be a dict of the module's inputs, not a {type(kwargs).__name__}.")
        # Anything else is one input: a tensor, or a named tuple such as a packed sequence.
        self._args = () if args is None else tuple(args) if type(args) in (tuple, list) else (args,)
        self._kwargs = dict(kwargs or {})
        has_inputs = bool(self._args or self._kwargs)
        if is_module(model):
            if shapes or sizes.get("size") is not None or sizes.get("seq_len") is not None:
                raise GpucastError("A module takes its shapes from args and kwargs, not from input, size or seq_len.")
            if sizes.get("head") is not None:
                raise GpucastError("A module comes with its own head. head is for a Hugging Face config.")
            if sizes.get("steps") is not None:
                raise GpucastError("A module is priced as it runs. steps is for the config of a diffusion model.")
        elif not isinstance(model, str):
            raise GpucastError(f"model must be a name or a torch.nn.Module, not a {type(model).__name__}.")
        elif has_inputs:
            raise GpucastError(f"args and kwargs go with a module. For {model!r}, give batch, size or seq_len.")
        self._module = model if is_module(model) else None
        self.name = model if isinstance(model, str) else type(model).__name__
        self.recipe = Recipe(
            model=self.name, input=tuple(shapes), **{name: plain(size) for name, size in sizes.items()}
        )
        if attention is not None:
            self.recipe = replace(self.recipe, attention=attention)
        self._attention = None if attention is None else self.recipe.attention
        if self._module is None:
            self.recipe = with_usual_size(self.recipe)
        self._graphs: dict[str, Graph] = {}
        self._failures: dict[object, str] = {}

    @cached_property
    def batch(self) -> int:
        """The batch where none is asked for."""
        if self._module is None:
            return example_batch(self.recipe)
        from gpucast.capture.trace.batch_dims import inputs_batch
        from gpucast.capture.trace.example import Example

        return inputs_batch(Example.of(self._module, self._args, self._kwargs, self.recipe.batch_dim))

    def graph(self, workload: Workload, backend: Backend) -> Graph:
        key = repr(cache_key(workload, "graph"))
        for name in names_for(key, workload, backend):
            if name in self._graphs:
                return self._graphs[name]
        # A sweep asks again for each GPU, and a capture can take seconds to fail.
        attempt = key, workload.batch, workload.fused_kernels, backend
        if attempt in self._failures:
            raise GpucastError(self._failures[attempt])
        try:
            graph = self._capture(workload, backend)
            if graph.eager_attention and self._attention == "fused":
                raise GpucastError(f"{self.name} cannot run fused attention. Leave attention out, or make it explicit.")
        except GpucastError as error:
            self._failures[attempt] = str(error)
            raise
        self._graphs.update(dict.fromkeys(names_of(key, graph), graph))
        return graph

    def _capture(self, workload: Workload, backend: Backend) -> Graph:
        if self._module is None:
            return build_graph(self.recipe, workload, scalable=True, backend=backend)
        from gpucast.capture.trace.capture import capture_module

        graph = capture_module(
            self._module,
            self._args,
            self._kwargs,
            workload,
            scalable=True,
            backend=backend,
            batch_dim=self.recipe.batch_dim,
            attention=self._attention,
        )
        return with_quantisation(graph, module_config(self._module))
