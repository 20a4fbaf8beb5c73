"""What one GPU runs of a step, what it exchanges with the others, and what the whole step then takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpucast.factors import Origins
from gpucast.frameworks import Framework
from gpucast.graph.ir import Affine, Graph, per_graph
from gpucast.graph.times import StepTime
from gpucast.graph.transforms.experts import routed_experts
from gpucast.hardware.device import Device
from gpucast.parallel.collectives import Operation
from gpucast.parallel.partition import Stages, layers, outline, stages_of
from gpucast.workload import Timing, Workload, framework_as_run

When = Literal[
    # In every pass:
    "in_forward",  # the next kernel waits for it
    "in_backward",
    "beside_forward",  # kernels run meanwhile
    "beside_backward",
    "beside_forward_attention",  # only attention runs meanwhile
    "beside_backward_attention",
    "between_passes",  # nothing else runs
    # Once a step:
    "beside_last_backward",
    "after_passes",
]


class RankStep(NamedTuple):
    """The graph that one rank runs, with its times on a lone GPU for one micro-batch."""

    graph: Graph
    device: Device
    workload: Workload
    time: StepTime
    timing: Timing = Timing()
    origins: Origins = ()  # those of a measured step, whose terms the schedule applies

    @property
    def framework(self) -> Framework:
        return framework_as_run(self.workload, self.timing)


@dataclass(frozen=True, kw_only=True)
class ParallelStep:
    """One optimizer step, with all of its accumulated passes. The time that its parts leave is coordination."""

    latency_ms: float
    single_gpu_ms: float  # one replica's work on one GPU
    kernels_ms: float  # on an average rank, with the waits for its host
    host_share: float  # how much of a change in the host's speed reaches those kernels
    optimizer_share: float = 1.0  # of the optimizer's nodes, the share that is left to a rank
    bubble_ms: float = 0.0  # for which an average stage of a pipeline is idle
    transfers_ms: Mapping[str, float] = field(default_factory=dict)  # those that nothing hides, by axis

    @property
    def exposed_communication_ms(self) -> float:
        return sum(self.transfers_ms.values(), 0.0)


class Transfer(NamedTuple):
    """The GPUs along one axis call a collective `calls` times, and the calls share `size_bytes` between them."""

    operation: Operation
    when: When
    size_bytes: float  # of the whole tensors: after a gather, and before a scatter
    calls: float
    slowdown: str  # the name of the factor on its time


class Overhead(NamedTuple):
    """An axis costs the host or the device work beside its transfers, which takes `amount` times a factor in ms."""

    factor: str
    amount: float
    runs_on: Literal["device", "host"]
    when: When


class Stage(NamedTuple):
    """The stage that sets a pipeline's pace, or the whole of a step that has none."""

    step: RankStep
    stages: Stages
    number: int
    layers: int
    weight_share: float  # that of the heaviest stage, which all the others wait for at the end of a step
    first_layer_share: float  # of the stage's weights, those that are needed first and whose gradients come last
    of_experts: bool = False  # its bytes are those of the experts that expert parallelism has dealt out

    @classmethod
    def of(cls, step: RankStep, number: int) -> "Stage":
        return cls(step, *_stage_figures(step.graph, step.workload.mesh.pipeline, step.framework.even_stages, number))

    @property
    def trains(self) -> bool:
        return bool(self.step.graph.gradients)

    @property
    def widening(self) -> int:
        """The bytes that are reduced for each byte of a gradient."""
        return 1 + self.step.framework.float32_gradients

    @property
    def gradient_bytes(self) -> float:
        """Those that one group of GPUs reduces: the dealt experts', or all the others."""
        return outline(self.step.graph).gradient_bytes * self._group_share("gradient_share")

    @property
    def weight_bytes(self) -> float:
        return outline(self.step.graph).weight_bytes * self._group_share("weight_share")

    def _group_share(self, name: str) -> float:
        dealt = getattr(routed_experts(self.step.graph), name) if self.step.workload.mesh.expert > 1 else 0
        return self.weight_share * (dealt if self.of_experts else 1 - dealt)

    def size_bytes(self, size: Affine) -> float:
        """Return the bytes for an average micro-batch."""
        batch, (count, _) = self.step.workload.batch, self.step.workload.pipeline_batches
        return size.fixed / count if self.step.graph.only_batch else size.fixed + size.per_sample * batch / count

    def copy_ms(self, size_bytes: float) -> float:
        """Return the time in which the GPU reads or writes so many bytes once."""
        return size_bytes / (self.step.device.memory_gbps * 1e6)


@per_graph
def _stage_figures(graph: Graph, count: int, even: bool, number: int) -> tuple[Stages, int, int, float, float]:
    stages, units = stages_of(graph, count, even), layers(graph)
    weight_share = float(stages.weight_share.max())
    first_layer_share = min(float(units.weight_share[0] * units.repeats) / (weight_share or 1), 1)
    return stages, number, int((stages.of_layer == number).sum()), weight_share, first_layer_share
