"""Shorthands for the tests of graph capture."""

from collections import Counter

from torch import nn

from gpucast.capture.trace.batch_dims import inputs_batch
from gpucast.capture.trace.capture import capture_module
from gpucast.capture.trace.example import Example
from gpucast.graph.backend import DEFAULT_BACKEND
from gpucast.workload import Workload


class Function(nn.Module):
    """A module whose forward pass is `function(self, *inputs)`, with `parts` as its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def graph_of(module, *args, kwargs=None, scalable=False, backend=DEFAULT_BACKEND, **workload):
    workload = {"batch": inputs_batch(Example.of(module, args, kwargs)), **workload}
    return capture_module(module, args, kwargs, Workload(**workload), scalable, backend)


def kernels_of(graph, phase=None):
    kernels = [graph.kernels[node.kernel] for node in graph.nodes]
    return [kernel for kernel in kernels if phase in (None, kernel.phase)]


def ops_of(graph, phase=None):
    return [kernel.op.removeprefix("aten.") for kernel in kernels_of(graph, phase)]


def kinds_of(graph, phase=None):
    return Counter(kernel.kind for kernel in kernels_of(graph, phase))
