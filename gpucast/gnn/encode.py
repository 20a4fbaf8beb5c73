"""A graph as arrays, with the nodes that have identical neighbourhoods merged into one."""

import hashlib
import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np

from gpucast.graph.ir import Affine, Graph, Kernel, Kind, Operand, Phase

KINDS: tuple[str, ...] = get_args(Kind)
PHASES: tuple[str, ...] = get_args(Phase)
DTYPES = ("float32", "float16", "bfloat16", "float64", "other", "float8", "float4")
# What torch.compile generates code for, and so can fuse. The others stay library calls.
FUSIBLE = frozenset(KINDS) - {"matmul", "conv", "attention", "recurrent", "sort", "foreach", "other"}

# Each of these has two columns, NAME and NAME_per_sample.
_AFFINE = (
    *("flops", "read_bytes", "written_bytes", "elements", "rows", "row_length"),
    *("gemm_groups", "gemm_m", "gemm_n", "gemm_k"),
)
_CONV = (
    *("in_channels", "out_channels", "groups", "kernel_area", "stride", "dilation", "out_pixels"),
    *("conv_channels_last", "transposed"),
)
_OPERAND = ("rank", "last", "second", "spatial", "half", "strided", "channels_last")
KERNEL_COLUMNS = (
    *("op", "kind", "phase", "dtype", "input_gradient", "weight_gradient", "causal", "launches", "known"),
    *("inputs", "outputs", "any_strided", "any_broadcast", "any_channels_last", "small_inputs"),
    *(f"{name}{part}" for name in _AFFINE for part in ("", "_per_sample")),
    *_CONV,
    *(f"{side}_{name}" for side in ("in", "out") for name in _OPERAND),
    *("experts", "expert_bytes", "narrow_inputs", "cudnn_attention"),
)
NODE_COLUMNS = ("kernel", "count", "views", "fused_reads", "fused_writes")
# In the default layout these have a thread for each output pixel, which loops over the batch and the channels.
_SERIAL_RESAMPLERS = ("aten.upsample_bilinear2d", "aten.upsample_bicubic2d")
THREADS_PER_BLOCK = 1024


class Columns:
    """The columns of an array, by name."""

    def __init__(self, values: np.ndarray, names: tuple[str, ...]) -> None:
        self._columns = dict(zip(names, np.ascontiguousarray(values.T), strict=True))

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def at(self, name: str, batch: np.ndarray | int, rows: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """A size that grows with the batch, for these `rows`. `batch` is one number, or one for each of them."""
        return self[name][rows] + self[f"{name}_per_sample"][rows] * batch


@dataclass(frozen=True, eq=False)
class EncodedGraph:
    kernels: np.ndarray  # [distinct kernels, KERNEL_COLUMNS]
    nodes: np.ndarray  # [merged nodes, NODE_COLUMNS]
    producers: np.ndarray  # [2, edges]: a kernel, and a merged node that reads from one like it
    consumers: np.ndarray  # [2, edges]: a kernel, and a merged node that one like it reads from
    merged: np.ndarray  # [graph nodes]: the merged node of each
    edges: np.ndarray  # [2, edges]: a graph node, and one that reads from it
    totals: np.ndarray  # parameters, fixed input bytes, input bytes per sample, gradient bytes

    @property
    def parameters(self) -> int:
        return int(self.totals[0])

    @property
    def gradient_bytes(self) -> int:
        return int(self.totals[3])

    def input_bytes(self, batch: int) -> int:
        return int(self.totals[1] + self.totals[2] * batch)

    @cached_property
    def identity(self) -> str:
        """Equal for graphs that the network cannot tell apart."""
        arrays = (self.kernels, self.nodes, self.producers, self.consumers)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:20]


def op_code(op: str) -> int:
    """A stable number for an operator's name, in place or not, that float32 holds exactly."""
    # Few measurements ran cuDNN's attention, so it shares flash attention's terms, and a feature tells them apart.
    return zlib.crc32(op.rstrip("_").replace("_cudnn_attention", "_flash_attention").encode()) % 2**24


def encode(graph: Graph) -> EncodedGraph:
    kernel_of = [node.kernel for node in graph.nodes]
    edges = [(producer, index) for index, node in enumerate(graph.nodes) for producer in node.producers]
    readers: list[list[int]] = [[] for _ in graph.nodes]
    for producer, index in edges:
        readers[producer].append(kernel_of[index])

    classes: dict[tuple[int, tuple[int, ...], tuple[int, ...]], int] = {}
    merged = np.empty(len(graph.nodes), np.int32)
    for index, node in enumerate(graph.nodes):
        sources = tuple(sorted([kernel_of[producer] for producer in node.producers]))
        merged[index] = classes.setdefault((node.kernel, sources, tuple(sorted(readers[index]))), len(classes))
    counts = np.bincount(merged, minlength=len(classes))
    views = np.bincount(merged, [node.views for node in graph.nodes], len(classes))

    fusible = [kernel.kind in FUSIBLE for kernel in graph.kernels]
    phase = [kernel.phase for kernel in graph.kernels]
    nodes, producers, consumers = [], [], []
    for (kernel, sources, targets), index in classes.items():
        # Inductor compiles forward and backward apart, so nothing fuses across them.
        joins = [fusible[kernel] and fusible[other] and phase[other] == phase[kernel] for other in sources + targets]
        fused_reads = sum(joins[: len(sources)]) / max(len(sources), 1)
        fused_writes = bool(targets) and all(joins[len(sources) :])
        nodes.append((kernel, counts[index], views[index] / counts[index], fused_reads, fused_writes))
        producers += [(source, index) for source in set(sources)]
        consumers += [(target, index) for target in set(targets)]
    return EncodedGraph(
        kernels=np.array([_kernel_row(k) for k in graph.kernels], np.float32).reshape(-1, len(KERNEL_COLUMNS)),
        nodes=np.array(nodes, np.float32).reshape(-1, len(NODE_COLUMNS)),
        producers=np.array(producers, np.int32).reshape(-1, 2).T.copy(),
        consumers=np.array(consumers, np.int32).reshape(-1, 2).T.copy(),
        merged=merged,
        edges=np.array(edges, np.int32).reshape(-1, 2).T.copy(),
        totals=np.array(
            [graph.parameters, *graph.input_bytes, sum(each.size_bytes for each in graph.gradients)], np.int64
        ),
    )


def _kernel_row(kernel: Kernel) -> tuple[float, ...]:
    layouts = {operand.layout for operand in kernel.inputs}
    # Ranks, not sizes, pick the main operand, so that the choice does not depend on the batch.
    main_input = max(kernel.inputs, key=_extent, default=None)
    main_output = kernel.outputs[0] if kernel.outputs else None
    return (
        op_code(kernel.op),
        KINDS.index(kernel.kind),
        PHASES.index(kernel.phase),
        _dtype_number(kernel.dtype),
        kernel.gradient == "input",
        kernel.gradient == "weight",
        kernel.causal,
        kernel.launches,
        kernel.known,
        len(kernel.inputs),
        len(kernel.outputs),
        "strided" in layouts,
        "broadcast" in layouts,
        "channels_last" in layouts,
        sum(_extent(operand) < _extent(main_input) for operand in kernel.inputs) if main_input else 0,
        *kernel.flops,
        *kernel.read_bytes,
        *kernel.written_bytes,
        *_elements(kernel),
        *_rows(kernel, main_input),
        *([part for size in kernel.gemm for part in size] if kernel.gemm else [0] * 8),
        *(kernel.conv or [0] * len(_CONV)),
        *_operand_row(main_input),
        *_operand_row(main_output),
        *(kernel.experts or (0, 0)),
        any(operand.dtype.startswith(("float8", "float4", "int4")) for operand in kernel.inputs),
        "_cudnn_attention" in kernel.op,
    )


def _dtype_number(dtype: str) -> int:
    """All 8-bit floats count as one dtype, and so do all 4-bit ones."""
    family = dtype.partition("_")[0]
    return DTYPES.index(family if family in DTYPES else "other")


def _extent(operand: Operand) -> tuple[int, int]:
    return len(operand.shape), sum(size > 1 for size in operand.shape[1:])


def _elements(kernel: Kernel) -> Affine:
    """About how many values pass through the kernel, whatever their width."""
    width_bytes = 2 if kernel.dtype in ("float16", "bfloat16") else 4
    pairs = zip(kernel.read_bytes, kernel.written_bytes, strict=True)
    return Affine(*((read + written) // width_bytes for read, written in pairs))


def _rows(kernel: Kernel, main: Operand | None) -> tuple[float, float, float, float]:
    """For a kernel that gives each row to one block of threads: the rows, and their length. Both are affine."""
    if main is None or not main.shape or not kernel.outputs or not math.prod(main.shape):
        return 0, 0, 0, 0
    output, batched = kernel.outputs[0], main.batch_dim is not None
    values, channels_first = math.prod(main.shape), main.layout != "channels_last" and len(main.shape) > 2
    rows: float
    if "weight_norm" in kernel.op:
        # A row is all that shares one norm, such as a whole filter. The last dimension is only its width in taps.
        rows, rows_grow = math.prod(kernel.outputs[1].shape), False
    elif kernel.kind in ("layer_norm", "softmax"):
        rows, rows_grow = values / main.shape[-1], batched
    elif kernel.kind == "group_norm":
        statistics = [x for x in (*kernel.outputs, *kernel.inputs) if len(x.shape) == 2]
        rows, rows_grow = math.prod(statistics[0].shape if statistics else main.shape[:2]), batched
    elif kernel.kind == "batch_norm" and channels_first and _takes_statistics(kernel):
        rows, rows_grow = main.shape[1], False
    elif kernel.kind == "reduce":
        # A warp takes a short row, and a long one is split among blocks.
        rows = max(math.prod(output.shape) / 16, values / 2**16)
        rows_grow = batched
    elif kernel.op in _SERIAL_RESAMPLERS and channels_first:
        pixels = math.prod(output.shape[2:])
        rows, rows_grow = math.ceil(pixels / THREADS_PER_BLOCK), False
        values = math.prod(output.shape[:2]) * rows * THREADS_PER_BLOCK
    else:
        return 0, 0, 0, 0
    length = values / max(rows, 1e-9)
    return *((0, rows) if rows_grow else (rows, 0)), *((0, length) if batched and not rows_grow else (length, 0))


def _takes_statistics(kernel: Kernel) -> bool:
    return kernel.phase == "backward" or any(math.prod(x.shape) for x in kernel.outputs[1:2])


def _operand_row(operand: Operand | None) -> tuple[float, ...]:
    if operand is None:
        return (0,) * len(_OPERAND)
    # The leading dimension usually holds the batch, which message passing must not see.
    inner = operand.shape[1:] or (0,)
    return (
        len(operand.shape),
        inner[-1],
        inner[0],
        math.prod(inner[1:]),
        operand.dtype in ("float16", "bfloat16"),
        operand.layout == "strided",
        operand.layout == "channels_last",
    )
