"""The sentences that say where a prediction stands on thin ground."""

import numpy as np

from gpucast.forecast.phrases import figure_text
from gpucast.forecast.request import Request
from gpucast.graph.ir import Graph
from gpucast.graph.times import StepTime
from gpucast.hardware.device import Device
from gpucast.predictor.intervals import Reasons
from gpucast.predictor.scope import Scope, arithmetic, style
from gpucast.workload import Workload

_NOTABLE_SHARE = 0.15
_KIND_NAMES = {"foreach": "optimizer"}


def scope_warnings(scope: Scope, device: Device, workload: Workload, graph: Graph, step: StepTime) -> list[str]:
    found = _unmeasured_device(scope, device, workload) + emulation_warnings(device, workload)
    has_runs = any(style(workload) in styles for styles in scope.language_runs.values())
    if style(workload) not in scope.styles:
        found.append(f"The training data holds no {style(workload)}{' but that of language models' * has_runs}.")
    if workload.batch > scope.max_batch:
        found.append(f"The batch is beyond the largest in the training data, {scope.max_batch:,}.")
    if graph.parameters > scope.max_parameters:
        found.append(
            f"This model has {_billions(graph.parameters)} parameters, "
            f"and the largest that gpucast learned from has {_billions(scope.max_parameters)}."
        )
    shortest_ms, longest_ms = scope.latency_range_ms
    if not shortest_ms <= step.latency_ms <= longest_ms:
        found.append(f"The step lies outside the training data's {shortest_ms:.2g} to {longest_ms:,.0f} ms.")
    return found


def _unmeasured_device(scope: Scope, device: Device, workload: Workload) -> list[str]:
    if scope.has_measured(device, workload):
        return []
    if device.name in scope.language_runs and (workload.numerics.is_16_bit or device.name not in scope.devices):
        return [f"No model was measured on the {device.name} but language models in 16-bit training."]
    if device.name in scope.devices:
        return [f"No model was measured on the {device.name} in {arithmetic(workload)} arithmetic."]
    return [f"No model was measured on the {device.name}: this comes from its spec sheet and other devices."]


def _billions(count: int) -> str:
    return f"{figure_text(count / 1e9)} billion"


def node_warnings(request: Request) -> list[str]:
    node, gpus = request.node, request.workload.gpus
    if node.instance and gpus % node.gpus:
        return [
            f"This uses {gpus % node.gpus} of the {node.gpus} GPUs of a {node.instance}. "
            f"`gpus` counts GPUs, so give {node.gpus} for each whole instance."
        ]
    return []


def emulation_warnings(device: Device, workload: Workload) -> list[str]:
    if workload.numerics.arithmetic == "bfloat16" and not device.bf16_tflops:
        return [f"The {device.name} has no bfloat16 matrix units, so this assumes slow emulation."]
    return []


def no_price_warning(request: Request) -> str:
    return f"There is no price for the {request.node.instance or request.device.name}."


def host_warning(workload: Workload, reasons: Reasons) -> str:
    """For a step whose limit is `launch`."""
    if workload.host_is_given:
        basis = f"so its time rests on the `host` given: {workload.host_speed:g} times a typical one's speed."
    elif reasons.unknown_system:
        basis = "and hosts differ by a factor of 2 or more. If you know yours, give `host`: fast, slow or a factor."
    else:
        basis = "so its time holds for the host that was calibrated. For another, give `host`: fast, slow or a factor."
    return f"The host's CPU limits this step, {basis}"


class ThinOperators:
    """A graph's operators that have no cost rule, or are of a kind that training has hardly met."""

    def __init__(self, scope: Scope, graph: Graph) -> None:
        kernel_of = np.array([node.kernel for node in graph.nodes], np.intp)
        self.unknown = {
            op: np.array([not kernel.known and kernel.op == op for kernel in graph.kernels])[kernel_of]
            for op in sorted({kernel.op for kernel in graph.kernels if not kernel.known})
        }
        self.rare = {
            kind: np.array([kernel.known and kernel.kind == kind for kernel in graph.kernels])[kernel_of]
            for kind in sorted({kernel.kind for kernel in graph.kernels if kernel.known} - set(scope.kinds))
        }

    def warnings(self, step: StepTime) -> list[str]:
        found = []
        for op, nodes in self.unknown.items():
            share = step.node_ms[nodes].sum() / step.latency_ms
            found.append(f"{op} has no cost rule and is priced by its bytes alone, at {share:.1%} of the time.")
        for kind, nodes in self.rare.items():
            if (share := step.node_ms[nodes].sum() / step.latency_ms) > _NOTABLE_SHARE:
                name = _KIND_NAMES.get(kind, kind).replace("_", " ")
                found.append(f"The training data holds hardly any {name} kernels, which take {share:.0%} of the time.")
        return found
