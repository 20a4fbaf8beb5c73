"""The graphs of `op:NAME`, for tables of single operators.

An operator is a function that takes the dtype and then its config, and returns the kernels that were timed: mostly
one, and a few where a library quantises or routes within the call. All sizes are fixed.
"""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from gpucast.capture.ops.one_node import attention, products, rowwise
from gpucast.capture.ops.one_node.launches import Launch
from gpucast.errors import GpucastError, suggest
from gpucast.graph.ir import Affine, Graph, Node, Storage
from gpucast.io.settings import check_keys
from gpucast.schema import Rule
from gpucast.workload import Workload

OPERATORS: dict[str, Callable[..., list[Launch]]] = {
    "matmul": products.matmul,
    "bmm": products.bmm,
    "linear": products.linear,
    "conv": products.conv,
    "experts": products.expert_layer,
    "attention": attention.attention,
    **rowwise.OPERATORS,
}
_MAX_SIZE = 2**31


def operator_graph(name: str, config: str, workload: Workload) -> Graph:
    """The graph of `op:NAME`, whose arguments are the JSON object `config`, in the workload's precision."""
    if name not in OPERATORS:
        raise GpucastError(f"Unknown operator {name!r}.{suggest(name, OPERATORS)}")
    arguments = json.loads(config)
    _check_arguments(name, arguments)
    try:
        launches = OPERATORS[name](getattr(torch, workload.numerics.arithmetic), **arguments)
    except RuntimeError as error:
        raise GpucastError(f"op:{name} cannot run with {config}: {error}") from error
    # Each kernel reads the one before it, which already holds what it made.
    storages = [
        Storage(Affine(held.size_bytes), held.role, 0 if held.role != "activation" else node, len(launches) - 1)
        for node, launch in enumerate(launches)
        for held in launch.tensors
        if held.role
    ]
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    return Graph(
        kernels=tuple(kernels),
        nodes=tuple(
            Node(kernels.index(launch.kernel), "", (node - 1,) if node else (), launch.views)
            for node, launch in enumerate(launches)
        ),
        storages=tuple(storages),
        gradients=(),
        parameters=sum(held.values for launch in launches for held in launch.tensors if held.role == "weight"),
        input_bytes=Affine(sum(storage.size_bytes.fixed for storage in storages if storage.role == "input")),
        only_batch=workload.batch,
    )


@cache
def _rules(name: str) -> dict[str, Rule]:
    """Return the rules that follow from the operator's signature. A count whose default is 0 may be 0."""
    _, *parameters = inspect.signature(OPERATORS[name]).parameters.values()
    return {
        each.name: Rule.of(
            f"{each.name} of op:{name}",
            each.annotation,
            default=each.default,
            most=_MAX_SIZE,
            least=int(each.default != 0),
        )
        for each in parameters
    }


def _check_arguments(name: str, arguments: Mapping[str, Any]) -> None:
    check_keys(arguments, _rules(name), f"op:{name}")
    for key, rule in _rules(name).items():
        if key not in arguments and rule.default is inspect.Parameter.empty:
            raise GpucastError(f"op:{name} needs the dimension {key!r}.")
        rule.check(arguments.get(key, rule.default))
