"""The kernels that transforms make, spelt like the timed ones of `capture/ops/one_node` that the network knows."""

import math
from collections.abc import Sequence

from gpucast.graph.ir import Affine, Kernel, Kind, Operand, Phase, total

# The chunked kernels of flash-linear-attention and Mamba-2 pass over a layer's activations about a dozen times. They
# write the state once for each chunk, and read it twice. Their arithmetic takes less time than that traffic.
SCAN_CHUNK_TOKENS = 64
SCAN_ACTIVATION_PASSES = 12
SCAN_STATE_PASSES = 3


def library_kernel(op: str, kind: Kind, phase: Phase, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> Kernel:
    """A kernel that reads each input once and writes each output once, in the dtype of the first."""
    return Kernel(
        op=op,
        kind=kind,
        phase=phase,
        dtype=inputs[0].dtype,
        inputs=tuple(each._replace(layout="contiguous") for each in inputs),
        outputs=tuple(each._replace(layout="contiguous") for each in outputs),
        flops=Affine(0),
        read_bytes=total(each.size_bytes for each in inputs),
        written_bytes=total(each.size_bytes for each in outputs),
    )


def as_rows(like: Operand, width: int, rows: int | None = None) -> Operand:
    """A matrix with a row of `width` values for each row of `like`, or with `rows` of them for each sample."""
    rows = math.prod(like.shape[:-1]) if rows is None else rows
    return Operand((rows, width), None if like.batch_dim is None else 0, like.dtype, "contiguous")
