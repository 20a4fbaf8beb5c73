"""Sharded data parallelism: each GPU keeps a share of the optimizer's state, and perhaps of gradients and weights."""

from gpucast.graph.ir import Graph, Role, element_bytes
from gpucast.graph.lifetimes import Storages
from gpucast.parallel.axis import GRADIENT_FACTORS, Axis, Exchanges, StageState, gradient_exchanges
from gpucast.parallel.collectives import by_source
from gpucast.parallel.partition import outline
from gpucast.parallel.rank import Overhead, Stage, Transfer, When
from gpucast.workload import Workload

_LABELS = ("ZeRO 1", "ZeRO 2", "full sharding")  # by the number of roles that are sharded


class Shard(Axis):
    name = "shard"
    factors = GRADIENT_FACTORS | {
        "shard_slowdown": by_source(1, 0, 0.2),  # of its gathers. The scaling head gives the typical one
        "shard_call_ms": by_source(0.4, 0.4, 0.6),  # the host's time to gather a layer, with the hooks around it
        "shard_copies": by_source(4, 0.5, 0.7),  # how often the GPU reads or writes each byte of a gathered layer
    }

    def label(self, workload: Workload) -> str:
        sharded = workload.division.sharded
        return _LABELS[len(sharded) - 1] if workload.mode == "train" or "weight" in sharded else ""

    def share_text(self, workload: Workload) -> str:
        return f"1/{self.degree(workload)} of the optimizer's work" if workload.mode == "train" else ""

    def exchanges(self, stage: Stage) -> Exchanges:
        """Sharded gradients must leave in every pass, and sharded weights must come back for both halves of it."""
        sharded, shape = stage.step.workload.division.sharded, outline(stage.step.graph)
        framework = stage.step.framework
        if stage.trains:
            each_pass = "gradient" in sharded and not framework.accumulates_whole
            yield from gradient_exchanges(
                stage, "all_reduce" if framework.all_reduces_shards else "reduce_scatter", each_pass=each_pass
            )
        if "weight" in sharded:
            # Each layer is fetched while the one before it runs, so only the first is waited for.
            size_bytes, first = stage.weight_bytes, stage.first_layer_share
            yield from _gathers(stage, "between_passes", size_bytes * first, 1)
            yield from _gathers(stage, "beside_forward", size_bytes * (1 - first), stage.layers - 1)
            if stage.trains:
                yield from _gathers(stage, "beside_backward", size_bytes, stage.layers)
        elif stage.trains:
            # Each GPU has updated its own share of the trained weights, which are gathered where they lie.
            calls = min(len(shape.bucket_bytes), stage.layers)
            # A gather beside the first forward pass has about as long to hide in as one beside the last backward pass.
            when: When = "beside_last_backward" if framework.overlaps_gather else "after_passes"
            yield Transfer("all_gather", when, stage.gradient_bytes, calls, "shard_slowdown")

    def held_share(self, graph: Graph, workload: Workload, role: Role) -> float:
        return 1 / self.degree(workload) if role in workload.division.sharded else 1

    def buffers(self, state: StageState) -> list[Storages]:
        """Sharded gradients pass through a bucket, and sharded weights are gathered a block at a time."""
        sharded, blocks = state.workload.division.sharded, state.blocks
        values = state.framework.bucket_values * bool(state.graph.gradients)
        fixed = Storages.new(
            "temporary", 0, state.last_pass_node, values * element_bytes(state.workload.numerics.weights)
        )
        if "gradient" not in sharded:
            return [fixed]
        # Where a model has so few blocks that the buffers would outweigh what sharding saves, they are cut to that:
        # nobody would wrap it so.
        saved_share = 1 - 1 / self.degree(state.workload)
        bucket_bytes = state.reduced_width * min(blocks.largest_gradient_bytes, saved_share * blocks.gradient_bytes)
        if "weight" not in sharded:
            return [fixed, Storages.new("temporary", 0, state.last_pass_node, bucket_bytes)]
        buffers = blocks.gathered(state.reduced_width)
        most_bytes = saved_share * blocks.weight_bytes + bucket_bytes
        return [fixed, buffers.times(min(most_bytes / max(buffers.peak(0).allocated_bytes, 1), 1))]


def _gathers(stage: Stage, when: When, size_bytes: float, layers: int) -> Exchanges:
    yield Transfer("all_gather", when, size_bytes, layers, "shard_slowdown")
    yield Overhead("shard_call_ms", layers, "host", when)
    yield Overhead("shard_copies", stage.copy_ms(size_bytes), "device", when)


AXIS = Shard()
