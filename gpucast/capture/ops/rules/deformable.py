"""torchvision's deformable convolution, as torchvision/csrc/ops/cuda/deform_conv2d_kernel.cu runs it.

For a few images at a time, one kernel samples each filter's inputs into columns, and a matmul multiplies those.
"""

from typing import Any

import torch

from gpucast.capture.ops.calls import NotAffine, Spec, check_dtypes, dense
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import Work, register

aten = torch.ops.aten
_MOST_IMAGES_AT_ONCE = 32


class _Columns:
    """The buffer of sampled inputs, and the kernels that use it in each of several rounds."""

    def __init__(self, launcher: Launcher, x: Spec, weight: Spec, offset: Spec) -> None:
        batch, area = x.shape[0], offset.shape[2] * offset.shape[3]
        if launcher.scale.carries(batch):
            raise NotAffine  # the buffer stops growing with the batch
        images = max(count for count in range(1, _MOST_IMAGES_AT_ONCE + 1) if batch % count == 0)
        self._launcher, self._rounds, self._groups = launcher, batch // images, x.shape[1] // weight.shape[1]
        # In each group, the forward pass multiplies (pixels, depth) by (depth, width).
        self.pixels = batch * area
        self.depth, self.width = weight.numel // weight.shape[0], weight.shape[0] // self._groups
        self.slot = launcher.temporary(dense((images * area, self._groups * self.depth), x.dtype))
        self._touched = {self.slot: self._rounds * launcher.slots[self.slot].size_bytes}

    def sample(self, reads: list[int], writes: list[int]) -> None:
        self._launcher.launch(reads, writes, work=Work(launches=self._rounds), touched_bytes=self._touched)

    def multiply(self, reads: list[int], writes: list[int], m: int, n: int, k: int) -> None:
        work = Work(2 * self._groups * m * n * k, (self._groups, m, n, k), launches=self._rounds * self._groups)
        self._launcher.launch(reads, writes, op=aten.mm.default, work=work, touched_bytes=self._touched)


def _shape(x: Spec, weight: Spec, offset: Spec, mask: Spec, bias: Spec, *settings: Any) -> Spec:
    """The meta function checks nothing."""
    check_dtypes(x, weight, offset)
    stride, padding, dilation, groups = settings[:2], settings[2:4], settings[4:6], settings[6]
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    sizes = [(size + 2 * pad - spread * (kernel - 1) - 1) // step + 1 for size, kernel, step, pad, spread in axes]
    if x.shape[1] != groups * weight.shape[1]:
        raise RuntimeError(f"a weight of shape {list(weight.shape)} got an input of shape {list(x.shape)}")
    if (offset.shape[0], *offset.shape[2:]) != (x.shape[0], *sizes):
        raise RuntimeError(f"an output of {x.shape[0]} x {sizes} got offsets of shape {list(offset.shape)}")
    return dense((x.shape[0], weight.shape[0], *sizes), x.dtype)


def _kernels(launcher: Launcher) -> None:
    x, weight, offset, mask, bias = (launcher.densify(slot) for slot in launcher.reads)
    columns = _Columns(launcher, *launcher.call.args[:3])
    by_channel, by_image = (launcher.temporary(launcher.slots[launcher.writes[0]]) for _ in range(2))
    launcher.launch([], [by_image, by_channel, columns.slot], op=aten.zero_.default, work=Work(launches=3))
    columns.sample([x, offset, mask], [columns.slot])
    columns.multiply([columns.slot, weight], [by_channel], columns.pixels, columns.width, columns.depth)
    launcher.launch([by_channel], [by_image], op=aten.copy_.default)
    launcher.launch([by_image, bias], op=aten.add.Tensor)


register("torchvision.deform_conv2d", "resample", shape=_shape, kernels=_kernels)


def _backward_shape(grad: Spec, *inputs: Any) -> tuple:
    return tuple(dense(x.shape, x.dtype) for x in inputs[:5])


def _backward_kernels(launcher: Launcher) -> None:
    """The backward operator computes every gradient, whether it is wanted or not."""
    grad, x, weight, offset, mask, _ = (launcher.densify(slot) for slot in launcher.reads)
    grad_x, grad_weight, grad_offset, grad_mask, grad_bias = launcher.writes
    columns = _Columns(launcher, *launcher.call.args[1:4])
    pixels, width, depth = columns.pixels, columns.width, columns.depth
    launcher.launch([], launcher.writes[:4], op=aten.zero_.default, work=Work(launches=4))
    columns.multiply([grad, weight], [columns.slot], pixels, depth, width)
    columns.sample([columns.slot, x, offset, mask], [grad_offset, grad_mask])
    columns.sample([columns.slot, offset, mask], [grad_x])
    by_channel = launcher.temporary(launcher.slots[grad])
    launcher.launch([grad], [by_channel], op=aten.clone.default)
    columns.sample([x, offset, mask], [columns.slot])
    columns.multiply([by_channel, columns.slot], [grad_weight], width, depth, pixels)
    launcher.launch([grad], [grad_bias], op=aten.sum.dim_IntList)


register("torchvision._deform_conv2d_backward", "resample", shape=_backward_shape, kernels=_backward_kernels)
