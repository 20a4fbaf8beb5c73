"""DistributedDataParallel: each copy of the model has a process, and an all-reduce joins their gradients."""

from gpucast.graph.lifetimes import Storages
from gpucast.parallel.axis import GRADIENT_FACTORS, Axis, Exchanges, StageState, gradient_exchanges
from gpucast.parallel.rank import Stage
from gpucast.workload import Workload


class Replicate(Axis):
    name = "replicate"
    factors = GRADIENT_FACTORS

    def label(self, workload: Workload) -> str:
        return "replication" if workload.mode == "train" else ""

    def exchanges(self, stage: Stage) -> Exchanges:
        """The earlier passes run under `no_sync`. Under hybrid sharding a GPU reduces only its own shard."""
        if stage.trains:
            shards = 1 if stage.of_experts else stage.step.workload.mesh.shard
            yield from gradient_exchanges(stage, "all_reduce", share=1 / shards)

    def buffers(self, state: StageState) -> list[Storages]:
        """DDP's buckets are a second copy of the gradients. A framework with a flat buffer of them needs none."""
        has_buckets = state.workload.mesh.shard == 1 and not state.has_flat_gradients
        return [Storages.new("temporary", 0, len(state.graph.nodes) - 1, state.blocks.gradient_bytes * has_buckets)]


AXIS = Replicate()
