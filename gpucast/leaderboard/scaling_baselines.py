"""Baselines for several GPUs. Each turns a one-GPU time for every case into a step time.

A baseline is called as `baseline(training_cases, cases, single_ms)`. The speed-up that it predicts is
`replicas * single_ms / step_ms`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import nnls

from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.collectives import Ring
from gpucast.parallel.partition import outline
from gpucast.training.schedule import Case

Cases = Sequence[Case]

_HOP_MS = 0.005


def linear_scaling(training_cases: Cases, cases: Cases, single_ms: np.ndarray) -> np.ndarray:
    """The step takes as long as on one GPU."""
    return single_ms


def ring(training_cases: Cases, cases: Cases, single_ms: np.ndarray) -> np.ndarray:
    """One all-reduce of all gradients follows the backward pass."""
    return single_ms + _ring_ms(cases)


def ring_with_overlap(training_cases: Cases, cases: Cases, single_ms: np.ndarray) -> np.ndarray:
    """The same all-reduce is hidden for as long as the backward pass runs."""
    backward_share = [
        case.step.time.node_ms @ outline(case.step.graph).backward / case.step.time.latency_ms for case in cases
    ]
    return single_ms + np.maximum(_ring_ms(cases) - single_ms * backward_share, 0)


def convmeter_update(training_cases: Cases, cases: Cases, single_ms: np.ndarray) -> np.ndarray:
    """ConvMeter's gradient update is linear in the layers, the weights and the GPU count.

    Its authors fit one cluster. Here there is one fit for each strategy and mode, within a node and across nodes,
    to the time that the further GPUs add, by relative error.
    """
    added_ms = np.zeros(len(cases))
    kinds = [_kind(case) for case in cases]
    for kind in set(kinds):
        known = [case for case in training_cases if case.single_ms and _kind(case) == kind]
        if not known:
            continue
        measured_ms, alone_ms = np.array([(case.row.latency_ms, case.single_ms) for case in known]).T
        coefficients = nnls(_update_terms(known) / measured_ms[:, None], 1 - alone_ms / measured_ms)[0]
        asked = [index for index, each in enumerate(kinds) if each == kind]
        added_ms[asked] = _update_terms([cases[index] for index in asked]) @ coefficients
    return single_ms + added_ms


SCALING_BASELINES: dict[str, Callable[[Cases, Cases, np.ndarray], np.ndarray]] = {
    "linear-scaling": linear_scaling,
    "ring": ring,
    "ring-overlap": ring_with_overlap,
    "convmeter": convmeter_update,
}


def _ring_ms(cases: Cases) -> np.ndarray:
    """A ring takes 2 (n - 1) hops, each of 1/n of the gradients, at the nominal speed of the slowest link."""
    times = []
    for case in cases:
        device, workload = case.row.device, case.row.workload
        per_node = workload.gpus if workload.mesh.threads > 1 else workload.gpus_per_node
        group = Ring.of(
            device, workload.gpus, per_node, find_link(workload.link, device), find_network(workload.network)
        )
        speeds = [group.link_gigabytes_per_s] * (group.local_gpus > 1)
        speeds += [group.network_gigabytes_per_s] * (group.nodes > 1)
        size_bytes = outline(case.step.graph).gradient_bytes
        times.append(2 * (group.gpus - 1) * (_HOP_MS + size_bytes / group.gpus / (min(speeds) * 1e6)))
    return np.array(times)


def _kind(case: Case) -> tuple[str, str, bool]:
    workload = case.row.workload
    return workload.strategy, workload.mode, workload.nodes > 1


def _update_terms(cases: Cases) -> np.ndarray:
    return np.array(
        [(outline(c.step.graph).weight_tensors, c.step.graph.parameters / 1e6, c.row.workload.gpus) for c in cases]
    )
