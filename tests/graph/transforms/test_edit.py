import gc
import weakref

from gpucast.graph.ir import Affine, Collective, Gradient, Graph, Kernel, Node, Storage, per_graph
from gpucast.graph.transforms.edit import Edit


def kernel(op):
    return Kernel(op, "elementwise", "forward", "float32", (), (), Affine(0), Affine(4), Affine(4))


def chain():
    """a -> b -> c -> d, where d also reads a."""
    return Graph(
        kernels=tuple(map(kernel, "abcd")),
        nodes=(Node(0, "", (), 0), Node(1, "", (0,), 0), Node(2, "", (1,), 0), Node(3, "", (0, 2), 0)),
        storages=(
            Storage(Affine(1), "weight", 0, 3),
            Storage(Affine(2), "activation", 0, 1),
            Storage(Affine(3), "activation", 1, 3),
        ),
        gradients=(Gradient("w", 1, 1),),
        collectives=(Collective("all_reduce", Affine(4), 2),),
        parameters=1,
        input_bytes=Affine(0),
    )


def listed(graph):
    return [(graph.kernels[node.kernel].op, node.producers) for node in graph.nodes]


def lifetimes(graph):
    return [(storage.born, storage.dies) for storage in graph.storages]


def test_an_edit_without_changes_gives_an_equal_graph():
    assert Edit(chain()).finish() == chain()


def test_the_readers_of_a_removed_node_read_its_producers():
    edit = Edit(chain())
    edit.remove(2)
    graph = edit.finish()
    assert listed(graph) == [("a", ()), ("b", (0,)), ("d", (0, 1))]
    assert len(graph.kernels) == 3
    assert graph.collectives[0].node == 1


def test_a_merged_node_keeps_the_inputs_of_its_members_alive_and_makes_their_results():
    edit = Edit(chain())
    edit.merge([1, 2], kernel("bc"), into=2)
    graph = edit.finish()
    assert listed(graph) == [("a", ()), ("bc", (0,)), ("d", (0, 1))]
    assert lifetimes(graph) == [(0, 2), (0, 1), (1, 2)]
    assert graph.gradients[0].node == graph.collectives[0].node == 1


def test_weights_are_live_during_nodes_that_are_added_at_either_end():
    edit = Edit(chain())
    first = edit.insert(kernel("first"), beside=0)
    edit.replace(0, kernel("a"), producers=[first])
    edit.insert(kernel("last"), beside=3, producers=[3], after=True)
    edit.storages.append(Storage(Affine(5), "temporary", first, 0))
    graph = edit.finish()
    assert listed(graph) == [("first", ()), ("a", (0,)), ("b", (1,)), ("c", (2,)), ("d", (1, 3)), ("last", (4,))]
    assert lifetimes(graph) == [(0, 5), (1, 2), (2, 5), (0, 1)]


def test_a_remembered_result_that_is_the_graph_does_not_keep_it_alive():
    same, graph = per_graph(lambda graph: graph), chain()
    assert same(graph) is same(graph) is graph
    reference = weakref.ref(graph)
    del graph
    gc.collect()
    assert reference() is None
