"""What the schedule reads of a step: the work of the stage that sets the pace, and each axis's exchanges."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, get_args

import numpy as np

from gpucast.graph.ir import Graph, Phase, per_graph
from gpucast.graph.times import overlap
from gpucast.graph.transforms.experts import routed_experts, trains_experts
from gpucast.parallel.axes import AXES, AXIS_FACTORS, active_axes, held_share
from gpucast.parallel.collectives import OPERATIONS, ArrayColumns, Ring, to_columns
from gpucast.parallel.partition import outline, stages_of
from gpucast.parallel.rank import Overhead, RankStep, Stage, Transfer, When
from gpucast.schema import cache_key

WHEN: tuple[str, ...] = get_args(When)
KINDS = ("matmul", "attention", "other", "experts")
_PHASES = get_args(Phase)
_FACTOR_NUMBERS = {name: number for number, name in enumerate(AXIS_FACTORS)}
_GROUP_COLUMNS = ("axis", "degree", *Ring._fields)
_TRANSFER_COLUMNS = ("group", "factor", "when", "operation", "size_bytes", "calls")
_OVERHEAD_COLUMNS = ("group", "factor", "when", "on_host", "amount")
_INDEX_COLUMNS = ("step", "axis", "group", "factor", "when", "operation", "on_host")


class RankWork(NamedTuple):
    """The times are one micro-batch's on the busiest stage, and the optimizer's on the heaviest."""

    forward_matmul_ms: float
    forward_attention_ms: float
    forward_other_ms: float
    forward_experts_ms: float
    forward_host_ms: float
    backward_matmul_ms: float
    backward_attention_ms: float
    backward_other_ms: float
    backward_experts_ms: float
    backward_host_ms: float
    optimizer_ms: float
    optimizer_host_ms: float
    optimizer_share: float
    serial_ms: float
    overlap_power: float
    gradient_ms: float  # to read the gradients that the stage keeps once
    widening: float
    passes: int
    stages: int
    virtual_stages: int
    depth: float  # the time of all stages over the busiest one's
    nodes: int
    host_speed: float
    # The scaling head reads these of the rank's graph, of its time on a lone GPU, and of the device.
    in_threads: bool
    step_ms: float
    host_share: float
    host_ms_per_node: float
    conv_share: float
    weight_bytes: int
    weight_tensors: int
    gradient_tensors: int
    memory_gbps: float
    tflops: float
    sms: int
    # These say how a measured step was timed.
    old_software: bool
    early_attention: bool
    loader: bool
    harness: bool
    others_input_bytes: float  # what the other GPUs of a node upload


class StepWork(NamedTuple):
    """One step as rows of numbers. A group is the GPUs along one axis, with the ring that joins them."""

    rank: RankWork
    groups: list[tuple[float, ...]]
    transfers: list[tuple[float, ...]]
    overheads: list[tuple[float, ...]]


def step_works(steps: Sequence[RankStep]) -> list[StepWork]:
    """Return the work of each step. The steps of a table share few times and few rings, so each is read once."""
    times: dict[Hashable, _StageTimes] = {}
    rings: dict[Hashable, Ring] = {}
    works = []
    for step in steps:
        _, device, workload, time, *_ = step
        if (key := (id(time), workload.mesh.pipeline, step.framework.even_stages)) not in times:
            times[key] = _stage_times(step)
        stage = Stage.of(step, times[key].busiest)
        works.append(work := StepWork(_rank_work(stage, times[key]), [], [], []))
        for axis in active_axes(workload):
            if exchanges := list(axis.exchanges(stage)):
                place = axis, device, cache_key(workload, "mesh", "links"), workload.mesh
                ring = rings.get(place) or rings.setdefault(place, axis.ring(device, workload))
                _add_group(work, (AXES.index(axis), axis.degree(workload), *ring), exchanges)
    return works


def _add_group(work: StepWork, row: tuple[float, ...], exchanges: Sequence[Transfer | Overhead]) -> None:
    group = len(work.groups)
    work.groups.append(row)
    for each in exchanges:
        when = WHEN.index(each.when)
        if isinstance(each, Overhead):
            work.overheads.append((group, _FACTOR_NUMBERS[each.factor], when, each.runs_on == "host", each.amount))
        elif each.calls:
            factor, operation = _FACTOR_NUMBERS[each.slowdown], OPERATIONS.index(each.operation)
            work.transfers.append((group, factor, when, operation, each.size_bytes, each.calls))


class WorkColumns(NamedTuple):
    """Many steps as arrays. The column `step` gives the step of each group, transfer and overhead."""

    rank: ArrayColumns
    groups: ArrayColumns
    transfers: ArrayColumns
    overheads: ArrayColumns

    @classmethod
    def of(cls, steps: Sequence[StepWork]) -> "WorkColumns":
        ranks, *parts = zip(*steps, strict=True)
        first_group = np.cumsum([0, *map(len, parts[0])])
        tables = []
        for rows, names in zip(parts, (_GROUP_COLUMNS, _TRANSFER_COLUMNS, _OVERHEAD_COLUMNS), strict=True):
            table = to_columns([row for own in rows for row in own], names)
            table["step"] = np.repeat(np.arange(len(steps)), list(map(len, rows)))
            if "group" in table:
                table["group"] = table["group"] + first_group[table["step"]]
            tables.append(
                {name: own.astype(np.int64) if name in _INDEX_COLUMNS else own for name, own in table.items()}
            )
        return cls(to_columns(ranks), *tables)


class _StageTimes(NamedTuple):
    busiest: int
    depth: float
    pass_ms: list[float]  # the first ten fields of `RankWork`
    optimizer_ms: float  # of all stages
    optimizer_host_ms: float


def _stage_times(step: RankStep) -> _StageTimes:
    time, count = step.time, step.workload.mesh.pipeline
    cells, table = _cells(step.graph, count, step.framework.even_stages), (count, len(_PHASES), len(KINDS))
    device_ms, host_ms = (
        np.bincount(cells, merged_ms[time.merged], math.prod(table)).reshape(table)
        for merged_ms in (time.merged_device_ms, time.merged_host_ms)
    )
    busiest, depth = 0, 1.0
    if count > 1:
        stage_ms, _ = overlap(device_ms[:, :2].sum((1, 2)), host_ms[:, :2].sum((1, 2)), time.overlap_power)
        busiest, depth = int(stage_ms.argmax()), stage_ms.sum() / stage_ms.max()
    forward_ms, backward_ms, _ = device_ms[busiest].tolist()
    forward_host_ms, backward_host_ms, _ = host_ms[busiest].sum(1).tolist()
    pass_ms = [*forward_ms, forward_host_ms, *backward_ms, backward_host_ms]
    return _StageTimes(busiest, depth, pass_ms, float(device_ms[:, 2].sum()), float(host_ms[:, 2].sum()))


def _rank_work(stage: Stage, times: _StageTimes) -> RankWork:
    graph, device, workload, time, timing, _ = stage.step
    count, shape, optimizer_share = workload.mesh.pipeline, outline(graph), held_share(graph, workload, "optimizer")
    return RankWork(  # type: ignore[misc]
        *times.pass_ms,  # type: ignore[arg-type]
        optimizer_ms=times.optimizer_ms * stage.weight_share * optimizer_share,
        optimizer_host_ms=times.optimizer_host_ms * stage.weight_share * optimizer_share,
        optimizer_share=optimizer_share,
        serial_ms=time.serial_ms / count,
        overlap_power=time.overlap_power,
        gradient_ms=stage.copy_ms(shape.gradient_bytes * stage.weight_share * held_share(graph, workload, "gradient")),
        widening=stage.widening,
        passes=workload.accumulate * workload.pipeline_batches[0],
        stages=count,
        virtual_stages=workload.virtual_stages,
        depth=times.depth,
        nodes=workload.nodes,
        host_speed=workload.host_speed,
        in_threads=workload.mesh.threads > 1,
        step_ms=time.latency_ms,
        host_share=time.host_share,
        host_ms_per_node=time.host_ms / max(len(graph.nodes), 1),
        conv_share=shape.conv_share,
        weight_bytes=shape.weight_bytes,
        weight_tensors=shape.weight_tensors,
        gradient_tensors=len(graph.gradients),
        memory_gbps=device.memory_gbps,
        tflops=max(device.fp16_tflops, device.fp32_tflops),
        sms=device.sm_count,
        old_software=timing.torch_version.startswith(("0.", "1.")),
        early_attention=timing.early_attention,
        loader=timing.loader,
        harness=timing.ratios_only,
        others_input_bytes=graph.input_bytes.at(workload.batch) * (min(workload.gpus, workload.gpus_per_node) - 1),
    )


@per_graph
def _cells(graph: Graph, stages: int, even: bool) -> np.ndarray:
    """Return each node's index in a flattened table of [stages, phases, kinds]."""
    of_kernel = [
        _PHASES.index(kernel.phase) * len(KINDS) + KINDS.index(kernel.kind if kernel.kind in KINDS else "other")
        for kernel in graph.kernels
    ]
    cell = np.array([of_kernel[node.kernel] for node in graph.nodes], int)
    if trains_experts(graph):  # what the schedule has learned of experts comes from training
        cell = np.where(routed_experts(graph).nodes, cell - cell % len(KINDS) + KINDS.index("experts"), cell)
    return stages_of(graph, stages, even).of_node * len(_PHASES) * len(KINDS) + cell
