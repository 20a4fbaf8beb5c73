"""Measurements as one table, with each graph summed into a few figures. Every baseline reads this table."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from gpucast.dataset.measurement import Measurement
from gpucast.dataset.splits import ORIGIN, UNPROBED, UNSEEN, Run
from gpucast.gnn.config import Config
from gpucast.gnn.encode import DTYPES, KERNEL_COLUMNS, KINDS, NODE_COLUMNS, PHASES, Columns, EncodedGraph
from gpucast.gnn.kernel_features import is_depthwise, is_kind
from gpucast.gnn.setting import Setting
from gpucast.hardware.device import Device
from gpucast.training.corpus import Corpus
from gpucast.training.sampling import row_weights
from gpucast.workload import Precision

Predict = Callable[[pd.DataFrame], Any]  # a time for each row, or a table with some of the columns MEASURED
Fit = Callable[[pd.DataFrame, pd.DataFrame], Predict]

MEASURED = ("latency_ms", "energy_j")  # the columns that a test row lacks, and that a method may answer
GROUPS = (*KINDS, "pointwise_conv", "grouped_conv", "depthwise_conv", "batched_matmul")
# Kernels of any group that are slower, or faster, than their roofline suggests.
TRAITS = ("unaligned", "narrow", "strided", "cached", "short", "float32", "quantised", "backward", "optimizer")

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_COPIED = {
    "": ("source", "system", "family", "is_operator"),
    "recipe.": ("model", "size", "seq_len"),
    "workload.": (
        *("batch", "mode", "precision", "optimizer", "channels_last", "compile"),
        *("gpus", "gpus_per_node", "link", "network", "strategy", "accumulate"),
    ),
    "timing.": (
        "torch_version",
        "cudnn_benchmark",
        "upload",
        "loader",
        "autograd",
        "launch",
        "kernel_library",
        "l2_flushed",
    ),
    "device.": (
        *("is_cpu", "vendor", "sm_count", "boost_mhz", "fp32_tflops", "tf32_tflops", "fp16_tflops", "bf16_tflops"),
        *("memory_gbps", "l2_mb", "tdp_w"),
        *("achieved_fp32_tflops", "achieved_tf32_tflops", "achieved_fp16_tflops", "achieved_bf16_tflops"),
    ),
}
_ROWS_PER_PASS = 2000
_SHORT_KERNEL_MS = 0.005


def feature_table(corpus: Corpus) -> pd.DataFrame:
    """A row for each of the corpus's. Only the columns `MEASURED` come from measuring that row."""
    rows, graphs = corpus.rows, corpus.graphs
    copied = {name: list(map(attrgetter(path + name), rows)) for path, names in _COPIED.items() for name in names}
    table = pd.DataFrame(copied).assign(
        gpu=[row.device.name for row in rows],
        clock_share=list(map(_clock_share, rows)),
        graph=graphs,
        graph_id=[graph.identity for graph in graphs],
        parameters=[graph.parameters for graph in graphs],
        input_bytes=[graph.input_bytes(row.workload.batch) for row, graph in zip(rows, graphs, strict=True)],
        latency_ms=corpus.latency_ms,
        energy_j=np.array([row.energy_j for row in rows], float),
    )
    order = np.argsort(pd.factorize(table["graph_id"])[0], kind="stable")
    parts = np.split(order, range(_ROWS_PER_PASS, len(order), _ROWS_PER_PASS))
    sums = [pd.DataFrame(_sums([rows[i] for i in part], [graphs[i] for i in part]), index=part) for part in parts]
    return table.join(pd.concat(sums))


def table_part(table: pd.DataFrame, run: Run, indices: np.ndarray) -> pd.DataFrame:
    """These rows as a method gets them, without the achieved rates and the names that the run withholds."""
    part = table.iloc[indices].reset_index(drop=True)
    unprobed, anonymous = np.isin(indices, run.unprobed), np.isin(indices, run.anonymous)
    part = part.assign(**{name: part[name].mask(anonymous, UNSEEN + part[name]) for name in ORIGIN})
    part = part.assign(**{name: part[name].mask(unprobed, blank) for name, blank in UNPROBED.items() if name in part})
    return weighted(part)


def weighted(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(weight=balanced_weights(table))


def training_parts(table: pd.DataFrame, run: Run) -> list[pd.DataFrame]:
    """A run's training and validation rows, with those on several GPUs where it is tested on such rows."""
    several = (table["gpus"].iloc[run.test] > 1).any()
    parts = ((run.train, run.head_train), (run.validation, run.head_validation))
    return [table_part(table, run, np.concatenate(part[: 1 + several])) for part in parts]


def scored_part(table: pd.DataFrame, run: Run, measured: bool = False) -> pd.DataFrame:
    return table_part(table, run, run.test).drop(columns=[] if measured else list(MEASURED))


def balanced_weights(table: pd.DataFrame) -> np.ndarray:
    """The weights that our network trains with, which keep the largest source from drowning the others."""
    cases = table[["source", "mode", "gpu", "model", "precision"]].itertuples(index=False, name=None)
    return row_weights(list(cases), Config.balance)


def best_on(validation: pd.DataFrame, candidates: Sequence[Predict]) -> Predict:
    """The candidate with the least error on the rows that it answers; the first, where there are none."""
    if validation.empty:
        return candidates[0]
    measured_ms, weights = validation["latency_ms"].to_numpy(), balanced_weights(validation)
    return min(candidates, key=lambda each: np.nansum(weights * np.abs(np.asarray(each(validation)) / measured_ms - 1)))


def _sums(rows: list[Measurement], graphs: list[EncodedGraph]) -> dict[str, np.ndarray]:
    """Each figure is worked out for every pair of a row and a distinct kernel of its graph, and summed by row."""
    place: dict[EncodedGraph, int] = {}
    graph_of = np.array([place.setdefault(graph, len(place)) for graph in graphs])
    kernels = Columns(np.concatenate([graph.kernels for graph in place]), KERNEL_COLUMNS)
    sizes = np.array([len(graph.kernels) for graph in place])
    row = np.repeat(np.arange(len(rows)), sizes[graph_of])
    kernel = np.arange(len(row)) + (np.cumsum(sizes)[graph_of] - np.cumsum(sizes[graph_of]))[row]
    count, views = (part[kernel] for part in np.concatenate([_calls(graph) for graph in place], axis=1))
    batch, bytes_per_ms, l2_bytes = np.array(
        [(each.workload.batch, each.device.memory_gbps * 1e6, each.device.l2_mb * 2**20) for each in rows]
    ).T[:, row]
    sized = partial(kernels.at, batch=batch, rows=kernel)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(row, values * count, len(rows))

    flops_per_ms = (
        np.array([_peak_tflops(each.device, Setting.of(each).numerics) * _clock_share(each) for each in rows]) * 1e9
    )
    uses_cudnn = is_kind(kernels, "conv", "recurrent").astype(np.intp)
    peaks = flops_per_ms[row, uses_cudnn[kernel], kernels["dtype"].astype(np.intp)[kernel]]
    flops, read, written = sized("flops"), sized("read_bytes"), sized("written_bytes")
    compute_ms, memory_ms = flops / peaks, (read + written) / bytes_per_ms
    roofline_ms = np.maximum(compute_ms, memory_ms)
    layer = (is_kind(kernels, "conv", "matmul", "attention", "recurrent") & (kernels["phase"] == 0))[kernel]
    # What does not grow with the batch is the weights, unless the graph holds for one batch alone.
    activations = np.where(kernels["read_bytes_per_sample"][kernel] > 0, read - kernels["read_bytes"][kernel], read)
    sums = {
        "kernels": total(kernels["launches"][kernel]),
        "views": np.bincount(row, views, len(rows)),
        "flops": total(flops),
        "bytes": total(read + written),
        "compute_ms": total(compute_ms),
        "memory_ms": total(memory_ms),
        "roofline_ms": total(roofline_ms),
        "layers": total(layer),
        "layer_compute_ms": total(layer * compute_ms),
        "layer_input_bytes": total(layer * activations),
        "layer_output_bytes": total(layer * written),
    }
    traits = {name: chosen[kernel] for name, chosen in _fixed_traits(kernels).items()}
    traits |= {"cached": read + written < l2_bytes, "short": roofline_ms < _SHORT_KERNEL_MS}
    sums |= {f"{name}_ms": total(traits[name] * roofline_ms) for name in TRAITS}
    cell = _group(kernels)[kernel] * len(rows) + row
    for suffix, values in (("kernels", count), ("ms", count * roofline_ms), ("flops", count * flops)):
        by_group = np.bincount(cell, values, len(GROUPS) * len(rows)).reshape(len(GROUPS), -1)
        sums |= {f"{name}_{suffix}": column for name, column in zip(GROUPS, by_group, strict=True)}
    return sums


def _calls(graph: EncodedGraph) -> np.ndarray:
    """[2, kernels]: how often each is called, and the views dispatched before those calls."""
    kernel, count, views = (graph.nodes[:, NODE_COLUMNS.index(name)] for name in ("kernel", "count", "views"))
    return np.array([np.bincount(kernel.astype(np.intp), part, len(graph.kernels)) for part in (count, count * views)])


@lru_cache(maxsize=1024)
def _peak_tflops(device: Device, precision: Precision) -> np.ndarray:
    """[2, DTYPES], for cuBLAS and cuDNN. The textbook roof: a kernel of any shape may reach its dtype's peak."""
    plain = device.fp32_tflops
    half = device.fp16_tflops or plain
    peaks = {
        "bfloat16": device.bf16_tflops or plain * 0.6,  # emulated; measured at 0.5 to 0.75 of float32
        "float64": plain / 2,  # the best case: the spec sheet has no float64 figure
        "float8": device.fp8_tflops,
        "float4": device.fp4_tflops,
        "int8": device.int8_tops,
    }

    def peak(dtype: str, may_use_tf32: bool) -> float:
        if dtype == "float32":
            return device.tf32_tflops if may_use_tf32 and device.tf32_tflops else plain
        # A format without arithmetic of its own is widened to 16 bits.
        return next((rate for name, rate in peaks.items() if dtype.startswith(name) and rate), half)

    tf32 = (precision.tf32_matmuls, precision.tf32_convolutions)
    return np.array([[peak(dtype, allowed) for dtype in DTYPES] for allowed in tf32])


def _clock_share(row: Measurement) -> float:
    """A locked clock slows the arithmetic, and leaves the memory alone."""
    return row.timing.locked_mhz / row.device.boost_mhz if row.timing.locked_mhz else 1.0


def _group(kernels: Columns) -> np.ndarray:
    cases = {
        "depthwise_conv": is_depthwise(kernels),
        "grouped_conv": kernels["groups"] > 1,
        "pointwise_conv": kernels["kernel_area"] == 1,
        "batched_matmul": is_kind(kernels, "matmul") & (kernels["out_rank"] > 2),
    }
    return np.select(list(cases.values()), [GROUPS.index(name) for name in cases], kernels["kind"].astype(np.intp))


def _fixed_traits(kernels: Columns) -> dict[str, np.ndarray]:
    product = is_kind(kernels, "conv", "matmul", "attention") & ~is_depthwise(kernels)
    n, k = kernels.at("gemm_n", 8), kernels.at("gemm_k", 8)
    return {
        "unaligned": product & ((n % 8 > 0) | (k % 8 > 0)),
        "narrow": product & (np.minimum(n, k) < 128),
        "strided": kernels["any_strided"] > 0,
        "float32": kernels["dtype"] == DTYPES.index("float32"),
        "quantised": product & ~np.isin(kernels["dtype"], [DTYPES.index(name) for name in _FLOATS]),
        **{phase: kernels["phase"] == PHASES.index(phase) for phase in ("backward", "optimizer")},
    }
