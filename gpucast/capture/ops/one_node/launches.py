"""One kernel of a timed operator, with the tensors that it touches."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from gpucast.capture.ops.calls import Call, Scale, Spec, dtype_name, specs_in
from gpucast.capture.ops.lowering import infer, lower
from gpucast.graph.ir import Affine, Kernel, Kind, Operand, Phase, Role

# "plain" is the workload's own precision.
Format = Literal["plain", "fp8", "fp8-block", "mxfp8", "nvfp4", "mxfp4", "int4"]
# Each format's dtype, and its bits per value with the scales of its groups of values. Those of fp8 are next to nothing.
_FORMATS: dict[Format, tuple[str, float]] = {
    "fp8": ("float8_e4m3fn", 8),
    "fp8-block": ("float8_e4m3fn", 8),
    "mxfp8": ("float8_e4m3fn", 8 + 8 / 32),
    "nvfp4": ("float4_e2m1fn_x2", 4 + 8 / 16),
    "mxfp4": ("float4_e2m1fn_x2", 4 + 8 / 32),
    "int4": ("int4", 4 + 16 / 32),
}


class Held(NamedTuple):
    role: Role | None  # None if another kernel of the operator has it already
    values: int
    size_bytes: int


class Launch(NamedTuple):
    kernel: Kernel
    tensors: tuple[Held, ...]  # the inputs, then the outputs
    views: int = 0


def aten_launch(
    op: Any, *args: Any, weights: Collection[int] = (), made: Collection[int] = (), phase: Phase = "forward"
) -> Launch:
    """The kernel that a trace gives for this call of a PyTorch operator.

    Args:
        op: The operator's overload.
        args: Its arguments, with a spec for each tensor.
        weights: Which of those tensors are weights, counted among the tensors alone.
        made: Which of them an earlier kernel has made.
        phase: Of the kernel.
    """
    call = Call(op, args, ())
    outputs = [args[0]] if torch.Tag.pointwise in op.tags else list(specs_in(infer(call)))
    (step,) = lower(call, outputs, phase, Scale(probing=False)).steps
    return Launch(step.kernel, _held(call.inputs, outputs, weights, made))


def fused_launch(
    name: str,
    kind: Kind,
    inputs: Sequence[Spec],
    outputs: Sequence[Spec],
    weights: Collection[int] = (),
    made: Collection[int] = (),
) -> Launch:
    """A library's own kernel, which reads each input once and writes each output once. See `aten_launch`."""
    kernel = Kernel(
        op=f"fused.{name}",
        kind=kind,
        phase="forward",
        dtype=dtype_name(inputs[0].dtype),
        inputs=tuple(Operand(x.shape, None, dtype_name(x.dtype), "contiguous") for x in inputs),
        outputs=tuple(Operand(x.shape, None, dtype_name(x.dtype), "contiguous") for x in outputs),
        flops=Affine(0),
        read_bytes=Affine(sum(x.size_bytes for x in inputs)),
        written_bytes=Affine(sum(x.size_bytes for x in outputs)),
    )
    return Launch(kernel, _held(inputs, outputs, weights, made))


def in_formats(launch: Launch, formats: Mapping[int, Format]) -> Launch:
    """The launch with these of its tensors stored in narrow formats. The arithmetic is that of the first tensor."""
    kernel, tensors = launch.kernel, list(launch.tensors)
    operands, first_output = [*kernel.inputs, *kernel.outputs], len(kernel.inputs)
    moved = [kernel.read_bytes.fixed, kernel.written_bytes.fixed]
    for index, name in formats.items():
        if name != "plain":
            dtype, bits = _FORMATS[name]
            narrow = tensors[index]._replace(size_bytes=int(tensors[index].values * bits) // 8)
            moved[index >= first_output] += narrow.size_bytes - tensors[index].size_bytes
            tensors[index], operands[index] = narrow, operands[index]._replace(dtype=dtype)
    kernel = kernel._replace(
        dtype=operands[0].dtype,
        inputs=tuple(operands[:first_output]),
        outputs=tuple(operands[first_output:]),
        read_bytes=Affine(moved[0]),
        written_bytes=Affine(moved[1]),
    )
    return launch._replace(kernel=kernel, tensors=tuple(tensors))


def _held(
    inputs: Sequence[Spec], outputs: Sequence[Spec], weights: Collection[int], made: Collection[int]
) -> tuple[Held, ...]:
    return (
        *(
            Held("weight" if index in weights else None if index in made else "input", x.numel, x.size_bytes)
            for index, x in enumerate(inputs)
        ),
        *(Held("activation", x.numel, x.size_bytes) for x in outputs),
    )
