"""nn.DataParallel: one process scatters the batch, copies the model to each GPU, and runs a thread for each."""

from typing import ClassVar

from gpucast.factors import Factor
from gpucast.graph.ir import Graph
from gpucast.graph.lifetimes import Storages
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.axis import Axis, Exchanges, StageState
from gpucast.parallel.collectives import Ring
from gpucast.parallel.partition import head_output, outline
from gpucast.parallel.rank import Overhead, Stage, Transfer
from gpucast.workload import Workload


class Threads(Axis):
    name = "threads"
    factors: ClassVar = {
        # The host copies the model, for each GPU and for each of its tensors.
        "threads_call_ms": Factor(0.3, 1),
        "threads_tensor_ms": Factor(0.02, 1),
        "threads_tensor_ms_per_gpu": Factor(0.02, 1),
        "threads_gradient_ms_per_gpu": Factor(0.02, 1),
        # The threads take turns at the interpreter to issue each node.
        "threads_forward_node_ms": Factor(0.005, 1),
        "threads_forward_node_ms_per_gpu": Factor(0.02, 1),
        "threads_backward_node_ms_per_gpu": Factor(0.005, 1),
        # Each of its transfers takes this share of the time of an all-reduce of as many bytes.
        "threads_broadcasts": Factor(0.5, 1),
        "threads_reductions": Factor(0.5, 1),
        "threads_scatters": Factor(1, 1),
        "threads_upload_ms_per_mb": Factor(0.1, 1),
    }
    growth_spreads = (0, 0)

    def label(self, workload: Workload) -> str:
        return "DataParallel"

    def warnings(self, graph: Graph, workload: Workload) -> list[str]:
        if workload.nodes == 1:
            return []
        return [f"DataParallel cannot span nodes, so all {workload.gpus:,} GPUs are taken to be in one."]

    def ring(self, device: Device, workload: Workload) -> Ring:
        return Ring.of(device, workload.gpus, workload.gpus, find_link(workload.link, device), find_network(None))

    def exchanges(self, stage: Stage) -> Exchanges:
        """Every pass copies the model anew, and sums the gradients on the first GPU."""
        graph, _, workload, _, timing, _ = stage.step
        shape, gpus = outline(graph), workload.gpus
        input_bytes = (gpus - 1) * graph.input_bytes.at(workload.batch)
        forward_nodes, backward_nodes = shape.forward.sum(), shape.backward.sum()
        yield Transfer("all_reduce", "between_passes", input_bytes, 1, "threads_scatters")
        yield Transfer("all_reduce", "between_passes", shape.weight_bytes, 1, "threads_broadcasts")
        yield Transfer("all_reduce", "between_passes", shape.gradient_bytes, stage.trains, "threads_reductions")
        yield Overhead("threads_call_ms", gpus, "host", "between_passes")
        yield Overhead("threads_tensor_ms", shape.weight_tensors, "host", "between_passes")
        yield Overhead("threads_tensor_ms_per_gpu", shape.weight_tensors * gpus, "host", "between_passes")
        yield Overhead("threads_gradient_ms_per_gpu", len(graph.gradients) * gpus, "host", "between_passes")
        yield Overhead("threads_forward_node_ms", forward_nodes, "host", "in_forward")
        yield Overhead("threads_forward_node_ms_per_gpu", forward_nodes * gpus, "host", "in_forward")
        yield Overhead("threads_backward_node_ms_per_gpu", backward_nodes * gpus, "host", "in_backward")
        if timing.upload == "pageable":
            yield Overhead("threads_upload_ms_per_mb", input_bytes / 1e6, "device", "between_passes")

    def buffers(self, state: StageState) -> list[Storages]:
        """The first GPU has the whole batch, everyone's outputs, and at the end the sum of the gradients."""
        graph, gpus, last = state.graph, state.workload.gpus, state.last_pass_node
        return [
            Storages.new("input", 0, last, *graph.input_bytes).times(gpus - 1),
            Storages.new("activation", 0, last, *head_output(graph)).times(gpus),
            Storages.new("temporary", last, last, state.blocks.gradient_bytes),
        ]


AXIS = Threads()
