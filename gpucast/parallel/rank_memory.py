"""What the fullest GPU holds, for any mesh: the storages of a rank's graph, cut to a stage and shared out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpucast.frameworks import Framework, FrameworkName
from gpucast.graph.ir import Graph, Role, element_bytes, per_graph
from gpucast.graph.lifetimes import Peak, Storages, until_ready
from gpucast.graph.transforms.compiled import compiled_storages
from gpucast.graph.transforms.experts import routed_experts
from gpucast.parallel.axes import active_axes, held_share, rank_graph
from gpucast.parallel.axis import StageState
from gpucast.parallel.blocks import Blocks, blocks_of
from gpucast.parallel.partition import Stages, head_output, layers, outline, stages_of
from gpucast.workload import Timing, Workload, framework_as_run

_USUAL = Timing()
_WIDENING_OP = "aten._foreach_copy_"  # with which the optimizer makes float32 gradients for its master weights


class RankMemory:
    """The storages of the GPUs that may be the fullest. They hold for any batch with as many micro-batches."""

    def __init__(
        self, graph: Graph, workload: Workload, timing: Timing = _USUAL, name: FrameworkName | None = None
    ) -> None:
        """`graph` is the whole model's, as it was traced. `name` asks what another framework would keep around it."""
        framework = framework_as_run(workload, timing, name)
        rank = rank_graph(graph, workload)
        storages = _storage_groups(rank, workload.compile)
        stages = stages_of(rank, workload.mesh.pipeline, framework.even_stages)
        self._trains = bool(graph.seq_len and graph.gradients), bool(workload.lora and graph.gradients)
        self._held = [
            _Stage(rank, storages, workload, framework, timing.resident_gradients, stages, number).held()
            for number in _fullest_stages(storages, workload, stages)
        ]

    def peak(self, micro_batch: int) -> Peak:
        fullest = max((held.peak(micro_batch) for held in self._held), key=lambda peak: peak.allocated_bytes)
        return Peak(fullest.allocated_bytes, fullest.by_role, fullest.node, *self._trains)


def parallel_memory(graph: Graph, workload: Workload, timing: Timing = _USUAL) -> Peak:
    """Return the peak of allocated memory on the fullest GPU.

    Args:
        graph: The whole model's graph.
        workload: How the GPUs share the step.
        timing: What a measured run's framework does differently.
    """
    return RankMemory(graph, workload, timing).peak(workload.pipeline_batches[1])


def batch_unit(workload: Workload) -> int:
    """Return the number of which every batch that is worth trying is a multiple."""
    return (workload.micro_batches or 1) if workload.mesh.pipeline > 1 else 1


class _StorageGroups(NamedTuple):
    """A graph's storages, by what becomes of them on several GPUs."""

    weights: Storages
    gradients: Storages
    state: Storages  # the optimizer's, with its temporaries
    widened: Storages  # what float32 adds to the 16-bit gradients during the update
    inputs: Storages
    passing: Storages  # all that a forward or backward pass makes, but for the gradients


@per_graph
def _storage_groups(graph: Graph, compiled: bool) -> _StorageGroups:
    table = Storages.of((compiled_storages(graph) if compiled else graph).storages)
    widens = np.array([kernel.op == _WIDENING_OP for kernel in graph.kernels], bool)
    of_update = outline(graph).optimizer[table.born] & table.has("temporary")
    widened = of_update & widens[np.array([node.kernel for node in graph.nodes], int)[table.born]]
    return _StorageGroups(
        weights=table.where(table.has("weight")).merged(),
        gradients=table.where(table.has("gradient")),
        state=table.where(table.has("optimizer") | (of_update & ~widened)).merged(),
        widened=table.where(widened).merged(),
        inputs=table.where(table.has("input")),
        passing=table.where(table.has("activation", "autocast", "temporary") & ~of_update),
    )


def _in_flight(workload: Workload, stage: int | np.ndarray) -> np.ndarray:
    """Forward and backward passes alternate (1F1B), so each stage keeps one micro-batch fewer than the one before.

    An interleaved stage starts on more of them, each for a part of its layers (Megatron's `get_pp_rank_microbatches`).
    """
    stages, runs = workload.mesh.pipeline, workload.virtual_stages
    passes = workload.pipeline_batches[0] * workload.accumulate if workload.mode == "train" else 1
    started = stages - stage if runs == 1 else (2 * (stages - stage - 1) + (runs - 1) * stages + 1) / runs
    return np.minimum(passes, started)


def _fullest_stages(storages: _StorageGroups, workload: Workload, stages: Stages) -> list[int]:
    """Return the stages that no other exceeds at once in weights, saved activations and largest tensor."""
    count, passing = workload.mesh.pipeline, storages.passing
    if count == 1:
        return [0]
    stage_of, sizes = stages.of_node[passing.born], passing.fixed + passing.per_sample
    saved = np.bincount(stage_of, sizes * passing.has("activation"), count) * _in_flight(workload, np.arange(count))
    largest = np.zeros(count)
    np.maximum.at(largest, stage_of, sizes)
    measures = np.stack([stages.weight_share, saved, largest], 1)
    kept = [0, count - 1]
    for stage in range(1, count - 1):
        if not (measures[kept] >= measures[stage] * (1 - 1e-6)).all(1).any():
            kept.append(stage)
    return kept


@dataclass
class _Stage:
    """One stage of a pipeline, or the whole of a step that has none, on one of the GPUs that run it."""

    graph: Graph
    storages: _StorageGroups
    workload: Workload
    framework: Framework
    resident_gradients: bool
    stages: Stages
    number: int

    def __post_init__(self) -> None:
        workload, self.mesh = self.workload, self.workload.mesh
        self.last_pass_node = int(np.count_nonzero(~outline(self.graph).optimizer)) - 1
        self.blocks: Blocks = blocks_of(self.graph, element_bytes(workload.numerics.weights)).of_stage(
            self.stages, self.number
        )
        self.trained_share = self.blocks.gradient_bytes / (outline(self.graph).gradient_bytes or 1)
        self.has_masters = bool(self.storages.widened.fixed.any())
        self.state = StageState(
            self.graph, workload, self.blocks, self.last_pass_node, self.has_masters, self.framework
        )
        self.gathers_weights = "weight" in workload.sharded or workload.offload == "weights"
        # FSDP's shards are the float32 masters, and the 16-bit weights exist only while they are gathered.
        self.shards_are_masters = self.has_masters and self.gathers_weights and self.framework.shards_are_masters

    def held(self) -> Storages:
        buffers = (buffer for axis in active_axes(self.workload) for buffer in axis.buffers(self.state))
        return Storages.joined(*self._state(), *self._gradients(), *self._passes(), *self._logits(), *buffers)

    def _share(self, role: Role) -> float:
        return held_share(self.graph, self.workload, role)

    def _state(self) -> list[Storages]:
        shape, blocks, whole = outline(self.graph), self.blocks, self.storages
        weight_share = blocks.weight_bytes / (shape.weight_bytes or 1) * self._share("weight")
        state_share = self.trained_share * self._share("optimizer")
        weights, state = whole.weights.times(weight_share), whole.state.times(state_share)
        if self.shards_are_masters:
            is_kept = state.has("optimizer")
            without_masters = np.where(is_kept, 1 - 2 * shape.gradient_bytes / (whole.state.fixed @ is_kept), 1)
            return [
                weights.times(1 + blocks.gradient_bytes / blocks.weight_bytes),
                state.times(without_masters.clip(0)),
            ]
        widened = whole.widened.times(state_share * (not self.framework.float32_gradients))
        if self.gathers_weights and widened.fixed.any():
            widened = widened.times(min(4 * self.framework.update_values / widened.fixed.sum(), 1))
        return [weights, state, widened]

    def _gradients(self) -> list[Storages]:
        mesh, made, framework = self.mesh, self.storages.gradients, self.framework
        accumulates = self.workload.accumulate > 1 or mesh.pipeline > 1 or self.resident_gradients
        is_flat = self.state.has_flat_gradients and (mesh.replicate > 1 or framework.flat_gradients)
        if not (accumulates or is_flat or framework.float32_gradients or mesh.shard > 1 or mesh.offload > 1):
            return [made]
        width = 2 if self.shards_are_masters else self.state.reduced_width
        kept = made.times(self.trained_share * self._share("gradient") * width)
        new = until_ready(self.graph, made.where(self.stages.of_node[made.born] == self.number))
        if framework.accumulates_whole and "gradient" in self.workload.sharded:
            # In the last pass each whole sum stays until its new part is added, and then leaves as any gradient does.
            unsharded = new.with_role("gradient")._replace(born=np.zeros_like(new.born))
            return [unsharded, kept._replace(born=self.blocks.scattered_after(kept.born)), new]
        if accumulates or not self.gathers_weights or framework.flat_gradients:
            return [kept._replace(born=np.zeros_like(kept.born)), new]
        return [kept._replace(born=self.blocks.scattered_after(kept.born)), new]

    def _logits(self) -> list[Storages]:
        """A fused loss that works on the whole logits keeps them, and a float32 copy, where Liger's has a chunk."""
        is_last = self.number == self.mesh.pipeline - 1
        if not (self.framework.fused_kernels and self.workload.fused_kernels and self.graph.gradients and is_last):
            return []
        last_forward = int(np.count_nonzero(outline(self.graph).forward)) - 1
        return [Storages.new("temporary", last_forward, last_forward + 1, *head_output(self.graph)).times(3)]

    def _passes(self) -> list[Storages]:
        passing, inputs, (count, size) = self.storages.passing, self.storages.inputs, self.workload.pipeline_batches
        if self.framework.fused_kernels and (experts := routed_experts(self.graph)).per_layer:
            # The router's weights are applied inside the activation, so no expert's result is kept beside its input.
            is_rows = experts.nodes[passing.born] & (passing.per_sample == experts.row_bytes.per_sample)
            passing = passing.times(np.where(is_rows & passing.has("activation"), 0.5, 1))
        if self.mesh.pipeline == 1:
            return [passing, inputs]
        # A graph that holds for one batch only has the sizes of the whole batch.
        share = size / self.workload.batch if self.graph.only_batch else 1
        own = passing.where(self.stages.of_node[passing.born] == self.number)
        own = own.times(np.where(own.has("autocast"), 1, share))
        saved, in_flight = own.where(own.has("activation")), float(_in_flight(self.workload, self.number))
        others = saved.fixed.sum() * (in_flight - 1), saved.per_sample.sum() * (in_flight - 1)
        received = layers(self.graph).entering_bytes[int(np.argmax(self.stages.of_layer == self.number))]
        return [
            own,
            inputs.times(share * count * (self.number == 0)),
            Storages.new("activation", 0, self.last_pass_node, *others),
            Storages.new("activation", 0, self.last_pass_node, *received).times(share * in_flight),
        ]
