"""What an axis of the mesh says about itself, and the reduction of gradients that the data-parallel axes share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from gpucast.factors import Factor
from gpucast.frameworks import Framework
from gpucast.graph.ir import Affine, Graph, Role, per_graph, total
from gpucast.graph.lifetimes import Storages
from gpucast.hardware.device import Device
from gpucast.parallel.blocks import Blocks
from gpucast.parallel.collectives import Operation, Ring, by_source
from gpucast.parallel.partition import outline, stages_of
from gpucast.parallel.rank import Overhead, Stage, Transfer, When
from gpucast.workload import Workload

Exchanges = Iterator[Transfer | Overhead]

_BESIDE: dict[When, When] = {"in_forward": "beside_forward", "in_backward": "beside_backward"}

GRADIENT_FACTORS = {
    "gradient_slowdown": by_source(1, 0, 0.2),  # the scaling head gives the typical one
    "hook_ms": by_source(0.02, 1, 0.6),  # the host's time for each gradient
    "bucket_copies": by_source(4, 0.5, 0.7),  # how often the GPU reads or writes each byte to pack, cast and scale it
}


class StageState(NamedTuple):
    """What an axis may read to size its buffers on one GPU of one stage."""

    graph: Graph  # that the rank runs
    workload: Workload
    blocks: Blocks  # those of the stage
    last_pass_node: int
    has_masters: bool  # the optimizer keeps float32 copies of the weights
    framework: Framework

    @property
    def reduced_width(self) -> int:
        """The bytes that are reduced for each byte of a gradient."""
        return 1 + self.framework.float32_gradients

    @property
    def has_flat_gradients(self) -> bool:
        """PyTorch itself has no master weights, and whatever adds them also keeps such a buffer."""
        return self.framework.flat_gradients or self.framework.float32_gradients or self.has_masters


class Axis:
    """One way of sharing a step among GPUs. Its methods are called only where its degree is above 1.

    The module of `gpucast.parallel.axes` that has the name of a field of `Mesh` holds that axis as `AXIS`.
    """

    name: ClassVar[str]
    factors: ClassVar[Mapping[str, Factor]]  # the priors of the factors that its exchanges name
    # Some stacks and clusters slow down with each doubling of a group's GPUs, and of the job's nodes. These are the
    # spreads of the two factors between sources. A sound cluster does not slow down, so their typical values are 1.
    growth_spreads: ClassVar = (0.05, 0.1)
    follows_rewrites: ClassVar = False  # `transform` takes the graph once its kernels are fused and quantised

    def degree(self, workload: Workload) -> int:
        return getattr(workload.mesh, self.name)

    def label(self, workload: Workload) -> str:
        """Return the axis's name in warnings, or nothing if its GPUs exchange nothing in this step."""
        return f"{self.name} parallelism"

    def share_text(self, workload: Workload) -> str:
        """Return the words for the part of the model's work that one GPU runs, or nothing if it runs all of it."""
        return ""

    def check(self, graph: Graph, workload: Workload) -> None:
        """Raise a `GpucastError` if the graph cannot be shared this way."""

    def warnings(self, graph: Graph, workload: Workload) -> list[str]:
        """Return what a user should know about a step that is not refused. `graph` is the whole model's."""
        return []

    def transform(self, graph: Graph, workload: Workload) -> Graph:
        """Return the graph that one GPU along this axis runs, with the collectives that its kernels wait for."""
        return graph

    def ring(self, device: Device, workload: Workload) -> Ring:
        return Ring.along(device, workload, self.name)

    def exchanges(self, stage: Stage) -> Exchanges:
        """Yield the transfers and overheads of one step. By default they are the collectives that `transform` added.

        Those take the factors `NAME_slowdown` and `NAME_call_ms`. The next kernel waits for each, except in a vendor's
        tuned run, which cuts both into pieces that run beside each other.
        """
        step = stage.step
        totals = _collective_totals(step.graph, self.name, step.workload.mesh.pipeline, step.framework.even_stages)
        for (number, operation, when), (size, calls) in totals.items():
            if number == stage.number:
                during = _BESIDE[when] if step.timing.tuned else when
                yield Transfer(operation, during, stage.size_bytes(size), calls, f"{self.name}_slowdown")
                yield Overhead(f"{self.name}_call_ms", calls, "host", when)

    def held_share(self, graph: Graph, workload: Workload, role: Role) -> float:
        """Return the share of the rank graph's tensors of this role that one GPU keeps, and updates."""
        return 1

    def buffers(self, state: StageState) -> list[Storages]:
        """Return the memory that the axis needs for its exchanges."""
        return []


def gradient_exchanges(stage: Stage, operation: Operation, share: float = 1, each_pass: bool = False) -> Exchanges:
    """Yield the reduction of the gradients, which leave as the backward pass goes on, so that only the last come after.

    They leave in DDP's buckets, or a layer at a time where the layers are larger.

    Args:
        stage: The stage that sets the pace.
        operation: The collective that reduces them.
        share: The share of the gradients that this GPU reduces.
        each_pass: Whether they leave in every pass, and not only in the last.
    """
    graph = stage.step.graph
    buckets = outline(graph).bucket_bytes
    size_bytes, calls = stage.gradient_bytes * stage.widening * share, min(len(buckets), stage.layers)
    last = min(max(stage.first_layer_share, buckets[-1] / (stage.gradient_bytes or 1)), 1) if calls > 1 else 1
    after: When = "between_passes" if each_pass else "after_passes"
    beside: When = "beside_backward" if each_pass else "beside_last_backward"
    during = beside if stage.step.framework.overlaps_gradients else after
    yield Transfer(operation, during, size_bytes * (1 - last), calls - 1, "gradient_slowdown")
    yield Transfer(operation, after, size_bytes * last, 1, "gradient_slowdown")
    yield Overhead("hook_ms", len(graph.gradients) * stage.weight_share * share, "host", beside)
    yield Overhead("bucket_copies", stage.copy_ms(size_bytes), "device", during)


@per_graph
def _collective_totals(
    graph: Graph, axis: str, stages: int, even: bool
) -> dict[tuple[int, Operation, When], tuple[Affine, int]]:
    """Return the bytes and the calls of the axis's collectives, by stage, operation and phase."""
    stage_of_node, forward = stages_of(graph, stages, even).of_node.tolist(), outline(graph).forward.tolist()
    sizes: dict[tuple[int, Operation, When], list[Affine]] = defaultdict(list)
    for each in graph.collectives:
        if each.axis == axis:
            when: When = "in_forward" if forward[each.node] else "in_backward"
            sizes[stage_of_node[each.node], each.operation, when].append(each.size_bytes)
    return {key: (total(own), len(own)) for key, own in sizes.items()}
