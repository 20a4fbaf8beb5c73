"""The tensor degrees that a graph can run at."""

import math

from gpucast.errors import GpucastError
from gpucast.graph.ir import Graph, per_graph
from gpucast.graph.transforms.tensor.cuts import Cut
from gpucast.graph.transforms.tensor.pairs import features, find_pairs
from gpucast.workload import Workload

_LEAST_SPLIT_SHARE = 0.5  # of the products' weights. Below it, a warning says that most of the model stays whole


@per_graph
def tensor_degrees(graph: Graph) -> tuple[int, ...]:
    """Return the degrees that give each GPU the same heads and widths. A vocabulary is padded to suit any."""
    cuts = _cuts(graph)
    common = math.gcd(*(size for cut in cuts for size in ([cut.heads] if cut.along == "heads" else cut.widths)))
    return tuple(
        ranks
        for ranks in range(1, max(common, 1) + 1)
        if common % ranks == 0 and all(_divides_heads(cut, ranks) for cut in cuts)
    )


def check_tensor_degree(graph: Graph, workload: Workload) -> None:
    """Raise a `GpucastError` if the workload's GPUs cannot share the graph's attention heads.

    The strategy `tensor` takes whatever GPUs there are. For a model without a vocabulary, an uneven split is then only
    a warning.
    """
    ranks = workload.mesh.tensor
    fault = _uneven_heads(graph, ranks) if ranks > 1 else None
    if fault and (workload.tensor_parallel > 1 or find_pairs(graph).vocabulary):
        raise GpucastError(f"{fault} {_remedy(graph)}")


def tensor_warnings(graph: Graph, ranks: int) -> list[str]:
    """Return what a user should know about a split that is not refused."""
    if ranks == 1:
        return []
    warnings = []
    if _cuts(graph) and ranks not in tensor_degrees(graph):
        fault = _uneven_heads(graph, ranks) or f"{ranks:,} GPUs cannot share the model's layers evenly."
        warnings.append(f"{fault} The GPU with the largest share is priced. {_remedy(graph)}")
    weights = {True: 0, False: 0}
    for index, split in find_pairs(graph).products.items():
        kernel = graph.kernels[graph.nodes[index].kernel]
        copies = kernel.experts.matrices if kernel.experts else kernel.conv.kernel_area if kernel.conv else 1
        weights[split is not None] += math.prod(features(kernel)) * copies
    share = weights[True] / max(sum(weights.values()), 1)
    if not share:
        warnings.append("The model has no pair of layers that tensor parallelism can split, so each GPU runs them all.")
    elif share < _LEAST_SPLIT_SHARE:
        warnings.append(
            f"Tensor parallelism splits only {share:.0%} of the layers' weights. Each GPU runs the others whole."
        )
    return warnings


@per_graph
def _cuts(graph: Graph) -> list[Cut]:
    found = dict.fromkeys(split.cut for split in find_pairs(graph).products.values() if split)
    return [cut for cut in found if cut.along != "vocabulary"]


def _divides_heads(cut: Cut, ranks: int) -> bool:
    """Key-value heads are divided among the ranks, or else each is copied to as many ranks as every other."""
    return cut.along != "heads" or (cut.heads % ranks == 0 and (cut.kv_heads % ranks == 0 or ranks % cut.kv_heads == 0))


def _uneven_heads(graph: Graph, ranks: int) -> str | None:
    for cut in _cuts(graph):
        if not _divides_heads(cut, ranks):
            heads = f"{cut.heads} attention" if cut.heads % ranks else f"{cut.kv_heads} key-value"
            return f"{ranks:,} GPUs cannot share {heads} heads evenly under tensor parallelism."
    return None


def _remedy(graph: Graph) -> str:
    *others, last = tensor_degrees(graph)
    if not others:
        return "No tensor degree above 1 suits this model."
    return f"The tensor degrees that suit this model are {', '.join(map(str, others))} and {last}."
