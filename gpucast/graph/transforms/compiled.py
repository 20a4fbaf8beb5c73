"""What `torch.compile` keeps in memory. The network prices compiled time from the graph as it was traced."""

from dataclasses import replace

from gpucast.graph.ir import FUSIBLE, Graph, per_graph
from gpucast.graph.transforms.dataflow import Dataflow, dataflow

# A norm is cheap to apply again, since its statistics are saved in any case.
_RECOMPUTABLE = {"elementwise", "cast", "copy", "concat", "softmax", "batch_norm", "layer_norm", "group_norm"}


@per_graph
def compiled_storages(graph: Graph) -> Graph:
    """The graph with the same nodes, and without the tensors that the compiler fuses away.

    A tensor that passes between two generated kernels of one pass is never written. One that only generated kernels of
    the backward pass read is computed again there, if it is cheaper to save what it is made from. That is a greedy
    form of the minimum cut in `torch/_functorch/partitioners.py`.
    """
    flow, storages = dataflow(graph), dict(enumerate(graph.storages))
    fusible = [kernel.kind in FUSIBLE for kernel in flow.kernels]
    # A reader that allocates nothing writes in place, and so needs the tensor to exist.
    is_inner = [
        fusible[index] and bool(readers) and all(fusible[each] and each in flow.made for each in readers)
        for index, readers in enumerate(flow.readers)
    ]
    needed_by = _cheapest_cut(flow, is_inner)
    for index in range(len(flow.nodes)):
        if (number := flow.result_storage(index)) is None:
            continue
        storage = storages[number]
        own = [each for each in flow.readers[index] if flow.forward[each] == flow.forward[index]]
        if index in needed_by:
            role = "activation" if storage.role == "temporary" and not flow.nodes[index].recomputed else storage.role
            storages[number] = storage._replace(role=role, dies=max(storage.dies, needed_by[index]))
        elif is_inner[index] and (not own or all(fusible[own[0] : own[-1]])):
            del storages[number]
        elif is_inner[index] and own != flow.readers[index]:
            # It is read before and after a library's kernel, as the residual stream is, and so has to be written.
            storages[number] = storage._replace(role="temporary", dies=min(storage.dies, own[-1]))
    return replace(graph, storages=tuple(storages.values()))


def _cheapest_cut(flow: Dataflow, is_inner: list[bool]) -> dict[int, int]:
    """The forward nodes whose results are saved, each with the last node that needs it."""
    needed_by: dict[int, int] = {}
    cuts: dict[int, set[int]] = {}  # the cheapest results from which the backward pass can have a node's own
    size_bytes = [flow.result(index).size_bytes.at(2) for index in range(len(flow.nodes))]
    for index, node in enumerate(flow.nodes):
        if not flow.forward[index]:
            continue
        number = flow.result_storage(index)
        last = max((each for each in flow.readers[index] if not flow.forward[each]), default=None)
        # A backward node may read another of its results, such as a dropout's mask.
        is_saved = last is not None and number is not None and flow.storages[number].dies >= last
        cuts[index] = {index}
        if flow.kernels[index].kind in _RECOMPUTABLE and node.producers and (is_inner[index] or not is_saved):
            sources = set().union(*(cuts.get(each, ()) for each in node.producers))
            if sum(size_bytes[each] for each in sources if each not in needed_by) < size_bytes[index]:
                cuts[index] = sources
        for each in cuts[index] if last is not None and is_saved else ():
            needed_by[each] = max(needed_by.get(each, 0), last or 0)
    return needed_by
