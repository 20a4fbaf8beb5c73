"""From a module and its example inputs to the graph of one step, for one batch or for every batch."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from gpucast.capture.blame import describe_error
from gpucast.capture.ops import torch_private
from gpucast.capture.ops.calls import NotAffine
from gpucast.capture.trace.batch_dims import Batching, find_batch, image_side, tokens_per_sample
from gpucast.capture.trace.example import Example
from gpucast.capture.trace.readings import Readings
from gpucast.capture.trace.step import Detail, ModelError, Trace
from gpucast.errors import GpucastError
from gpucast.graph.backend import DEFAULT_BACKEND, Backend
from gpucast.graph.ir import Graph
from gpucast.workload import Workload

_INSTEAD: dict[Detail, str] = {
    "cuda_branches": "The model's code for CUDA cannot be traced, so its code for the CPU is priced in its place.",
    "own_dtypes": "The model fails with its weights in their own dtypes, so all are given that of the precision.",
    "training_step": "training_step fails on these inputs as its batch, so forward is priced in its place.",
}


def capture_module(
    module: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    workload: Workload,
    scalable: bool = False,
    backend: Backend = DEFAULT_BACKEND,
    batch_dim: int | None = None,
    attention: str | None = None,
) -> Graph:
    """The graph of `module` at `workload.batch`. The module, the inputs and the process stay as they are.

    With `scalable`, a second trace tries for a graph that serves every batch; see `Graph.only_batch`.
    `batch_dim` is the batch dimension of the first input, which is otherwise inferred. `attention` is as in a recipe,
    and None leaves the module's own.
    """
    example = Example.of(module, args, kwargs, batch_dim)
    example = dataclasses.replace(example, attention=attention or "fused", insists_on_fusing=attention == "fused")
    return capture(example, workload, scalable, backend)


def capture(example: Example, workload: Workload, scalable: bool, backend: Backend = DEFAULT_BACKEND) -> Graph:
    """Trace an example as `capture_module` does. A named model is traced for every batch first."""
    torch_private.require_supported_torch()
    batching = find_batch(example)
    example = _materialised(batching, workload)

    def trace(batch: int | None, **options: Any) -> Trace:
        return Trace(example, batching.at(batch), workload, backend, **options)

    warnings = [*example.warnings, *batching.warnings]
    graph = _try(lambda: trace(None).graph()) if example.stand_in else None
    if graph is None:
        exact, graph, without, fallbacks = _with_most_details(
            functools.partial(trace, workload.batch), batching, workload
        )
        warnings += fallbacks
        if scalable and (exact.tracer.values.was_routed or not example.stand_in):
            generalise = functools.partial(_generalise, functools.partial(trace, without=without), exact, graph)
            graph = _try(generalise) or graph
    if graph.only_batch != batching.size:
        warnings += batching.resizing_warnings()
    return dataclasses.replace(
        graph,
        model_class=type(example.module).__name__,
        size=image_side(example),
        seq_len=tokens_per_sample(batching),
        warnings=tuple(dict.fromkeys([*warnings, *graph.warnings])),
    )


def followed_details(example: Example, workload: Workload) -> set[Detail]:
    """Return the details that the graph of this step follows, so that a crawl can run the same step."""
    batching = find_batch(example)
    new_trace = functools.partial(Trace, _materialised(batching, workload), batching.at(workload.batch), workload)
    return _with_most_details(new_trace, batching, workload)[0].details


def _materialised(batching: Batching, workload: Workload) -> Example:
    """Return the example. If its module has lazy layers, a first pass gives a copy of it their shapes."""
    example = batching.example
    if not any(map(nn.parameter.is_lazy, example.weights)):
        return example
    unchanged = dataclasses.replace(workload, recompute="none", lora=None, lora_targets=())  # it is prepared later
    trace = Trace(example, batching.at(batching.size), unchanged)
    with trace.running(trace.copy.call) as forward:
        forward()
        return dataclasses.replace(example, module=trace.copy.module)


def _with_most_details(
    new_trace: Callable[..., Trace], batching: Batching, workload: Workload
) -> tuple[Trace, Graph, frozenset[Detail], list[str]]:
    """Give up as few details as it takes for a trace to succeed.

    This returns the trace, its graph, the details that were given up, and a warning for each of them.
    """
    trace = new_trace()
    try:
        return trace, trace.graph(), frozenset(), []
    except ModelError as error:
        used = sorted(trace.details)
        for without in itertools.chain(*(itertools.combinations(used, count + 1) for count in range(len(used)))):
            trace = new_trace(without=frozenset(without))
            if graph := _try(trace.graph):
                cause = describe_error(error.__cause__ or error)
                return trace, graph, frozenset(without), [f"{_INSTEAD[each]} {cause}" for each in without]
        if workload.batch == batching.size or batching.example.stand_in or not batching.dims:
            raise
        raise GpucastError(
            f"{error} The inputs were resized from a batch of {batching.size}, which was taken to be dimension "
            f"{next(iter(batching.dims.values()))} of the first. Set batch_dim to name another."
        ) from error.__cause__


def _generalise(new_trace: Callable[..., Trace], exact: Trace, exact_graph: Graph) -> Graph | None:
    """Return a graph for every batch that takes the branches of `exact`, if it does the same work at its batch."""
    model, graph, routed = exact, exact_graph, exact.tracer.values.was_routed
    if routed:  # the batch is then made of samples that each spread their tokens evenly over the experts
        model = new_trace(1, even_routing=True)
        graph = model.graph()
        if model.tracer.values.left_experts_idle:
            return None
    general = new_trace(None, readings=Readings(model.tracer.readings, per_sample=routed)).graph()
    batch = exact_graph.only_batch or 1
    if not _agree(general, graph) or general.forward_flops(batch) != exact_graph.forward_flops(batch):
        return None
    return dataclasses.replace(general, warnings=(*graph.warnings, *general.warnings))


def _try(attempt: Callable[[], Graph | None]) -> Graph | None:
    try:
        return attempt()
    except (NotAffine, GpucastError):
        return None


def _agree(general: Graph, exact: Graph) -> bool:
    """Return whether two graphs do the same work. At a batch of one some copies are views, so copies don't count."""
    batch = exact.only_batch or 1

    def work(graph: Graph) -> tuple[int, int]:
        kernels = [kernel for node in graph.nodes if (kernel := graph.kernels[node.kernel]).kind != "copy" or batch > 1]
        return sum(k.flops.at(batch) for k in kernels), sum(k.written_bytes.at(batch) for k in kernels)

    (flops, written), (exact_flops, exact_written) = work(general), work(exact)
    return flops == exact_flops and abs(written - exact_written) <= 0.02 * exact_written
