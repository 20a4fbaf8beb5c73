"""Kernels that move values without changing them, or only cast them."""

from typing import Any

import torch

from gpucast.capture.ops.calls import Spec, dense
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import register
from gpucast.capture.ops.strides import copy_of

aten = torch.ops.aten


def _copy_shape(x: Spec, dtype: torch.dtype | None = None, memory_format: Any = None, **_: Any) -> Spec:
    if memory_format in (None, torch.preserve_format):
        return copy_of(x, dtype or x.dtype)
    return dense(x.shape, dtype or x.dtype, memory_format != torch.contiguous_format)


def _copy_or_cast(launcher: Launcher) -> None:
    source, target = launcher.slots[launcher.reads[-1]], launcher.slots[launcher.writes[0]]
    launcher.launch(kind="copy" if source.dtype == target.dtype else "cast")


register("clone _to_copy", "copy", shape=_copy_shape, kernels=_copy_or_cast)
register("copy", "copy", kernels=_copy_or_cast)
register("copy_", "copy", kernels=_copy_or_cast, reads_first=False)
register(
    """reflection_pad replication_pad flip repeat rot90 pixel_shuffle pixel_unshuffle channel_shuffle slice select
    diagonal as_strided slice_scatter select_scatter diag_embed pack_padded_sequence""",
    "copy",
)


def _into_zeros(launcher: Launcher) -> None:
    """The gradient of a view goes into that part of a tensor of zeros."""
    (result,) = launcher.writes
    launcher.launch([], op=aten.zero_.default)
    whole = launcher.slots[result]
    launcher.slots[result] = dense(launcher.slots[0].shape, whole.dtype)
    launcher.launch(op=aten.copy_.default)


register("slice_backward select_backward diagonal_backward", "copy", kernels=_into_zeros)


def _roll_shape(x: Spec, *_: Any) -> Spec:
    return dense(x.shape, x.dtype)


def _roll(launcher: Launcher) -> None:
    """A roll launches one kernel for each dimension."""
    source, shifts = launcher.densify(0), launcher.call.args[1]
    for _ in shifts[1:]:
        rolled = launcher.temporary(launcher.slots[launcher.writes[0]])
        launcher.launch([source], [rolled])
        source = rolled
    launcher.launch([source])


register("roll", "copy", shape=_roll_shape, kernels=_roll)


def resized(launcher: Launcher) -> None:
    """Launch one kernel, and refuse the probe batch if the operator turns a multiple of it into another size."""
    launcher.scale.check_kept(launcher.slots[0].shape, launcher.slots[launcher.writes[0]].shape)
    launcher.launch()


def _cat_shape(parts: tuple[Spec, ...], dim: int = 0) -> Spec | None:
    first = parts[0]
    dim += len(first.shape) * (dim < 0)
    if len({(x.dtype, len(x.shape), x.shape[:dim], x.shape[dim + 1 :]) for x in parts}) > 1 or dim >= len(first.shape):
        return None
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in parts), *first.shape[dim + 1 :])
    return dense(shape, first.dtype, all(x.suggests_channels_last() for x in parts))


register("constant_pad_nd", "copy", kernels=resized)
register("cat", "concat", shape=_cat_shape, kernels=resized)
register("stack", "concat", kernels=resized)
register("block_diag", "concat")
