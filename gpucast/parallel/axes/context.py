"""Context parallelism: each GPU takes a share of every sequence, and attention brings the shares together."""

from typing import ClassVar

from gpucast.errors import GpucastError
from gpucast.graph.ir import Graph, total
from gpucast.graph.lifetimes import Storages
from gpucast.graph.transforms.context import split_context
from gpucast.hardware.device import Device
from gpucast.parallel.axis import Axis, Exchanges, StageState
from gpucast.parallel.collectives import Ring, by_source
from gpucast.parallel.rank import Stage, Transfer
from gpucast.workload import Workload


class Context(Axis):
    """Its GPUs have the same weights, so the data-parallel axes count them, and reduce their gradients."""

    name = "context"
    factors: ClassVar = {"context_slowdown": by_source(1, 0.2, 0.3), "context_call_ms": by_source(0.1, 0.4, 0.6)}
    follows_rewrites = True

    def share_text(self, workload: Workload) -> str:
        return f"1/{self.degree(workload)} of each sequence"

    def check(self, graph: Graph, workload: Workload) -> None:
        ranks, is_ring = self.degree(workload), workload.context_exchange == "ring"
        attention = [kernel for kernel in graph.kernels if kernel.kind == "attention" and kernel.phase == "forward"]
        if not graph.seq_len or graph.only_batch or not attention:
            raise GpucastError("context_parallel is for a model that takes token ids and runs fused attention.")
        # A ring gives each GPU an early and a late part, which evens out the work under a causal mask.
        if graph.seq_len % (parts := ranks * (1 + is_ring)):
            raise GpucastError(
                f"context_parallel {ranks:,} cuts each sequence into {parts:,} parts, so seq_len must be a multiple of "
                f"that, not {graph.seq_len:,}."
            )
        for heads in {kernel.inputs[0].shape[1] for kernel in attention if not is_ring}:
            if heads % ranks:
                raise GpucastError(
                    f"context_exchange all-to-all deals out a GPU's {heads:,} heads, so context_parallel must divide "
                    f"that number, and {ranks:,} does not. A ring has no such limit."
                )

    def transform(self, graph: Graph, workload: Workload) -> Graph:
        return split_context(graph, self.degree(workload), workload.context_exchange)

    def ring(self, device: Device, workload: Workload) -> Ring:
        ring = Ring.among(device, workload, self.degree(workload), workload.mesh.tensor)
        return ring if workload.context_exchange == "ring" else ring.all_to_all()

    def exchanges(self, stage: Stage) -> Exchanges:
        """In a ring, the next block of keys and values travels while attention runs on the last one."""
        ranks, is_ring = self.degree(stage.step.workload), stage.step.workload.context_exchange == "ring"
        for each in super().exchanges(stage):
            if not is_ring:
                yield each
            elif isinstance(each, Transfer):
                yield each._replace(
                    when="beside_forward_attention" if "forward" in each.when else "beside_backward_attention"
                )
            else:
                yield each._replace(amount=each.amount * (ranks - 1))

    def buffers(self, state: StageState) -> list[Storages]:
        """One layer's exchanges each need a buffer to send from, and one to receive in."""
        own = [each for each in state.graph.collectives if each.axis == self.name]
        size_bytes = total(each.size_bytes for each in own if each.node == own[-1].node)
        share = 1 / self.degree(state.workload) if state.workload.context_exchange == "ring" else 1
        return [Storages.new("temporary", 0, state.last_pass_node, *size_bytes).times(2 * share)]


AXIS = Context()
