"""The scaling head: how collectives fare beside a running step, from embeddings of the graph, device and link."""

import math
from typing import Any, NamedTuple

from gpucast.arrays import Array
from gpucast.factors import Factor
from gpucast.parallel.collectives import ArrayColumns, RingCost, by_source
from gpucast.parallel.work import WorkColumns
from gpucast.weights import Layout, Weight, Weights, layer

_GRAPH_FEATURES = ("weight_bytes", "weight_tensors", "step_ms", "conv_share", "host_share")
_DEVICE_FEATURES = ("tflops", "memory_bandwidth", "sms", "old_software")
_LINK_FEATURES = ("time_per_byte", "latency", "pcie", "staged", "tcp")
_WIDTH = 8
_LINK_WIDTH = 4
_TYPICAL_HOST_MS_PER_NODE = 0.015


def _context_layout(part: str, outputs: int) -> Layout:
    return {
        **layer(f"{part}.context.read_graph", _GRAPH_FEATURES, _WIDTH),
        **layer(f"{part}.context.read_device", _DEVICE_FEATURES, _WIDTH, bias=False),
        **layer(f"{part}.context.out", _WIDTH, outputs, bias=False, zero=True),
    }


# The layers named `ddp` serve every step whose GPUs have a process each, and those named `dp` serve threads.
HEAD_LAYOUT = {
    **_context_layout("ddp", 3 + 2 * _LINK_WIDTH),
    "ddp.link_log_weights": Weight((_LINK_WIDTH, len(_LINK_FEATURES)), -1, 1, columns=_LINK_FEATURES, absent=-math.inf),
    "ddp.link_bias": Weight((_LINK_WIDTH, 1), -1),
    **_context_layout("dp", 2),
}
HEAD_FACTORS = {
    "slowdown": Factor(1.1, 0.3),
    "slowdown_gate": Factor(0.05, 1),
    "unhidden_odds": by_source(0.25, 1, 0.5),
    "unhidden_gate": Factor(0.1, 1),
    # The wait for the slowest GPU has a constant part, and parts for a limiting host, a loader and a harness.
    "jitter": by_source(0.005, 1, 0.7),
    "host_jitter": Factor(0.02, 1),
    "loader_jitter": Factor(0.005, 1),
    "harness_jitter": Factor(0.01, 1),
    "threads_host_power": Factor(0.7, 0.3),  # how closely the threads' costs follow the host's time for each node
}


class Efficiency(NamedTuple):
    """What the head gives the schedule. The first two have a value for each group, and the others for each step."""

    slowdown: Array  # of a collective, against the same one on idle GPUs
    unhidden: Array  # the share of a transfer beside kernels that delays them all the same
    jitter: Array  # the wait for the slowest GPU, as a share of the kernels for each doubling of the GPUs
    host_slowdown: Array  # the factor on the host's overheads


def scaling_head(c: ArrayColumns, weights: Weights, columns: WorkColumns, cost: RingCost, xp: Any) -> Efficiency:
    """Return the efficiency and the overlap of each step's exchanges.

    The link's embedding only rises with the link's slowness, and enters through positive gates. So whatever the
    weights, a link with worse figures has no lower slowdown and hides no more.

    Args:
        c: The `HEAD_FACTORS` of each step.
        weights: The layers of `HEAD_LAYOUT`.
        columns: The steps.
        cost: That of an all-reduce on each group's ring.
        xp: The operations for these arrays.
    """
    rank, group = columns.rank, columns.groups
    features = _features(rank, xp)
    context = _context(weights, "ddp", *features, xp)
    threads_host, threads_slowdown = xp.exp(_context(weights, "dp", *features, xp) / 2)

    def of_groups(values: Array) -> Array:
        return xp.take(values, group["step"], values.ndim - 1)

    slowness = [xp.log(cost.ms_per_byte * 2e7) / 2, xp.log(cost.latency_ms * 30) / 2]
    slowness += [group["pcie"], group["staged"], group["tcp"]]
    link = xp.sigmoid(xp.exp(weights["ddp.link_log_weights"]) @ xp.stack(slowness) + weights["ddp.link_bias"])
    gates = of_groups(xp.exp(context[3:])).reshape(2, _LINK_WIDTH, len(group["step"]))
    slowdown_gate, unhidden_gate = (gates * link).sum(1)
    slowdown = of_groups(c["slowdown"] * xp.exp(context[0] / 2)) * xp.exp(of_groups(c["slowdown_gate"]) * slowdown_gate)
    unhidden = of_groups(context[1] + xp.log(c["unhidden_odds"])) + of_groups(c["unhidden_gate"]) * unhidden_gate
    jitter = c["jitter"] * xp.exp(context[2]) + c["host_jitter"] * rank["host_share"]
    jitter = jitter + c["loader_jitter"] * rank["loader"] + c["harness_jitter"] * rank["harness"]

    threads, processes = rank["in_threads"], 1 - rank["in_threads"]
    host_pace = rank["host_ms_per_node"] / _TYPICAL_HOST_MS_PER_NODE + 1e-9
    return Efficiency(
        slowdown=of_groups(processes) * slowdown + of_groups(threads * threads_slowdown),
        unhidden=xp.sigmoid(unhidden),
        jitter=processes * jitter,
        host_slowdown=processes / rank["host_speed"] + threads * threads_host * host_pace ** c["threads_host_power"],
    )


def _features(rank: ArrayColumns, xp: Any) -> tuple[Array, Array]:
    """Return the features of the graph and of the device, clipped to about the measured range of each."""
    graph = [
        xp.log(rank["weight_bytes"] / 2e8 + 1e-3).clip(-3, 2) / 1.5,
        xp.log(rank["weight_tensors"] / 250 + 1e-3).clip(-2, 1),
        xp.log(rank["step_ms"] / 250).clip(-3, 1.5),
        2 * rank["conv_share"] - 1,
        2 * rank["host_share"],
    ]
    device = [
        (xp.log(rank["tflops"]) - 5).clip(-2, 2),
        xp.log(rank["memory_gbps"] / 1000).clip(-1.5, 1.5),
        2 * (xp.log(rank["sms"]) - 4.4).clip(-1, 1),
        rank["old_software"] - 0.5,
    ]
    return xp.stack(graph, 1), xp.stack(device, 1)


def _context(weights: Weights, part: str, graph: Array, device: Array, xp: Any) -> Array:
    """Return bounded corrections of shape [outputs, steps]. They are zero before any fit."""

    def linear(name: str, x: Array) -> Array:
        return xp.linear(x, weights[f"{part}.context.{name}.weight"], weights.get(f"{part}.context.{name}.bias"))

    hidden = xp.tanh(linear("read_graph", graph) + linear("read_device", device))
    return 2 * xp.tanh(linear("out", hidden).T / 2)
