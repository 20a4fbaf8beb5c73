"""The schedule: the exchanges of every axis, laid against the kernels of the rank that sets the pace."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpucast import arrays
from gpucast.arrays import Array
from gpucast.factors import Factor, Factors, Origins
from gpucast.graph.times import overlap
from gpucast.parallel.axes import AXES, AXIS_FACTORS, active_axes
from gpucast.parallel.collectives import (
    OPERATION_FACTORS,
    RING_FACTORS,
    TUNED,
    ArrayColumns,
    Ring,
    RingCost,
    collective_ms,
    ring_cost,
    to_columns,
)
from gpucast.parallel.head import HEAD_FACTORS, HEAD_LAYOUT, Efficiency, scaling_head
from gpucast.parallel.rank import ParallelStep, RankStep
from gpucast.parallel.work import KINDS, WHEN, WorkColumns, step_works
from gpucast.weights import Weights, initial_weights
from gpucast.workload import Timing, Workload

# Layers differ, so transfers begin to show somewhat before they outlast the kernels beside them.
_OVERHANG_POWER = 6
_PASS_PHASES = ("forward", "backward")


def _of_kernels(prior: float, source_spread: float, system_spread: float) -> Factor:
    spreads = {"source-kernels": source_spread, "system-kernels": system_spread, "framework": source_spread / 2}
    return Factor(prior, 0, spreads | {TUNED: 2 * source_spread})


# A source on which the network has not trained has no terms in it, and gets these in their place. They have no typical
# value to learn, so a user's kernels take the network's times, unless a framework is named.
KERNEL_FACTORS = {
    "matmul_factor": _of_kernels(1, 0.06, 0.02),
    "attention_factor": _of_kernels(1, 0.15, 0.075),
    "other_factor": _of_kernels(1, 0.2, 0.1),
    "optimizer_factor": _of_kernels(1, 0.3, 0.15),
    "host_factor": _of_kernels(1, 0.3, 0.15),
    # A training loop also loads, clips and logs. Only what it takes beyond this prior is added to the network's step.
    "step_ms": _of_kernels(1, 2.5, 1.25),
}
# These apply where a measurement's `Timing` says so, and never reach a user's prediction.
_TIMING_FACTORS = {
    # The FlashAttention-2 paper finds its predecessors 1.3 to 2.5 times as slow.
    "early_attention_factor": Factor(1.6, 0.2),
    # A harness such as AdaptDL gathers statistics of every gradient.
    "harness_factor": Factor(1, 0.3),
    "harness_ms_per_tensor": Factor(0.3, 1),
    "harness_copies": Factor(20, 1),
    "harness_kept": Factor(1, 0.3),  # on one GPU it does other work than on several
    "harness_backward_odds": Factor(1, 1),
    "harness_upload_ms_per_mb": Factor(0.02, 1),  # the replicas of one node share its memory bus for their uploads
}
FACTORS = RING_FACTORS | OPERATION_FACTORS | AXIS_FACTORS | HEAD_FACTORS | KERNEL_FACTORS | _TIMING_FACTORS


def origins_of(
    workload: Workload, timing: Timing, source: str = "", system: str = "", in_network: bool = True
) -> Origins:
    """Return the origins of a step. `in_network` says whether the network has terms for its source, if it has one."""
    names = [f"source/{source}", f"system/{source}/{system}"]
    names += [f"source-kernels/{source}", f"system-kernels/{source}/{system}"] * (not in_network)
    frameworks = [f"framework/{workload.framework}"] * has_framework_terms(workload)
    return *frameworks, *[TUNED] * timing.tuned, *(names if source else ())


def has_framework_terms(workload: Workload) -> bool:
    """The typical values are those of PyTorch's own, and the terms of the others were all learned in training."""
    return workload.framework not in (None, "torch") and workload.mode == "train"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """What measured runs have taught the schedule and its scaling head. The defaults are the priors."""

    factors: Factors = field(default_factory=lambda: Factors(FACTORS))
    weights: Weights = field(default_factory=lambda: initial_weights(HEAD_LAYOUT))
    measured: dict[str, int] = field(default_factory=dict)  # the most GPUs in a run of each `coverage.combination`

    def knows(self, source: str) -> bool:
        return f"source/{source}" in self.factors.terms

    def adjusts_kernels(self, source: str) -> bool:
        """Return whether the source has terms for its kernels, which change its steps on one GPU too."""
        return f"source-kernels/{source}" in self.factors.terms

    def ring_cost(self, rings: Sequence[Ring]) -> RingCost:
        """Return the typical cost of an all-reduce on each ring."""
        return ring_cost(self.factors.value_of(), to_columns(rings), arrays)

    def time(self, steps: Sequence[RankStep]) -> list[ParallelStep]:
        """Return each step's time on its workload's GPUs. Each `single_gpu_ms` is left for the caller to fill in."""
        scheduled = [index for index, step in enumerate(steps) if not self._is_the_networks(step)]
        found = dict(zip(scheduled, self._scheduled([steps[index] for index in scheduled]), strict=True))
        return [found.get(index) or _as_the_network_says(step) for index, step in enumerate(steps)]

    def _is_the_networks(self, step: RankStep) -> bool:
        """Return whether the schedule has nothing to add, as for one GPU or for replicas in inference."""
        workload, timing = step.workload, step.timing
        if timing.early_attention or timing.ratios_only or has_framework_terms(workload):
            return False
        if any(axis.label(workload) for axis in active_axes(workload)):
            return False
        return not any(name.startswith("source-kernels/") and name in self.factors.terms for name in step.origins)

    def _scheduled(self, steps: Sequence[RankStep]) -> list[ParallelStep]:
        if not steps:
            return []
        columns = WorkColumns.of(step_works(steps))
        times = timeline(self.factors.values([step.origins for step in steps]), self.weights, columns)
        rows = np.vstack([columns.rank["optimizer_share"], *times]).T.tolist()
        return [
            ParallelStep(
                latency_ms=latency_ms,
                single_gpu_ms=latency_ms,
                kernels_ms=kernels_ms,
                host_share=host_share,
                optimizer_share=optimizer_share,
                bubble_ms=bubble_ms,
                transfers_ms={axis.name: ms for axis, ms in zip(AXES, transfers_ms, strict=True) if ms},
            )
            for optimizer_share, latency_ms, kernels_ms, host_share, bubble_ms, *transfers_ms in rows
        ]


def _as_the_network_says(step: RankStep) -> ParallelStep:
    ms = step.time.step_ms
    return ParallelStep(latency_ms=ms, single_gpu_ms=ms, kernels_ms=ms, host_share=step.time.host_share)


class Timeline(NamedTuple):
    """Each has a value for each step, and the meaning that `ParallelStep` gives it."""

    latency_ms: Array
    kernels_ms: Array
    host_share: Array
    bubble_ms: Array
    transfers_ms: Array  # [axes, steps]


class Kernels(NamedTuple):
    """A rank's own work, without any exchange. Each array has a value for each step."""

    device_ms: dict[str, Array]  # for each phase of one pass
    attention_ms: dict[str, Array]  # a part of that
    host_ms: dict[str, Array]
    pass_ms: Array
    update_ms: Array  # what the optimizer and the training loop add to the last pass
    harness_ms: Array


def rank_kernels(c: ArrayColumns, rank: ArrayColumns, xp: Any = arrays, scale: Array = 1.0) -> Kernels:
    """Return the network's times for a rank's kernels, with the terms of a measured run, and all times `scale`."""
    pace = scale * c["harness_factor"] ** rank["harness"]
    factor = {kind: pace * c[f"{kind}_factor"] for kind in (*KINDS, "optimizer", "host")}
    factor["attention"] = factor["attention"] * c["early_attention_factor"] ** rank["early_attention"]
    device_ms = {phase: sum(factor[kind] * rank[f"{phase}_{kind}_ms"] for kind in KINDS) for phase in _PASS_PHASES}
    host_ms = {phase: factor["host"] * rank[f"{phase}_host_ms"] for phase in _PASS_PHASES}
    on_device_ms, on_host_ms = sum(device_ms.values()), sum(host_ms.values())
    pass_ms, _ = overlap(on_device_ms, on_host_ms, rank["overlap_power"])
    last_pass_ms, _ = overlap(
        on_device_ms + factor["optimizer"] * rank["optimizer_ms"],
        on_host_ms + factor["host"] * rank["optimizer_host_ms"],
        rank["overlap_power"],
    )
    # Adding to a gradient reads the new one, and reads and writes the sum. A float32 sum takes the first one too.
    adds = xp.maximum(1 - 1 / rank["passes"], rank["widening"] - 1)
    adding_ms = adds * (1 + 2 * rank["widening"]) * rank["gradient_ms"]
    harness_ms = c["harness_ms_per_tensor"] * rank["gradient_tensors"] + c["harness_copies"] * rank["gradient_ms"]
    return Kernels(
        device_ms,
        {phase: factor["attention"] * rank[f"{phase}_attention_ms"] for phase in _PASS_PHASES},
        host_ms,
        pass_ms=pass_ms + pace * rank["serial_ms"] + scale * adding_ms,
        update_ms=last_pass_ms - pass_ms + scale * (c["step_ms"] - KERNEL_FACTORS["step_ms"].prior).clip(min=0),
        harness_ms=scale * harness_ms * rank["harness"],
    )


def timeline(c: ArrayColumns, weights: Weights, columns: WorkColumns, xp: Any = arrays, scale: Array = 1.0) -> Timeline:
    """Return the time of each step.

    phase   = overlap(kernels + overheads + transfers within, host + overheads) + exposed(transfers beside)
    exposed = overhang + unhidden * (transfers - overhang), where the overhang is what outlasts the phase
    pass    = the network's pass + what the exchanges add to each phase + exchanges between passes
    turns   = passes + (depth - 1) / virtual stages
    step    = turns * pass + exposed(gradients) + exchanges after the passes + optimizer + jitter

    Every term rises with every transfer's time, so a slower link is never faster.

    Args:
        c: The `FACTORS` of each step.
        weights: The layers of the scaling head.
        columns: The steps.
        xp: The operations for these arrays: `gpucast.arrays`, or their twins for torch.
        scale: A factor on each rank's own work. The fit makes that the measured time, so that it learns ratios.
    """
    rank, groups, own = columns.rank, columns.groups, rank_kernels(c, columns.rank, xp, scale)
    cost = ring_cost(_taken(c, RING_FACTORS, groups["step"], xp), groups, xp)
    efficiency = scaling_head(c, weights, columns, cost, xp)
    by_axis_ms, *tables = _exchanges_ms(c, columns, cost, efficiency, xp)
    transfer_ms, unhidden_ms, device_ms, host_ms = (dict(zip(WHEN, table, strict=True)) for table in tables)
    doublings = xp.sum_by(xp.log2(groups["degree"]), groups["step"], len(rank["passes"]))
    harness_ms = own.harness_ms * c["harness_kept"] ** doublings.clip(max=1)

    def busy_ms(phase: str, *moments: str, waiting_ms: Array = 0.0) -> Array:
        on_device_ms = sum((device_ms[when] for when in moments), own.device_ms[phase] + waiting_ms)
        on_host_ms = sum((host_ms[when] for when in moments), own.host_ms[phase])
        return overlap(on_device_ms, on_host_ms, rank["overlap_power"])[0]

    def exposed_ms(phase_ms: Array, *moments: str) -> Array:
        total_ms = sum(transfer_ms[when] for when in moments)
        unhidden = sum(unhidden_ms[when] for when in moments) / (total_ms + 1e-12)
        overhang_ms = (overlap(total_ms, phase_ms, _OVERHANG_POWER)[0] - phase_ms).clip(min=0)
        return overhang_ms + unhidden * (total_ms - overhang_ms)

    # `shown_ms` is the part of the transfers that delays one pass.
    pass_ms = own.pass_ms + device_ms["between_passes"] + host_ms["between_passes"]
    phase_ms, shown_ms = {}, {"between_passes": transfer_ms["between_passes"]}
    for phase in _PASS_PHASES:
        within, beside = f"in_{phase}", f"beside_{phase}"
        loaded_ms = busy_ms(phase, within, beside)
        phase_ms[phase] = busy_ms(phase, within, beside, waiting_ms=transfer_ms[within])
        pass_ms = pass_ms + loaded_ms - busy_ms(phase)
        shown_ms[within], shown_ms[beside] = phase_ms[phase] - loaded_ms, exposed_ms(phase_ms[phase], beside)
        shown_ms[f"{beside}_attention"] = exposed_ms(own.attention_ms[phase], f"{beside}_attention")
    pass_ms = pass_ms + sum(shown_ms.values())

    # The gradients share the last backward pass with whatever runs beside every one.
    beside_last = "beside_backward", "beside_last_backward"
    last_backward_ms = busy_ms("backward", "in_backward", *beside_last, waiting_ms=transfer_ms["in_backward"])
    window_ms = last_backward_ms + harness_ms * c["harness_backward_odds"] / (1 + c["harness_backward_odds"])
    gradients_ms = exposed_ms(window_ms, *beside_last) - exposed_ms(window_ms, "beside_backward")
    end_ms = last_backward_ms - phase_ms["backward"] + gradients_ms
    end_ms = end_ms + transfer_ms["after_passes"] + device_ms["after_passes"] + host_ms["after_passes"]
    end_ms = end_ms + c["harness_upload_ms_per_mb"] * rank["harness"] * rank["others_input_bytes"] / 1e6

    # The first micro-batch goes through all stages, and each later one adds the busiest stage's time. Interleaved
    # stages hand it on after a part of their layers, which shortens the wait for it.
    turns = rank["passes"] + (rank["depth"] - 1) / rank["virtual_stages"]
    busy_turns = rank["passes"] * rank["depth"] / rank["stages"]  # of an average stage
    kernels_ms = busy_turns * own.pass_ms + own.update_ms + harness_ms
    shown_ms = {when: busy_turns * ms for when, ms in shown_ms.items()}
    shown_ms |= {"beside_last_backward": gradients_ms, "after_passes": transfer_ms["after_passes"]}
    shown = xp.stack([shown_ms[when] / (transfer_ms[when] + 1e-12) for when in WHEN])
    in_passes = WHEN[:4]
    _, host_share = overlap(
        sum(own.device_ms.values()) + transfer_ms["in_forward"] + transfer_ms["in_backward"],
        sum(own.host_ms.values()) + sum(host_ms[when] for when in in_passes),
        rank["overlap_power"],
    )
    return Timeline(
        latency_ms=turns * pass_ms + end_ms + own.update_ms + harness_ms + efficiency.jitter * doublings * kernels_ms,
        kernels_ms=kernels_ms,
        host_share=host_share,
        bubble_ms=(turns - busy_turns) * pass_ms,
        transfers_ms=(by_axis_ms * shown).sum(1).clip(min=0),
    )


def _exchanges_ms(
    c: ArrayColumns, columns: WorkColumns, cost: RingCost, efficiency: Efficiency, xp: Any
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the transfers' times as [axes, WHEN, steps], and then four tables of [WHEN, steps].

    Those are the transfers of all axes, the part of them that no kernel can hide, and the overheads of the device and
    of the host.
    """
    rank, groups, transfers, overheads = columns
    steps, factors = len(rank["passes"]), xp.concatenate([c[name] for name in AXIS_FACTORS])

    def named_factor(rows: ArrayColumns) -> Array:
        return xp.take(factors, rows["factor"] * steps + rows["step"], 0)

    def table(rows: ArrayColumns, values: Array, layer: Array = 0, layers: int = 1) -> Array:
        cells = (layer * len(WHEN) + rows["when"]) * steps + rows["step"]
        return xp.sum_by(values, cells, layers * len(WHEN) * steps).reshape(layers, len(WHEN), steps)

    gpus_growth, nodes_growth = (
        xp.take(
            xp.concatenate([c[f"{a.name}_{name}_growth"] for a in AXES]), groups["axis"] * steps + groups["step"], 0
        )
        for name in ("gpus", "nodes")
    )
    growth = gpus_growth ** xp.log2(groups["degree"] / 2) * nodes_growth ** xp.log2(rank["nodes"])[groups["step"]]

    own, group = _taken(c, OPERATION_FACTORS, transfers["step"], xp), transfers["group"]
    cost = RingCost(*xp.take(xp.stack(cost), group, 1))
    idle_ms = collective_ms(own, cost, transfers["operation"], transfers["size_bytes"], transfers["calls"], xp)
    transfer_ms = idle_ms * named_factor(transfers) * xp.take(efficiency.slowdown * growth, group, 0)
    by_axis_ms = table(transfers, transfer_ms, groups["axis"][group], len(AXES))
    (unhidden_ms,) = table(transfers, transfer_ms * xp.take(efficiency.unhidden, group, 0))

    on_host = overheads["on_host"]
    overhead_ms = named_factor(overheads) * overheads["amount"] * xp.take(growth, overheads["group"], 0) ** on_host
    device_ms, host_ms = table(overheads, overhead_ms, on_host, 2)
    return by_axis_ms, by_axis_ms.sum(0), unhidden_ms, device_ms, host_ms * efficiency.host_slowdown


def _taken(c: ArrayColumns, names: Collection[str], steps: Array, xp: Any) -> ArrayColumns:
    return dict(zip(names, xp.take(xp.stack([c[name] for name in names]), steps, 1), strict=True))
