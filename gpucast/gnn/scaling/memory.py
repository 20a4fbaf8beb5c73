"""What each GPU holds under a parallel strategy, as a graph with that GPU's storages."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from gpucast.gnn.scaling.partition import layers, micro_batches, output_bytes, stage_of_layer, tensor_split
from gpucast.gnn.scaling.summary import outline, per_graph
from gpucast.graph.ir import Affine, Graph, Role, Storage
from gpucast.workload import Workload


def gpu_graphs(graph: Graph, workload: Workload) -> list[tuple[Graph, int]]:
    """A graph and its batch for each stage of a pipeline, and otherwise for the fullest GPU."""
    gpus, batch, accumulates = workload.gpus, workload.batch, workload.accumulate > 1
    if gpus == 1 or (workload.strategy, workload.mode) == ("ddp", "infer"):
        return [(_alone(graph) if accumulates else graph, batch)]
    if workload.strategy != "pipeline":
        return [(_SHARES[workload.strategy](graph, gpus, accumulates), batch)]
    count, size = micro_batches(workload)
    in_flight = min(count * workload.accumulate, gpus)
    return [
        (stage, graph.only_batch or size) for stage in _stages(graph, gpus, in_flight, size * bool(graph.only_batch))
    ]


def _resized(
    graph: Graph, factor: Callable[[Storage], float], accumulates: bool, added: Iterable[Storage] = ()
) -> Graph:
    storages = []
    for storage in graph.storages:
        if share := factor(storage):
            size = Affine(*(round(part * share) for part in storage.size_bytes))
            # From the second pass on, the gradients of the first are there all along.
            born = 0 if accumulates and storage.role == "gradient" else storage.born
            storages.append(Storage(size, storage.role, born, storage.dies))
    return replace(graph, storages=(*storages, *added))


def _throughout(graph: Graph, role: Role, fixed: float, per_sample: float = 0) -> Storage:
    return Storage(Affine(round(fixed), round(per_sample)), role, 0, len(graph.nodes) - 1)


def _is_state(graph: Graph, storage: Storage) -> bool:
    """Whether it is as large as the weights that it belongs to. So are the optimizer's temporaries."""
    return storage.role in ("weight", "gradient", "optimizer") or outline(graph).optimizer[storage.born]


@per_graph
def _alone(graph: Graph) -> Graph:
    return _resized(graph, lambda storage: 1, accumulates=True)


@per_graph
def _ddp(graph: Graph, gpus: int, accumulates: bool) -> Graph:
    """The buckets are a second copy of the gradients."""
    return _resized(
        graph, lambda storage: 1, accumulates, [_throughout(graph, "gradient", outline(graph).gradient_bytes)]
    )


@per_graph
def _dp(graph: Graph, gpus: int, accumulates: bool) -> Graph:
    """The first GPU also holds the whole batch, everyone's outputs, and the sum of the gradients."""
    shape = outline(graph)
    last_of_step = int(np.flatnonzero(~shape.optimizer)[-1])
    added = [
        _throughout(graph, "input", *(part * (gpus - 1) for part in graph.input_bytes)),
        _throughout(graph, "activation", *(part * gpus for part in output_bytes(graph))),
        Storage(Affine(shape.gradient_bytes), "gradient", last_of_step, last_of_step),
    ]
    return _resized(graph, lambda storage: 1, accumulates, added)


@per_graph
def _fsdp(graph: Graph, gpus: int, accumulates: bool) -> Graph:
    """A shard of the state, the running layer and the next one in full, and the running layer's full gradient."""
    shape, shares = outline(graph), layers(graph).weight_share
    in_passes, in_backward = np.flatnonzero(~shape.optimizer).tolist(), np.flatnonzero(shape.backward).tolist()
    two_layers = min((shares + np.append(shares[1:], 0)).max() * layers(graph).repeats, 1)
    added = [Storage(Affine(round(two_layers * shape.weight_bytes)), "weight", 0, in_passes[-1])]
    if in_backward:
        size = Affine(round(min(shares.max() * layers(graph).repeats, 1) * shape.gradient_bytes))
        added.append(Storage(size, "gradient", in_backward[0], in_backward[-1]))
    return _resized(graph, lambda storage: 1 / gpus if _is_state(graph, storage) else 1, accumulates, added)


@per_graph
def _tensor(graph: Graph, gpus: int, accumulates: bool) -> Graph:
    """Norms, residual streams and the input stay whole on every GPU."""
    split = tensor_split(graph)

    def factor(storage: Storage) -> float:
        if storage.role == "input":
            return 1
        like_weights = storage.role == "autocast" or _is_state(graph, storage)
        return 1 - (split.weight_share if like_weights else split.divided_output[storage.born]) * (1 - 1 / gpus)

    return _resized(graph, factor, accumulates)


@per_graph
def _stages(graph: Graph, gpus: int, in_flight: int, fixed_size: int) -> list[Graph]:
    """One forward pass, then one backward (1F1B): each stage keeps one micro-batch fewer than the stage before.

    `fixed_size` is the micro-batch of a graph that holds for one batch only, and otherwise 0.
    """
    units, stages = layers(graph), stage_of_layer(graph, gpus)
    stage_of_node = stages[units.of_node]
    # Each stage that reads a tied weight has a copy of it.
    state_shares = np.minimum(np.bincount(stages, units.weight_share) * units.repeats, 1)
    micro = fixed_size / graph.only_batch if graph.only_batch else 1
    trains = outline(graph).backward.any()

    def stage_graph(stage: int) -> Graph:
        def factor(storage: Storage) -> float:
            if _is_state(graph, storage):
                return state_shares[stage]
            if storage.role == "input":
                return stage == 0
            if stage_of_node[storage.born] != stage:
                return 0
            if storage.role == "autocast":
                return 1
            return micro * (min(in_flight, gpus - stage) if trains and storage.role == "activation" else 1)

        return _resized(graph, factor, accumulates=in_flight > 1)

    return [stage_graph(stage) for stage in range(gpus)]


_SHARES = {"ddp": _ddp, "dp": _dp, "fsdp": _fsdp, "tensor": _tensor}
