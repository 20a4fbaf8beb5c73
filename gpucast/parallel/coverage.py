"""Which measured runs stand behind a way of sharing a step, and the warnings where none do."""

from collections.abc import Mapping

from gpucast.graph.ir import Graph
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.axes import active_axes
from gpucast.parallel.partition import outline
from gpucast.workload import Workload

_JOIN = " + "
_MOSTLY = 0.5


def combination(graph: Graph, device: Device, workload: Workload) -> str:
    """Return the ways in which the GPUs share a step, and what else sets it apart. It is empty if there are none."""
    labels = [label for axis in active_axes(workload) if (label := axis.label(workload))]
    if not labels:
        return ""
    local = min(workload.gpus, workload.gpus_per_node)
    traits = {
        "PCIe": local > 1 and find_link(workload.link, device).among(local).kind == "pcie",
        "TCP": workload.nodes > 1 and find_network(workload.network).kind == "ethernet",
        "convolutions": outline(graph).conv_share > _MOSTLY,
        "inference": workload.mode == "infer",
    }
    return _JOIN.join([*labels, *(name for name, applies in traits.items() if applies)])


def parallel_warnings(measured: Mapping[str, int], graph: Graph, device: Device, workload: Workload) -> list[str]:
    """Return where no measurement backs the way in which the GPUs share a step, and what its axes warn of.

    Args:
        measured: The most GPUs in a run of each `combination`. A run backs any part of its combination.
        graph: The whole model's graph.
        device: The GPU.
        workload: How the GPUs share the step.
    """
    if not (name := combination(graph, device, workload)):
        return []
    parts, warnings = set(name.split(_JOIN)), list(find_link(workload.link, device).warnings)
    most = max((gpus for other, gpus in measured.items() if parts <= set(other.split(_JOIN))), default=0)
    if not most:
        warnings.append(f"No measurement backs {name}: its time is derived from the graph and the collectives.")
    elif most < workload.gpus:
        warnings.append(
            f"{workload.gpus:,} GPUs is beyond the {most:,} that were measured with {name}: this extrapolates."
        )
    if device.vendor != "NVIDIA":
        warnings.append(f"Communication in training was measured between NVIDIA GPUs only, not on {device.name}.")
    return warnings + [warning for axis in active_axes(workload) for warning in axis.warnings(graph, workload)]
