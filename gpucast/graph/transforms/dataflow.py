"""Questions about who reads what, with which the transforms find their patterns."""

from collections import defaultdict
from collections.abc import Iterable

from gpucast.graph.ir import Graph, Kernel, Operand, per_graph
from gpucast.graph.transforms.edit import readers

HEAVY = frozenset({"matmul", "conv", "attention", "recurrent"})
_TABLE_MAKERS = ("cos", "sin", "polar")
_MADE_IN_THE_STEP = ("activation", "autocast", "temporary")


class Dataflow:
    """A graph's nodes, by their numbers."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.storages, self.readers = graph.nodes, graph.storages, readers(graph)
        self.kernels: list[Kernel] = [graph.kernels[node.kernel] for node in graph.nodes]
        names = [kernel.op.rpartition(".")[2].strip("_") for kernel in graph.kernels]
        self.ops = [names[node.kernel] for node in graph.nodes]  # such as "add", in place or not
        # Whether a node belongs to a forward pass, the first or a checkpoint's second.
        self.forward = [
            kernel.phase == "forward" or node.recomputed for node, kernel in zip(self.nodes, self.kernels, strict=True)
        ]
        self.trains = not all(self.forward)
        # Whether no layer has had a part in its result, as with a mask, a table of angles or the cast of a weight.
        self.constant: list[bool] = []
        for node, kernel, op, forward in zip(self.nodes, self.kernels, self.ops, self.forward, strict=True):
            is_plain = (forward or bool(node.producers)) and kernel.kind not in HEAVY and op != "embedding"
            self.constant.append(op in _TABLE_MAKERS or (is_plain and all(self.constant[i] for i in node.producers)))
        self.made: dict[int, list[int]] = defaultdict(list)  # the storages that a node allocates, but for gradients
        for number, storage in enumerate(graph.storages):
            if storage.role in _MADE_IN_THE_STEP:
                self.made[storage.born].append(number)

    def with_op(self, *ops: str) -> list[int]:
        """The forward nodes that run one of `ops`."""
        return [index for index, op in enumerate(self.ops) if op in ops and self.forward[index]]

    def sources(self, index: int) -> list[int]:
        """A node's producers, without the constants if it has others."""
        producers = self.nodes[index].producers
        return [each for each in producers if not self.constant[each]] or list(producers)

    def forward_readers(self, index: int) -> list[int]:
        return [reader for reader in self.readers[index] if self.forward[reader]]

    def only_reader(self, index: int) -> int | None:
        """In a forward pass."""
        found = self.forward_readers(index)
        return found[0] if len(found) == 1 else None

    def outside_producers(self, members: Iterable[int]) -> set[int]:
        inside = set(members)
        return {producer for member in inside for producer in self.nodes[member].producers} - inside

    def result(self, index: int) -> Operand:
        outputs = self.kernels[index].outputs
        return outputs[0] if outputs else _NOTHING

    def main_input(self, index: int) -> Operand:
        return max(self.kernels[index].inputs, key=extent, default=_NOTHING)

    def result_storage(self, index: int) -> int | None:
        """The number of the storage that holds a node's result. None if the node writes into an older one."""
        size_bytes = self.result(index).size_bytes
        return next((each for each in self.made.get(index, ()) if self.storages[each].size_bytes == size_bytes), None)


_NOTHING = Operand((0,), None, "bool", "contiguous")


@per_graph
def dataflow(graph: Graph) -> Dataflow:
    return Dataflow(graph)


def extent(operand: Operand) -> int:
    """For comparing sizes: the values at a batch of two, so that one that grows is above an equal one that does not."""
    return operand.values.at(2)
