"""The table of operators: each one's kind, cost, shape rule and kernels. This module does not import torch.

The built-in entries are made in `rules/`, one file for each family. Operators go by name, so an entry for one that
the installed PyTorch lacks is never looked up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from gpucast.errors import GpucastError, check_choice
from gpucast.graph.ir import Conv, ConvGradient, Experts, Kind

_ENDINGS = ("_backward_data", "_backward", "_forward", "_1d", "_2d", "_3d", "1d", "2d", "3d")


class Work(NamedTuple):
    """What a kernel does besides reading its inputs and writing its outputs. The fields are those of `Kernel`."""

    flops: int = 0
    gemm: tuple[int, int, int, int] | None = None
    conv: Conv | None = None
    gradient: ConvGradient = "none"
    causal: bool = False
    launches: int = 1
    experts: Experts | None = None


class Operator(NamedTuple):
    kind: Kind | None = None  # None if gpucast does not know the operator
    cost: Callable[..., Work] | None = None
    shape: Callable[..., Any] | None = None
    kernels: Callable[[Any], None] | None = None
    reads_first: bool = True


class UserRule(NamedTuple):
    flops: Callable[..., int] | None
    kind: Kind


OPERATORS: dict[str, Operator] = {}
USER_RULES: dict[str, UserRule] = {}  # these come before the kind and cost of a built-in entry


def register(
    names: str,
    kind: Kind,
    *,
    shape: Callable[..., Any] | None = None,
    kernels: Callable[[Any], None] | None = None,
    reads_first: bool = True,
) -> Callable[[Callable[..., Work]], Callable[..., Work]]:
    """Enter built-in operators. For those with FLOPs, use it as a decorator on their cost rule.

    A cost rule and a shape rule take the operator's arguments, with a `Spec` for each tensor.

    Args:
        names: Separated by spaces, each with its namespace unless that is `aten`. A name that is its own `stem` also
            enters the variants that have no entry, but not with `shape`: "max_pool" covers `max_pool2d_backward`.
        kind: The kind of kernel that they launch.
        shape: Gives the results as specs, or None to leave the call to PyTorch's meta function. It is needed where
            that function is slow, is missing, or lays out its result as the CPU does.
        kernels: Takes a `Launcher`. It is needed unless the operator is one kernel that touches all of each tensor.
        reads_first: False where the first tensor only lends its shape, or is overwritten.
    """
    entered = [name if "." in name else f"aten.{name}" for name in names.split()]
    if twice := OPERATORS.keys() & entered:
        raise ValueError(f"{sorted(twice)} already have an entry.")
    OPERATORS.update(dict.fromkeys(entered, Operator(kind, None, shape, kernels, reads_first)))

    def with_cost(cost: Callable[..., Work]) -> Callable[..., Work]:
        OPERATORS.update(dict.fromkeys(entered, Operator(kind, cost, shape, kernels, reads_first)))
        return cost

    return with_cost


def stem(name: str) -> str:
    """Return the name that an operator shares with its variants: "aten.avg_pool" for "aten._avg_pool2d_backward"."""
    namespace, _, bare = name.partition(".")
    bare = bare.strip("_")
    for ending in _ENDINGS:
        bare = bare.replace(ending, "")
    return f"{namespace}.{bare}"


def operator_of(op: Any) -> Operator:
    """The entry of a torch `OpOverload`. PyTorch's own pointwise operators need none."""
    name = str(op.overloadpacket)
    if name in OPERATORS:
        return OPERATORS[name]
    if stem(name) in OPERATORS:
        return OPERATORS[stem(name)]._replace(shape=None)
    is_pointwise = op.namespace == "aten" and any(tag.name == "pointwise" for tag in op.tags)
    return Operator("elementwise" if is_pointwise else None)


def register_operator(name: str, flops: Callable[..., int] | None = None, kind: Kind = "matmul") -> None:
    """Give a custom operator a cost rule.

    Args:
        name: With its namespace, such as `"mylib::fused_mlp"`.
        flops: Gets the operator's arguments, with meta tensors for tensors, and returns 2 per multiply-add. Without
            it the operator costs only the bytes of its inputs and outputs.
        kind: The built-in kernel that it is most like.
    """
    if not isinstance(name, str) or len(parts := name.replace("::", ".").split(".")) != 2:
        raise GpucastError(f"Name the operator as 'namespace::name', not as {name!r}.")
    if flops is not None and not callable(flops):
        raise GpucastError(f"flops must be a function of the operator's arguments, not {flops!r}.")
    check_choice("kind", kind, get_args(Kind))
    USER_RULES[".".join(parts)] = UserRule(flops, "elementwise" if flops is None and kind == "matmul" else kind)
