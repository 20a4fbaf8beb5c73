"""The kernels and the state of the optimizers and of the gradient scaler on CUDA, from the parameters' sizes.

This module does not import torch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpucast.graph.ir import Affine, Graph, Kernel, Operand
from gpucast.graph.transforms.edit import Edit
from gpucast.workload import Workload

_ITEM_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_ITEM_BYTES |= {"complex32": 4, "complex64": 8, "complex128": 16}


class UpdateKernel(NamedTuple):
    kernel: Kernel
    temporary_bytes: int = 0  # for each element of the parameters, held from this kernel to the end of the step


class _Pass(NamedTuple):
    op: str
    reads: int  # lists of tensors, each as large as the parameters
    writes_new: bool = False  # as the square root does
    writes: int = 1


_ADAM = (
    _Pass("aten._foreach_lerp_", 2),
    _Pass("aten._foreach_mul_", 1),
    _Pass("aten._foreach_addcmul_", 2),
    _Pass("aten._foreach_sqrt", 1, writes_new=True),
    _Pass("aten._foreach_div_", 1),
    _Pass("aten._foreach_add_", 1),
    _Pass("aten._foreach_addcdiv_", 3),
)
_DECAY, _STEP = _Pass("aten._foreach_mul_", 1), _Pass("aten._foreach_add_", 2)
_PASSES = {
    "none": (),
    "sgd-plain": (_STEP,),
    "sgd": (_DECAY, _STEP, _STEP),
    "adam": _ADAM,
    "adamw": (_DECAY, *_ADAM),
    "adamw-fused": (_Pass("aten._fused_adamw_", 4, writes=3),),
}
_STATES = {"none": 0, "sgd-plain": 0, "sgd": 1}  # tensors kept for each parameter, where that is not Adam's two

# bitsandbytes keeps a byte for each element of a moment, and a float32 scale for each block of them.
_8_BIT_OP = "bitsandbytes.optimizer_update_8bit_blockwise"
_8_BIT_BLOCK = 256
_LEAST_8_BIT_ELEMENTS = 4096  # a smaller parameter's moments stay in float32

_CAST_OP = "aten._foreach_copy_"
_UNSCALE = _Pass("aten._amp_foreach_non_finite_check_and_unscale_", 1)
# On single numbers, in torch/amp/grad_scaler.py: scaling the loss, inverting the scale, reading the verdict, updating.
_SCALER_SMALL_LAUNCHES = 10

# What one launch holds, from ATen's MultiTensorApply.cuh.
_TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36}
_CHUNKS_PER_LAUNCH = 320
_CHUNK_ELEMENTS = 65536


def has_grad_scaler(workload: Workload) -> bool:
    """Gradients underflow in float16 unless the loss is scaled up, which takes float32 weights to update."""
    numerics = workload.numerics
    is_scaled = numerics.arithmetic == "float16" and (numerics.master or numerics.weights) == "float32"
    return is_scaled and workload.mode == "train" and workload.optimizer != "none"


def state_bytes(workload: Workload, numel: int, dtype: str) -> list[int]:
    """The tensors that the optimizer keeps for one parameter, its master copy included."""
    updated = _updated_dtype(workload, dtype)
    size = numel * _ITEM_BYTES[updated]
    master = [size] if updated != dtype and workload.optimizer != "none" else []
    if workload.optimizer == "adamw-8bit":
        size = numel + 4 * -(-numel // _8_BIT_BLOCK) if numel >= _LEAST_8_BIT_ELEMENTS else 4 * numel
    return master + [size] * _STATES.get(workload.optimizer, 2)


def optimizer_launches(workload: Workload, numels: Sequence[int], dtype: str) -> list[UpdateKernel]:
    """The update of parameters that have `numels` elements each, all of one dtype."""
    updated = _updated_dtype(workload, dtype)
    if workload.optimizer == "adamw-8bit":  # a kernel for each parameter
        moments = ["uint8"] * 2
        launches = [UpdateKernel(_kernel(_8_BIT_OP, numels, [updated, updated, *moments], [updated, *moments], 1))]
    else:
        launches = [_launch(each, numels, updated) for each in _PASSES[workload.optimizer]]
    if has_grad_scaler(workload):  # `GradScaler.step` first unscales every gradient, and checks that it is finite
        unscale = _launch(_UNSCALE, numels, updated).kernel
        launches.insert(0, UpdateKernel(unscale._replace(launches=unscale.launches + _SCALER_SMALL_LAUNCHES)))
    if updated == dtype or not launches:
        return launches
    # Each gradient is freed once it has been widened, so only the difference is new memory.
    widen, narrow = (
        _kernel(_CAST_OP, numels, [source], [target], _TENSORS_PER_LAUNCH[2])
        for source, target in ((dtype, updated), (updated, dtype))
    )
    return [UpdateKernel(widen, _ITEM_BYTES[updated] - _ITEM_BYTES[dtype]), *launches, UpdateKernel(narrow)]


def _updated_dtype(workload: Workload, dtype: str) -> str:
    return (workload.numerics.master or dtype) if dtype in ("float16", "bfloat16") else dtype


def _launch(each: _Pass, numels: Sequence[int], dtype: str) -> UpdateKernel:
    tensors_per_launch = _TENSORS_PER_LAUNCH[each.reads + each.writes_new]
    kernel = _kernel(each.op, numels, [dtype] * each.reads, [dtype] * each.writes, tensors_per_launch)
    return UpdateKernel(kernel, each.writes_new * _ITEM_BYTES[dtype])


def _kernel(op: str, numels: Sequence[int], reads: list[str], writes: list[str], tensors_per_launch: int) -> Kernel:
    """Return a multi-tensor kernel. `reads` and `writes` have the dtype of each list of tensors."""
    total = sum(numels)
    chunks = sum(-(-numel // _CHUNK_ELEMENTS) for numel in numels) if tensors_per_launch > 1 else 0
    return Kernel(
        op=op,
        kind="foreach",
        phase="optimizer",
        dtype=reads[0],
        inputs=tuple(Operand((total,), None, dtype, "contiguous") for dtype in reads),
        outputs=tuple(Operand((total,), None, dtype, "contiguous") for dtype in writes),
        flops=Affine(0),
        read_bytes=Affine(total * sum(_ITEM_BYTES[dtype] for dtype in reads)),
        written_bytes=Affine(total * sum(_ITEM_BYTES[dtype] for dtype in writes)),
        launches=max(-(-len(numels) // tensors_per_launch), -(-chunks // _CHUNKS_PER_LAUNCH)),
    )


def without_grad_scaler(graph: Graph) -> Graph:
    """The graph of the same step in a loop that has no gradient scaler, as some measured ones have none."""
    gone = [index for index, node in enumerate(graph.nodes) if graph.kernels[node.kernel].op == _UNSCALE.op]
    if not gone:
        return graph
    edit = Edit(graph)
    for index in gone:
        edit.remove(index)
    return edit.finish()
