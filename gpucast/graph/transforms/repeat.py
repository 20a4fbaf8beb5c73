"""A loop whose passes all do the same work, from a trace of one pass."""

from dataclasses import replace

from gpucast.graph.ir import Graph, Node


def repeated(graph: Graph, module: str, times: int) -> Graph:
    """Return the graph of a forward pass in which `module`, which ran once, runs `times` in a row."""
    inside = [index for index, node in enumerate(graph.nodes) if f"{node.module}.".startswith(f"{module}.")]
    start, end = inside[0], inside[-1] + 1
    shifts = range(0, times * (end - start), end - start)

    def moved(nodes: tuple[Node, ...], shift: int) -> list[Node]:
        return [
            node._replace(producers=tuple(each + shift * (each >= start) for each in node.producers)) for node in nodes
        ]

    nodes = [*graph.nodes[:start], *(node for shift in shifts for node in moved(graph.nodes[start:end], shift))]
    storages = []
    for storage in graph.storages:
        born, dies = storage.born, storage.dies
        if start <= born and dies < end and storage.role not in ("weight", "input"):
            storages += [storage._replace(born=born + shift, dies=dies + shift) for shift in shifts]
        else:
            # What outlives one pass, or is older than it, is needed until the last.
            storages.append(
                storage._replace(born=born + shifts[-1] * (born >= end), dies=dies + shifts[-1] * (dies >= start))
            )
    return replace(graph, nodes=(*nodes, *moved(graph.nodes[end:], shifts[-1])), storages=tuple(storages))
