"""One trace: a step of a weightless copy of the model, at one batch."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from gpucast.capture.blame import describe_error, location
from gpucast.capture.ops import torch_private
from gpucast.capture.ops.calls import Scale
from gpucast.capture.prepare import autocast_dtype
from gpucast.capture.prepare.flash import fuse_attention, has_eager_attention, noting_windows
from gpucast.capture.prepare.recompute import recomputes_blocks
from gpucast.capture.trace.assemble import assemble
from gpucast.capture.trace.autocast import as_cuda, leave_autocast
from gpucast.capture.trace.example import Example, Inputs
from gpucast.capture.trace.meta_copy import MetaCopy
from gpucast.capture.trace.on_gpu import OnGpu
from gpucast.capture.trace.patching import patched
from gpucast.capture.trace.readings import Readings
from gpucast.capture.trace.scans import scan_kernels
from gpucast.capture.trace.sparse import SparseGradients
from gpucast.capture.trace.tracer import TooManyOperators, Tracer
from gpucast.capture.trace.training import (
    has_training_step,
    is_lightning,
    silence_logging,
    training_loss,
    training_step,
)
from gpucast.capture.trace.undisturbed import shielded
from gpucast.capture.trace.values import Refusal
from gpucast.errors import GpucastError
from gpucast.graph.backend import ATTENTION_LIBRARIES, DEFAULT_BACKEND, Backend
from gpucast.graph.ir import Graph
from gpucast.graph.transforms.edit import Edit
from gpucast.workload import Workload

# The details of a real run that a trace follows. One that the model fails on is given up, with a warning.
Detail = Literal["cuda_branches", "own_dtypes", "training_step"]

OWN_DTYPES_WARNING = "The model mixes 16-bit and float32 weights, so each keeps its width whatever the precision."
EXPORTED_WARNING = "An exported or frozen module cannot switch modes, so it is priced in the mode that it was saved in."


class ModelError(GpucastError):
    """The model's code raised an exception, which is this one's cause."""


class Trace:
    def __init__(
        self,
        example: Example,
        inputs: Inputs,
        workload: Workload,
        backend: Backend = DEFAULT_BACKEND,
        *,
        without: frozenset[Detail] = frozenset(),
        readings: Readings | None = None,
        even_routing: bool = False,
    ) -> None:
        """`readings` replace the values that the model reads, and `even_routing` its choice of experts."""
        self._example, self._inputs, self._workload = example, inputs, workload
        self._training = workload.mode == "train"
        backend = backend._replace(attention=example.attention)
        self.tracer = Tracer(Scale(probing=inputs.batch is None), example, backend, readings, even_routing)
        self._own_dtypes = "own_dtypes" not in without and example.mixes_dtypes
        self._training_step = self._training and "training_step" not in without and has_training_step(example.module)
        self.copy = MetaCopy(self.tracer, workload, self._own_dtypes)
        self._scan_kernels = scan_kernels(example.layers)
        self._sparse_gradients = SparseGradients(self.tracer, self.copy.parameters)
        self._on_gpu = OnGpu(self.tracer.warn, self._sparse_gradients, claim_cuda="cuda_branches" not in without)

    @property
    def details(self) -> set[Detail]:
        """These are the details that have made a difference to this trace."""
        used: dict[Detail, bool] = {
            "cuda_branches": self._on_gpu.was_asked,
            "own_dtypes": self._own_dtypes,
            "training_step": self._training_step,
        }
        return {name for name, is_used in used.items() if is_used}

    def graph(self) -> Graph:
        tracer, copy = self.tracer, self.copy
        if self._own_dtypes:
            tracer.warn(OWN_DTYPES_WARNING)
        with self.running(copy.call) as forward:
            backward_start = self._step(forward)
            windows = {copy.path_of(layer): window for layer, window in self._windows.items()}
            checkpointed = self._training and recomputes_blocks(copy.module)
            is_eager = has_eager_attention(copy.module)
            with torch_private.outside_modes():
                grads = {name: tracer.buffer(p.grad) for name, p in copy.parameters.items() if p.grad is not None}
        self._sparse_gradients.add_optimizer_state(self._workload)
        graph = assemble(tracer, copy, grads, backward_start, self._workload, self._inputs.batch)
        library = self._example.attention
        if library in ATTENTION_LIBRARIES and (is_eager or all(each.kind != "attention" for each in graph.kernels)):
            raise GpucastError(f"{self._example.name} has no attention that {library} can run. Leave attention out.")
        parameters = graph.parameters - self._sparse_gradients.elements
        return dataclasses.replace(
            _within_windows(graph, windows) if windows else graph,
            parameters=parameters,
            only_fused_kernels=self._workload.fused_kernels if self._scan_kernels else None,
            compiled=copy.compiled,
            checkpointed=checkpointed,
            eager_attention=is_eager,
        )

    def _step(self, forward: Callable[[], Any]) -> int | None:
        """Return the first node of the backward pass, if there is one."""
        output = forward()
        if not self._training:
            return None
        loss = training_loss(output)
        leave_autocast()
        self.tracer.phase, backward_start = "backward", len(self.tracer.nodes)
        with torch.no_grad():
            torch_private.backward(loss)
        return backward_start

    @contextlib.contextmanager
    def running(self, call_module: Callable[..., Any]) -> Iterator[Callable[[], Any]]:
        """Set up the trace and yield its forward pass. `call_module` replaces the call of every module."""
        tracer, copy = self.tracer, self.copy
        with (
            self._naming_the_cause(),
            shielded(tracer.draws),
            torch.inference_mode(False),
            contextlib.ExitStack() as stack,
        ):
            stack.enter_context(torch_private.callers_modes_set_aside())
            stack.callback(copy.release)
            stack.callback(tracer.stop)
            args, kwargs = copy.make(self._example, self._inputs)
            if self._example.insists_on_fusing:
                fuse_attention(copy.module)
            self._windows = stack.enter_context(noting_windows())
            self._set_mode(copy.module)
            if any(map(is_lightning, set(map(type, self._example.layers)))):
                silence_logging(copy.module)
            if torch_private.compiler_is_loaded():  # or else nothing has been compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if torch.is_anomaly_enabled():  # it would read every gradient
                stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(torch.jit.optimized_execution(False))
            stack.enter_context(torch.set_grad_enabled(self._training))
            stack.enter_context(as_cuda(tracer, autocast_dtype(self._workload)))
            patches = {
                torch_private.MODULE_CALL: call_module,
                torch_private.checkpoint_start(): tracer.start_checkpoint,
            }
            patches |= _without_chunks() if tracer.scale.probing else {}
            patches |= self._scan_kernels if self._workload.fused_kernels else {}
            with patched(patches), self._on_gpu.active(), tracer:
                if self._training_step:
                    yield lambda: training_step(copy.module, args, kwargs)
                else:
                    yield lambda: copy.module(*args, **kwargs)

    def _set_mode(self, module: nn.Module) -> None:
        training = self._training or not self._example.eval_mode
        is_fixed = not hasattr(module, "training")
        # Where the mode is already right, layers that the user has put in the other one stay so.
        if not is_fixed and (self._example.stand_in or module.training != training):
            try:
                module.train(training)
            except NotImplementedError:
                is_fixed = True
        if self._training and (is_fixed or ("train" in vars(module) and isinstance(module, torch.fx.GraphModule))):
            self.tracer.warn(EXPORTED_WARNING)

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        name = self._example.name
        try:
            yield
        except Refusal as refusal:
            has_loops = (
                isinstance(refusal, TooManyOperators) and self._scan_kernels and not self._workload.fused_kernels
            )
            advice = " Give fused_kernels, under which its scans are kernels and not loops." if has_loops else ""
            raise GpucastError(f"{refusal}{location(refusal)}.{advice}") from None
        except GpucastError:
            raise
        except Exception as error:
            if message := torch_private.version_fault(error):
                raise GpucastError(message) from error
            if "expected device cpu but got meta" in str(error):
                message = f"{name} trains a tensor that is neither its attribute nor its input. Make it a parameter."
                raise GpucastError(message) from error
            shapes = ["x".join(map(str, shape)) for shape in self._inputs.shapes.values()]
            inputs = f"its input ({', '.join(shapes[:4])})" if shapes else "its input, which holds no tensor"
            raise ModelError(f"{name} fails on {inputs}: {describe_error(error)}") from error


def _within_windows(graph: Graph, windows: dict[str, int]) -> Graph:
    """Take the keys outside each module's window out of its attention. A decode step's cache is cut elsewhere."""
    edit = Edit(graph)
    for index, node in enumerate(graph.nodes):
        kernel, window = graph.kernels[node.kernel], windows.get(node.module)
        if window and kernel.kind == "attention" and kernel.gemm and kernel.gemm.m.fixed > window:
            edit.replace(index, kernel.with_visible_pairs(window))
    return edit.finish()


def _without_chunks() -> dict[tuple[Any, str], Callable]:
    """transformers sums its experts' results in chunks of a fixed size, whose number would depend on the batch.

    In one piece the work is the same, and one layer's float32 temporary is larger.
    """
    experts = sys.modules.get("transformers.integrations.moe")
    summed = getattr(experts, "_weighted_sum", None)
    if summed is None or "chunk_bytes" not in inspect.signature(summed).parameters:
        return {}
    return {(experts, "_weighted_sum"): lambda original, rows, weights: original(rows, weights, chunk_bytes=2**80)}


class _Reached(BaseException):
    """No Exception, so that the model's own handlers let it pass."""


def first_call(example: Example, inputs: Inputs, wanted: Callable[[nn.Module], bool]) -> tuple | None:
    """The first `wanted` layer that a forward pass calls, and its first input. None if it reaches none."""
    training = has_training_step(example.module) and len(inputs.shapes) > 1  # a batch with labels
    trace = Trace(example, inputs, Workload(mode="train" if training else "infer"))

    def call(original: Callable, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if wanted(module):
            raise _Reached(module, args[0] if args else next(iter(kwargs.values())))
        return trace.copy.call(original, module, *args, **kwargs)

    try:
        # Where the model fails, the capture itself will say why.
        with contextlib.suppress(GpucastError), trace.running(call) as forward:
            forward()
    except _Reached as reached:
        return reached.args
    return None
