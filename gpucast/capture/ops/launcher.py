"""What an operator's rule uses to list its kernels, and the temporaries between them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gpucast.capture.ops.calls import Call, NotAffine, Scale, Spec, dense, dtype_name
from gpucast.capture.ops.registry import USER_RULES, UserRule, Work, operator_of
from gpucast.errors import GpucastError
from gpucast.graph.ir import Affine, Gemm, Kernel, Kind, Layout, Operand, Phase

MAX_OPERANDS = 8  # listed on a kernel; its bytes count them all


class SlotKernel(NamedTuple):
    kernel: Kernel
    reads: tuple[int, ...]  # slots
    writes: tuple[int, ...]


class Launcher:
    """The kernels of one call so far. A slot numbers a tensor: the call's inputs, its outputs, then temporaries."""

    def __init__(
        self, call: Call, slots: list[Spec], reads: list[int], writes: list[int], phase: Phase, scale: Scale
    ) -> None:
        self.call, self.slots, self.phase, self.scale = call, slots, phase, scale
        self.reads, self.writes = reads, writes  # of the call as a whole
        self.steps: list[SlotKernel] = []

    def launch(
        self,
        reads: Sequence[int] | None = None,
        writes: Sequence[int] | None = None,
        *,
        op: Any = None,
        kind: Kind | None = None,
        work: Work | None = None,
        touched_bytes: Mapping[int, int] | None = None,
    ) -> None:
        """Add a kernel. Whatever is left out is the call's own.

        Args:
            reads: The slots that it reads.
            writes: The slots that it writes.
            op: Another operator, which the call runs inside itself.
            kind: In place of the operator's kind.
            work: In place of what the operator's cost rule gives.
            touched_bytes: By slot, for tensors of which it touches only a part, or touches several times.
        """
        reads, writes = self.reads if reads is None else reads, self.writes if writes is None else writes
        inputs, outputs = [self.slots[slot] for slot in reads], [self.slots[slot] for slot in writes]
        operator = operator_of(op or self.call.op)
        kind = kind or operator.kind
        if op is None and (rule := USER_RULES.get(self.call.name)):
            kind, work = rule.kind, _users_work(self.call, rule, self.scale)
        elif work is None:
            work = operator.cost(*self.call.args, **dict(self.call.kwargs)) if operator.cost else Work()
        touched = touched_bytes or {}
        kernel = Kernel(
            op=str((op or self.call.op).overloadpacket),
            kind=kind or "other",
            phase=self.phase,
            dtype=dtype_name(_arithmetic_dtype(kind, inputs, outputs)),
            inputs=tuple(map(self._operand, inputs[:MAX_OPERANDS])),
            outputs=tuple(map(self._operand, outputs[:MAX_OPERANDS])),
            flops=self.scale.affine(work.flops),
            read_bytes=self._total([touched.get(slot, self.slots[slot].touched_bytes) for slot in reads]),
            written_bytes=self._total([touched.get(slot, self.slots[slot].size_bytes) for slot in writes]),
            gemm=Gemm(*map(self.scale.affine, work.gemm)) if work.gemm else None,
            conv=work.conv,
            gradient=work.gradient,
            causal=work.causal,
            launches=work.launches,
            known=kind is not None,
            experts=work.experts,
        )
        self.steps.append(SlotKernel(kernel, tuple(reads), tuple(writes)))

    def temporary(self, spec: Spec) -> int:
        """The slot of a new tensor that lives as long as the call."""
        self.slots.append(spec)
        return len(self.slots) - 1

    def densify(self, slot: int, channels_last: bool = False) -> int:
        """The slot of `tensor.contiguous(memory_format)`."""
        x = self.slots[slot]
        if x.is_dense(channels_last):
            return slot
        copy = self.temporary(dense(x.shape, x.dtype, channels_last))
        self.launch([slot], [copy], op=torch.ops.aten.clone.default)
        return copy

    def _total(self, counts: Sequence[int]) -> Affine:
        parts = [self.scale.affine(count) for count in counts]
        return Affine(sum(part.fixed for part in parts), sum(part.per_sample for part in parts))

    def _operand(self, x: Spec) -> Operand:
        layout: Layout = "strided"
        if x.is_dense():
            layout = "contiguous"
        elif x.touched_bytes < x.size_bytes:
            layout = "broadcast"
        elif len(x.shape) in (4, 5) and x.is_dense(channels_last=True):
            layout = "channels_last"
        return Operand(*self.scale.per_sample(x.shape), dtype_name(x.dtype), layout)


def _arithmetic_dtype(kind: Kind | None, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> torch.dtype:
    operands = [x for x in (*inputs, *outputs) if x.shape] or [*inputs, *outputs]
    if kind in ("elementwise", "random"):
        operands = [*outputs, *operands]
    return next((x.dtype for x in operands if x.dtype.is_floating_point), operands[0].dtype)


def _users_work(call: Call, rule: UserRule, scale: Scale) -> Work:
    if rule.flops is None:
        return Work()
    args, kwargs = call.thaw()
    try:
        flops = int(rule.flops(*args, **kwargs))
    except Exception as error:
        raise GpucastError(f"The cost rule of {call.name} raised {type(error).__name__}: {error}") from error
    if flops < 0:
        raise GpucastError(f"The cost rule of {call.name} returned {flops} FLOPs.")
    if not scale.carries(flops) and any(scale.carries(x.numel) for x in call.inputs):
        raise NotAffine
    return Work(flops)
