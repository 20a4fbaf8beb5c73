"""The fields of an answer that say what was asked, and what was assumed in its place."""

from functools import lru_cache
from typing import Any

from gpucast.forecast.request import Request
from gpucast.hardware.links import find_link, find_network, shown_name
from gpucast.models.recipe import Recipe
from gpucast.schema import keywords_of
from gpucast.workload import Workload

_OWN_FIELDS = ("batch", "mode", "precision", "gpus", "link", "network", "strategy", "gpus_per_node", "size", "seq_len")


def hardware_fields(request: Request) -> dict[str, Any]:
    """The GPUs, and what the step really crosses between them, or else what was asked for."""
    device, workload = request.device, request.workload
    several = workload.gpus > 1
    return {
        "gpu": device.name,
        "gpus": workload.gpus,
        "link": shown_name(find_link(workload.link, device), device)
        if several and workload.gpus_per_node > 1
        else workload.link,
        "network": find_network(workload.network).name if several and workload.nodes > 1 else workload.network,
        "gpus_per_node": workload.gpus_per_node if several else None,
        "instance": request.node.instance,
    }


@lru_cache(maxsize=4096)  # a sweep asks about the same workloads on each GPU
def changed_keywords(values: Workload | Recipe) -> dict[str, Any]:
    """Those that differ from their defaults, have an effect, and have no field of their own."""
    schema: type = type(values)
    found = {each.name: getattr(values, each.name) for each in keywords_of(schema) if each.name not in _OWN_FIELDS}
    defaults = {each.name: each.default for each in keywords_of(schema)}
    if isinstance(values, Workload):
        trains, mesh = values.mode == "train", values.mesh
        defaults["optimizer"] = None  # training always names it
        found["micro_batches"] = values.pipeline_batches[0]
        applies = {"optimizer": trains, "recompute": trains, "sequence_parallel": mesh.tensor > 1}
        applies |= {"micro_batches": mesh.pipeline > 1, "context_exchange": mesh.context > 1}
        defaults["context_exchange"] = None  # context parallelism always names it
        found = {name: value for name, value in found.items() if applies.get(name, True)}
    return {
        name: list(each) if isinstance(each, tuple) else each for name, each in found.items() if each != defaults[name]
    }
