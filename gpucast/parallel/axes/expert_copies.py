"""The data parallelism of the experts, among the GPUs that expert parallelism has given the same ones."""

from typing import ClassVar

from gpucast.hardware.device import Device
from gpucast.parallel.axes import replicate, shard
from gpucast.parallel.axis import Axis, Exchanges
from gpucast.parallel.collectives import Ring
from gpucast.parallel.rank import Stage, Transfer
from gpucast.workload import Workload


class ExpertCopies(Axis):
    name = "expert_copies"
    factors: ClassVar = {}

    def label(self, workload: Workload) -> str:
        return ""  # it comes with expert parallelism, which has one

    def ring(self, device: Device, workload: Workload) -> Ring:
        return Ring.among(device, workload, self.degree(workload), workload.mesh.tensor * workload.mesh.expert)

    def exchanges(self, stage: Stage) -> Exchanges:
        """The host's costs of each layer are counted with the other weights."""
        mesh = stage.step.workload.mesh
        axis = shard.AXIS if mesh.expert % mesh.shard else replicate.AXIS
        for each in axis.exchanges(stage._replace(of_experts=True)):
            if isinstance(each, Transfer) or each.runs_on == "device":
                yield each


AXIS = ExpertCopies()
