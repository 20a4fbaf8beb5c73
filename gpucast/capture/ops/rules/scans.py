"""The kernels of linear attention and of state-space layers. PyTorch has none, so they are operators of gpucast's own.

Each takes a list of tensors, and its result has the shape of the first. `capture/trace/scans.py` calls them.
"""

from typing import Any

import torch

from gpucast.capture.ops.calls import Spec, dense
from gpucast.capture.ops.launcher import Launcher
from gpucast.capture.ops.registry import Work, register
from gpucast.capture.ops.strides import like
from gpucast.graph.transforms.library_kernels import SCAN_ACTIVATION_PASSES, SCAN_CHUNK_TOKENS, SCAN_STATE_PASSES

# The backward pass makes the chunks' states again, and then takes two products for each forward one.
_BACKWARD_PASSES = 3
_LAUNCHES = 6  # of the gated delta rule's forward pass in flash-linear-attention

_library = torch.library.Library("gpucast", "DEF")
for _name in ("causal_conv", "chunked_scan"):
    _library.define(f"{_name}(Tensor[] inputs, int state_width) -> Tensor")
    _library.define(f"{_name}_backward(Tensor[] inputs, int state_width, Tensor gradient) -> Tensor[]")


def _result(inputs: tuple[Spec, ...], *_: Any) -> Spec:
    return like(inputs[:1], inputs[0].shape, inputs[0].dtype)


def _gradients(inputs: tuple[Spec, ...], *_: Any) -> tuple[Spec, ...]:
    return tuple(_result((each,)) for each in inputs)


def _scan(call: Launcher) -> None:
    """`state_width` values of state belong to each channel of the result."""
    (values, *_), state_width, *gradient = call.call.args
    passes = _BACKWARD_PASSES if gradient else 1
    states_shape = (*values.shape, -(-state_width // SCAN_CHUNK_TOKENS))
    states = [call.temporary(dense(states_shape, values.dtype)) for _ in range(1 + len(gradient))]  # and their gradient
    state_bytes = SCAN_STATE_PASSES * call.slots[states[0]].size_bytes
    each_way_bytes = passes * (SCAN_ACTIVATION_PASSES * values.size_bytes + state_bytes) // 2
    # That count covers every tensor, so it is put down to the first that is read and the first that is written.
    touched = dict.fromkeys((*call.reads, *call.writes), 0) | dict.fromkeys((0, call.writes[0]), each_way_bytes)
    call.launch(touched_bytes=touched, work=Work(launches=passes * _LAUNCHES))


register("gpucast.causal_conv", "elementwise", shape=_result)
register("gpucast.causal_conv_backward", "elementwise", shape=_gradients)
register("gpucast.chunked_scan", "other", shape=_result, kernels=_scan)
register("gpucast.chunked_scan_backward", "other", shape=_gradients, kernels=_scan)
