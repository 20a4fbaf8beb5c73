"""Offload: the host keeps the optimizer's state and runs the update, and may keep the weights too."""

from typing import ClassVar

from gpucast.errors import GpucastError
from gpucast.factors import Factor
from gpucast.frameworks import FRAMEWORKS
from gpucast.graph.ir import Graph, Role, element_bytes
from gpucast.graph.lifetimes import Storages
from gpucast.hardware.device import Device
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.axis import Axis, Exchanges, StageState
from gpucast.parallel.collectives import Ring
from gpucast.parallel.partition import outline
from gpucast.parallel.rank import Overhead, Stage, Transfer
from gpucast.workload import Workload

_HOST_BYTES_PER_PARAMETER = 16  # a float32 weight, its gradient and AdamW's two moments


class Offload(Axis):
    """The axis has two members: a GPU and its host."""

    name = "offload"
    factors: ClassVar = {
        "offload_slowdown": Factor(1, 0.2),
        # AdamW, with the widening of the gradients and their norm, moves about 40 bytes for each parameter, and a
        # server's memory sustains about 100 GB/s of such mixed traffic. All the GPUs of a node share it.
        "offload_update_ms_per_million": Factor(0.4, 0.5),
    }
    growth_spreads = (0, 0)

    def label(self, workload: Workload) -> str:
        return "offload"

    def check(self, graph: Graph, workload: Workload) -> None:
        if workload.offload == "optimizer" and workload.mode != "train":
            raise GpucastError("offload optimizer is for training. Give mode train, or offload the weights.")
        role, strategies = (
            ("weight", "fsdp") if workload.offload == "weights" else ("optimizer", "zero1, zero2 or fsdp")
        )
        if workload.mesh.copies > 1 and role not in workload.sharded:
            raise GpucastError(f"On several GPUs, offload {workload.offload} needs the strategy {strategies}.")

    def warnings(self, graph: Graph, workload: Workload) -> list[str]:
        shape, mesh = outline(graph), workload.mesh
        trained = shape.gradient_bytes / element_bytes(workload.numerics.weights)
        frozen_bytes = max(shape.weight_bytes - shape.gradient_bytes, 0) * (workload.offload == "weights")
        size_bytes = (_HOST_BYTES_PER_PARAMETER * trained + frozen_bytes) * mesh.replicate / workload.nodes
        return [f"Offload needs about {size_bytes / 2**30:,.0f} GiB of each host's memory, which fits does not check."]

    def ring(self, device: Device, workload: Workload) -> Ring:
        return Ring.of(device, 2, 2, find_link("pcie", device), find_network(None))._replace(staged=False)

    def exchanges(self, stage: Stage) -> Exchanges:
        graph, _, workload, *_ = stage.step
        shape, share = outline(graph), stage.weight_share / workload.mesh.shard
        gradient_bytes = shape.gradient_bytes * share
        if workload.offload == "weights":
            for when in ("beside_forward", "beside_backward")[: 1 + stage.trains]:
                yield Transfer("send_recv", when, shape.weight_bytes * share, stage.layers, "offload_slowdown")  # type: ignore[arg-type]
        else:
            yield Transfer("send_recv", "after_passes", gradient_bytes, stage.layers, "offload_slowdown")
        if stage.trains:
            when = "beside_backward" if _moves_gradients(workload) else "after_passes"
            yield Transfer("send_recv", when, gradient_bytes * stage.widening, stage.layers, "offload_slowdown")  # type: ignore[arg-type]
            millions = gradient_bytes / element_bytes(workload.numerics.weights) / 1e6
            local_gpus = min(workload.gpus, workload.gpus_per_node)
            yield Overhead("offload_update_ms_per_million", millions * local_gpus, "host", "after_passes")

    def held_share(self, graph: Graph, workload: Workload, role: Role) -> float:
        moved = {"optimizer": True, "gradient": _moves_gradients(workload), "weight": workload.offload == "weights"}
        return 0 if moved.get(role) else 1

    def buffers(self, state: StageState) -> list[Storages]:
        """A lone GPU takes in its weights a block at a time, as sharded ones are gathered."""
        is_alone = state.workload.mesh.shard == 1 and state.workload.offload == "weights"
        return [state.blocks.gathered(state.reduced_width)] * is_alone


def _moves_gradients(workload: Workload) -> bool:
    """Whether each leaves the GPU as soon as it is complete. Under ZeRO 1 they stay until the update."""
    return FRAMEWORKS[workload.framework_name].offloads_gradients and workload.sharded != ("optimizer",)


AXIS = Offload()
