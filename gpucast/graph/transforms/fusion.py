"""`fused_kernels`: each pattern becomes one kernel forward and one backward, and its inner tensors are never made."""

from gpucast.graph.ir import Affine, Graph, Role, Storage, per_graph
from gpucast.graph.transforms.dataflow import Dataflow, dataflow
from gpucast.graph.transforms.edit import Edit
from gpucast.graph.transforms.patterns import PATTERNS
from gpucast.graph.transforms.regions import Region, Search


@per_graph
def fuse_kernels(graph: Graph) -> Graph:
    """The graph with the patterns of `patterns.py` fused. It has the same FLOPs, and is `graph` if there are none."""
    search, edit, changed = Search(dataflow(graph)), Edit(graph), False
    for pattern in PATTERNS:
        for region in pattern(search):
            search.take(region.members)
            if region.gradient_kernel:
                region.gradient_members = search.gradient_members(region.members)
                search.take(region.gradient_members)
            changed |= _fuse(edit, search.flow, region)
    return edit.finish() if changed else graph


def _fuse(edit: Edit, flow: Dataflow, region: Region) -> bool:
    """Returns False, and changes nothing, if other nodes must run in the middle of the region."""
    forward = _place(flow, region.members, region.gradient_members)
    backward = _place(flow, region.gradient_members, set()) if region.gradient_members else forward
    if forward is None or backward is None:
        return False
    edit.merge(region.members, region.kernel, forward)
    inside = region.members | region.gradient_members
    for member in inside - _seen_outside(flow, inside):
        for number in flow.made.get(member, ()):
            edit.storages[number] = edit.storages[number]._replace(size_bytes=Affine(0))
    if region.gradient_kernel and region.gradient_members:
        edit.merge(region.gradient_members, region.gradient_kernel, backward)
        edit.replace(backward, region.gradient_kernel, {*edit.nodes[backward].producers, *region.saved})
        _save(edit, flow, region, forward, backward)
    return True


def _place(flow: Dataflow, members: set[int], ignored: set[int]) -> int | None:
    """The first member at which all the inputs are ready, if nothing has needed a result by then."""
    ready = max(flow.outside_producers(members), default=-1)
    place = min(member for member in members if member > ready)
    readers = {reader for member in members for reader in flow.readers[member]} - members - ignored
    return place if all(reader > place for reader in readers) else None


def _seen_outside(flow: Dataflow, inside: set[int]) -> set[int]:
    """The members that allocate what other nodes read, or what the model returns."""
    seen = set()
    for member in sorted(inside, reverse=True):
        readers = flow.readers[member]
        if member in seen or not inside.issuperset(readers) or not (readers or flow.ops[member] == "zero"):
            seen.add(member)
            if member not in flow.made:  # it writes into the storage of a node before it
                seen.update([member - 1] if flow.ops[member] == "copy" else flow.nodes[member].producers)
    return seen


def _save(edit: Edit, flow: Dataflow, region: Region, forward: int, backward: int) -> None:
    role: Role = "temporary" if flow.nodes[forward].recomputed else "activation"
    edit.storages += [Storage(each.size_bytes, role, forward, backward) for each in region.statistics]
    for node in region.saved:
        number = flow.result_storage(node)
        if number is None:
            edit.storages.append(Storage(flow.result(node).size_bytes, role, forward, backward))
        else:
            held = edit.storages[number]
            held = held._replace(dies=max(held.dies, backward))
            edit.storages[number] = held._replace(role="activation") if role == "activation" else held
    if region.chunked is not None:
        _chunk(edit, flow, region, backward)


def _chunk(edit: Edit, flow: Dataflow, region: Region, backward: int) -> None:
    """As in Liger, a chunk of logits is as large as the head's whole input, and its gradient is written over it."""
    assert region.chunked is not None
    gemm, number = flow.kernels[region.chunked].gemm, flow.result_storage(region.chunked)
    if gemm is None or number is None:
        return
    last_needed = backward
    for member in region.gradient_members:
        for gradient in flow.made.get(member, ()):
            last_needed = max(last_needed, edit.storages[gradient].dies * any(edit.storages[gradient].size_bytes))
            edit.storages[gradient] = edit.storages[gradient]._replace(size_bytes=Affine(0))
    logits = edit.storages[number]
    share = min(gemm.k.at(1) / gemm.n.at(1), 1)
    edit.storages[number] = Storage(logits.size_bytes.times(share), "temporary", logits.born, last_needed)
