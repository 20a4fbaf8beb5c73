"""From a module and its example inputs to the graph of one step."""

import contextlib
import gc
import logging
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpucast.errors import GpucastError
from gpucast.graph.autocast import as_cuda, leave_autocast
from gpucast.graph.batching import PROBE_BATCH, NotAffine, Scale
from gpucast.graph.blame import describe_error, location
from gpucast.graph.ir import Affine, Gradient, Graph, Node, Storage
from gpucast.graph.loss import training_loss
from gpucast.graph.optimizer import STATES, TEMPORARY_OP, optimizer_kernels
from gpucast.graph.patches import patched
from gpucast.graph.tracer import Tracer
from gpucast.graph.trees import map_tensors, tensors_in
from gpucast.graph.twins import Twins
from gpucast.graph.values import Buffer, Refusal
from gpucast.workload import Workload

_AUTOCAST = {"amp-fp16": torch.float16, "amp-bf16": torch.bfloat16}


@dataclass(frozen=True)
class Example:
    """A model with inputs that it accepts."""

    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]
    name: str = "The model"  # as an error message starts
    stand_in: bool = False  # the inputs are not the user's, so their values need no warning


def inputs_batch(args: Sequence, kwargs: Mapping[str, Any] | None = None) -> int:
    """The batch of example inputs: the leading dimension of the first tensor."""
    return next((len(tensor) for tensor in tensors_in((tuple(args), dict(kwargs or {}))) if tensor.dim()), 1)


def capture_module(
    module: nn.Module, args: Sequence, kwargs: Mapping[str, Any] | None, workload: Workload, scalable: bool = False
) -> Graph:
    """The graph of `module` at `workload.batch`. The module, the inputs and the random state stay as they are.

    With `scalable`, a second trace tries for a graph that serves every batch; see `Graph.only_batch`.
    """
    return capture(Example(module, tuple(args), dict(kwargs or {})), workload, scalable)


def capture(example: Example, workload: Workload, scalable: bool) -> Graph:
    if example.stand_in:
        return _try_every_batch(example, workload) or _trace(example, workload, workload.batch)
    exact = _trace(example, workload, workload.batch)
    general = _try_every_batch(example, workload) if scalable else None
    return general if general and _agree(general, exact, workload.batch) else exact


def _try_every_batch(example: Example, workload: Workload) -> Graph | None:
    try:
        return _trace(example, workload, None)
    except (NotAffine, GpucastError):
        return None


def _agree(general: Graph, exact: Graph, batch: int) -> bool:
    """Copies are left out, because at a batch of one some of them turn into views."""

    def work(graph: Graph) -> tuple[int, int]:
        kernels = [kernel for node in graph.nodes if (kernel := graph.kernels[node.kernel]).kind != "copy" or batch > 1]
        return sum(k.flops.at(batch) for k in kernels), sum(k.written_bytes.at(batch) for k in kernels)

    (flops, written), (exact_flops, exact_written) = work(general), work(exact)
    return flops == exact_flops and abs(written - exact_written) <= 0.02 * exact_written


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Seed every generator, so that a capture repeats, and give the user's random state back afterwards."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    collecting, muted = gc.isenabled(), logging.root.manager.disable
    logging.disable(max(muted, logging.WARNING))
    gc.disable()  # a collection would end lifetimes at random moments
    try:
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
        logging.disable(muted)
        if collecting:
            gc.enable()


def _trace(example: Example, workload: Workload, batch: int | None) -> Graph:
    """`batch` None asks for a graph that serves every batch."""
    tracer = Tracer(Scale(probing=batch is None))
    tracer.values.stand_in_inputs = example.stand_in
    twins = Twins(tracer, workload)
    given, wanted = inputs_batch(example.args, example.kwargs), batch or PROBE_BATCH

    def input_twin(tensor: Tensor) -> Tensor:
        return twins.twin(tensor, "input", batch=wanted if tensor.dim() and len(tensor) == given else None)

    try:
        with undisturbed(), torch.inference_mode(False), twins.lent_to(example.module), patched():
            args, kwargs = map_tensors(input_twin, (example.args, example.kwargs))
            backward_start = _step(example.module, args, kwargs, workload, tracer)
            gradients = {name: tracer.buffer(p.grad) for name, p in twins.parameters.items() if p.grad is not None}
            tracer.stop()
    except Refusal as refusal:
        raise GpucastError(f"{refusal}{location(refusal)}.") from None
    except GpucastError:
        raise
    except Exception as error:
        shapes = [
            (wanted if len(x) == given else len(x), *x.shape[1:])
            for x in tensors_in((example.args, example.kwargs))
            if x.dim()
        ]
        inputs = ", ".join("x".join(map(str, shape)) for shape in shapes[:4])
        raise GpucastError(f"{example.name} fails on its input ({inputs}): {describe_error(error)}") from error
    return _assemble(tracer, twins, gradients, backward_start, workload, batch)


def _step(module: nn.Module, args: tuple, kwargs: dict, workload: Workload, tracer: Tracer) -> int | None:
    """Run one step, and return the first node of the backward pass if there is one."""
    training = workload.mode == "train"
    module.train(training)
    with torch.set_grad_enabled(training), as_cuda(tracer, _AUTOCAST.get(workload.precision)), tracer:
        output = module(*args, **kwargs)
        if not training:
            return None
        loss = training_loss(output)
        leave_autocast()
        tracer.phase, backward_start = "backward", len(tracer.nodes)
        with torch.no_grad():
            loss.backward()
        return backward_start


def _assemble(
    tracer: Tracer,
    twins: Twins,
    gradients: dict[str, Buffer],
    backward_start: int | None,
    workload: Workload,
    batch: int | None,
) -> Graph:
    if not tracer.nodes:
        raise GpucastError("The model launches no operator, so there is nothing to predict.")
    for buffer in gradients.values():
        buffer.role = "gradient"
    if backward_start is not None:
        for buffer in tracer.buffers:
            saved = buffer.born < backward_start and (buffer.dies is None or buffer.dies >= backward_start)
            if buffer.role == "activation" and not saved:
                buffer.role = "temporary"
        _add_optimizer(tracer, [twins.parameters[name] for name in gradients], workload.optimizer)
    last = len(tracer.nodes) - 1
    storages = []
    for buffer in tracer.buffers:
        born, dies = min(buffer.born, last), last if buffer.dies is None else buffer.dies
        if buffer.size_bytes and born <= dies:
            storages.append(Storage(tracer.scale.affine(buffer.size_bytes), buffer.role, born, dies))
    inputs = [storage.size_bytes for storage in storages if storage.role == "input"]
    ready = (
        Gradient(name, twins.parameters[name].nbytes, max(buffer.writer, backward_start or 0))
        for name, buffer in gradients.items()
    )
    return Graph(
        kernels=tuple(tracer.kernels),
        nodes=tuple(tracer.nodes),
        storages=tuple(storages),
        gradients=tuple(sorted(ready, key=lambda gradient: gradient.node)),
        parameters=sum(parameter.numel() for parameter in twins.parameters.values()),
        input_bytes=Affine(sum(size.fixed for size in inputs), sum(size.per_sample for size in inputs)),
        only_batch=batch,
        warnings=tuple(tracer.values.warnings),
    )


def _add_optimizer(tracer: Tracer, parameters: list[Tensor], optimizer: str) -> None:
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        numels = [parameter.numel() for parameter in parameters if parameter.dtype == dtype]
        sizes = [numel * dtype.itemsize for numel in numels]
        tracer.buffers += [Buffer(size, "optimizer", 0) for size in sizes * STATES[optimizer]]
        for kernel in optimizer_kernels(optimizer, numels, str(dtype).removeprefix("torch."), dtype.itemsize):
            index = len(tracer.nodes)
            tracer.nodes.append(Node(tracer.kernels.setdefault(kernel, len(tracer.kernels)), "", (index - 1,), 0))
            if kernel.op == TEMPORARY_OP:
                tracer.buffers += [Buffer(size, "temporary", index) for size in sizes]
