"""Tracing a module on meta tensors, as it would run on a GPU. `capture` is the way in."""

from gpucast.capture.ops.torch_private import require_supported_torch

require_supported_torch()  # before the other modules name operators that an older version lacks
