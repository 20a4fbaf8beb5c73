"""Changes to a graph's nodes, which keep right all that refers to a node by its number."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpucast.graph.ir import Gradient, Graph, Kernel, Node, Storage, per_graph

_RESIDENT = ("weight", "optimizer", "input")  # roles that are there before the first node


@per_graph
def readers(graph: Graph) -> list[list[int]]:
    """For each node, the nodes that read its results, in their order."""
    found: list[list[int]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for producer in node.producers:
            found[producer].append(index)
    return found


class Edit:
    """A graph that is being changed.

    Until `finish`, a node keeps the number that it had, and a new one gets a number after the last. The caller may
    change `storages` and `collectives` freely, in those numbers. A storage whose size becomes zero is dropped.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = list(graph.nodes)
        self.storages = list(graph.storages)
        self.collectives = list(graph.collectives)
        self._kernels = list(graph.kernels)
        self._numbers = {kernel: number for number, kernel in enumerate(graph.kernels)}
        self._before: dict[int, list[int]] = defaultdict(list)
        self._after: dict[int, list[int]] = defaultdict(list)
        self._gone: dict[int, int | None] = {}  # with the node that does its work, if one does

    def kernel(self, index: int) -> Kernel:
        """That of a node, with the changes so far."""
        return self._kernels[self.nodes[index].kernel]

    def replace(self, index: int, kernel: Kernel, producers: Iterable[int] | None = None) -> None:
        """Have a node run `kernel`, and read from `producers` if they are given."""
        node = self.nodes[index]
        sources = node.producers if producers is None else tuple(producers)
        self.nodes[index] = node._replace(kernel=self._number(kernel), producers=sources)

    def insert(self, kernel: Kernel, beside: int, producers: Iterable[int] = (), after: bool = False) -> int:
        """Add a node just before `beside`, or just after it, in the same module. Returns its number."""
        self.nodes.append(self.nodes[beside]._replace(kernel=self._number(kernel), producers=tuple(producers), views=0))
        (self._after if after else self._before)[beside].append(len(self.nodes) - 1)
        return len(self.nodes) - 1

    def remove(self, index: int) -> None:
        """Take a node out. Its readers then read from its producers."""
        self._gone[index] = None

    def merge(self, members: Iterable[int], kernel: Kernel, into: int) -> None:
        """Have `into`, which is one of `members`, run `kernel` in place of them all.

        It reads what they read and makes what they made. The caller drops the storages that are no longer needed.
        """
        inside = set(members)
        producers = {producer for member in inside for producer in self.nodes[member].producers} - inside
        self._gone.update(dict.fromkeys(inside - {into}, into))
        self.nodes[into] = self.nodes[into]._replace(kernel=self._number(kernel), producers=tuple(producers), views=0)

    def finish(self) -> Graph:
        order = [each for index in range(len(self.graph.nodes)) for each in self._with_inserted(index)]
        kept = [index for index in order if index not in self._gone]
        place, count = [0] * len(self.nodes), 0  # of a node that is gone: that of the one before it
        for index in order:
            count += index not in self._gone
            place[index] = max(count - 1, 0)
        start, end = list(place), list(place)  # of what a node makes, and of what it is the last to need
        for index, heir in self._gone.items():
            if heir is not None:
                start[index], end[index] = place[heir], max(place[heir], place[index])
        end[len(self.graph.nodes) - 1] = len(kept) - 1

        used = sorted({self.nodes[index].kernel for index in kept})
        kernel_place = {number: position for position, number in enumerate(used)}
        nodes = []
        for index in kept:
            kernel, module, producers, views, recomputed = self.nodes[index]
            sources = {place[source] for source in self._sources(producers) if place[source] < place[index]}
            nodes.append(Node(kernel_place[kernel], module, tuple(sorted(sources)), views, recomputed))
        gradients = (Gradient(name, size_bytes, start[node]) for name, size_bytes, node in self.graph.gradients)
        collectives = (each._replace(node=start[each.node]) for each in self.collectives)
        return replace(
            self.graph,
            kernels=tuple(self._kernels[number] for number in used),
            nodes=tuple(nodes),
            storages=tuple(
                Storage(size, role, start[born] if born or role not in _RESIDENT else 0, max(end[dies], start[born]))
                for size, role, born, dies in self.storages
                if any(size)
            ),
            gradients=tuple(sorted(gradients, key=lambda each: each.node)),
            collectives=tuple(sorted(collectives, key=lambda each: each.node)),
        )

    def _number(self, kernel: Kernel) -> int:
        number = self._numbers.setdefault(kernel, len(self._kernels))
        if number == len(self._kernels):
            self._kernels.append(kernel)
        return number

    def _with_inserted(self, index: int) -> Iterable[int]:
        if index not in self._before and index not in self._after:
            return (index,)
        before, after = (
            [each for new in side.get(index, ()) for each in self._with_inserted(new)]
            for side in (self._before, self._after)
        )
        return (*before, index, *after)

    def _sources(self, producers: Iterable[int]) -> Iterator[int]:
        for producer in producers:
            if producer not in self._gone:
                yield producer
            else:
                heir = self._gone[producer]
                yield from self._sources(self.nodes[producer].producers if heir is None else [heir])
