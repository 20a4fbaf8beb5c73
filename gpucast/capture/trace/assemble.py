"""From a finished trace to a graph: the optimizer's nodes, and the role of each allocation."""

from torch import Tensor

from gpucast.capture.ops.calls import dtype_name
from gpucast.capture.ops.optimizer import optimizer_launches, state_bytes
from gpucast.capture.trace.meta_copy import MetaCopy
from gpucast.capture.trace.tracer import Tracer
from gpucast.capture.trace.values import Buffer
from gpucast.errors import GpucastError
from gpucast.graph.backend import Choices
from gpucast.graph.ir import ROUTING_WARNING, Affine, Gradient, Graph, Kernel, Node, Storage
from gpucast.workload import Workload

_GROUPED_MATMUL = "aten._grouped_mm"


def assemble(
    tracer: Tracer,
    copy: MetaCopy,
    gradients: dict[str, Buffer],
    backward_start: int | None,
    workload: Workload,
    batch: int | None,
) -> Graph:
    """Build a trace's graph. `backward_start` is None in inference, and `batch` if the graph serves every batch."""
    if not tracer.nodes:
        raise GpucastError("The model launches no operator, so there is nothing to predict.")
    for buffer in gradients.values():
        buffer.role = "gradient"
    if backward_start is not None:
        for buffer in tracer.buffers:
            saved = buffer.born < backward_start and (buffer.dies is None or buffer.dies >= backward_start)
            if buffer.role == "activation" and not saved:
                buffer.role = "temporary"
        _add_optimizer(tracer, [copy.parameters[name] for name in gradients], workload)
    if any(kernel.op == _GROUPED_MATMUL for kernel in tracer.kernels):
        tracer.warn(ROUTING_WARNING)
    last = len(tracer.nodes) - 1
    storages = []
    for buffer in tracer.buffers:
        born, dies = min(buffer.born, last), last if buffer.dies is None else buffer.dies
        if buffer.size_bytes and born <= dies:
            storages.append(Storage(tracer.scale.affine(buffer.size_bytes), buffer.role, born, dies))
    inputs = [storage.size_bytes for storage in storages if storage.role == "input"]
    ready = (
        Gradient(name, copy.parameters[name].nbytes, max(buffer.writer, backward_start or 0))
        for name, buffer in gradients.items()
    )
    kernels = tuple(_with_launches(kernel, tracer.choices) for kernel in tracer.kernels)
    return Graph(
        kernels=kernels,
        nodes=tuple(tracer.nodes),
        storages=tuple(storages),
        gradients=tuple(sorted(ready, key=lambda gradient: gradient.node)),
        parameters=sum(parameter.numel() for parameter in copy.parameters.values()),
        input_bytes=Affine(sum(size.fixed for size in inputs), sum(size.per_sample for size in inputs)),
        only_batch=batch,
        only_backends=tracer.choices.only_backends,
        warnings=tuple(tracer.warnings),
    )


def _with_launches(kernel: Kernel, choices: Choices) -> Kernel:
    """Count a launch for each group of a grouped matmul, on a back end that has no single kernel for it.

    See `_grouped_mm_fallback` in ATen/native/GroupedMMUtils.h.
    """
    if kernel.op != _GROUPED_MATMUL or len(kernel.inputs) < 3:  # without offsets it is a plain batched product
        return kernel
    if choices.choose(lambda backend: backend.grouped_matmul and kernel.dtype == "bfloat16"):
        return kernel
    return kernel._replace(launches=1 + kernel.inputs[2].shape[0])


def _add_optimizer(tracer: Tracer, parameters: list[Tensor], workload: Workload) -> None:
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        numels = [parameter.numel() for parameter in parameters if parameter.dtype == dtype]
        name = dtype_name(dtype)
        tracer.buffers += [Buffer(size, "optimizer", 0) for n in numels for size in state_bytes(workload, n, name)]
        for kernel, temporary_bytes in optimizer_launches(workload, numels, name):
            index = len(tracer.nodes)
            tracer.nodes.append(Node(tracer.kernels.setdefault(kernel, len(tracer.kernels)), "", (index - 1,), 0))
            if temporary_bytes:
                tracer.buffers += [Buffer(numel * temporary_bytes, "temporary", index) for numel in numels]
