"""The pieces that a step is put together from. Each is a graph that the one-GPU network prices."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gpucast.graph.generation.experts import randomly_routed
from gpucast.graph.generation.lengths import Growing
from gpucast.graph.ir import Affine, Graph, Kernel, total
from gpucast.parallel.collectives import MOVED_SHARES


@dataclass(frozen=True, eq=False)
class StepPart:
    """A graph for every batch, whose kernels may also follow a length.

    Args:
        graph: Its nodes, and its collectives.
        by_length: Gives its kernels at a length; None if they are always those of `graph`.
        is_prefill: Whether a sample has that many tokens. Otherwise it has one.
        first_length: That of `graph` itself.
    """

    graph: Graph
    by_length: Callable[[int], tuple[Kernel, ...]] | None = None
    is_prefill: bool = False
    first_length: int = 1

    @classmethod
    def of(cls, step: Growing, is_prefill: bool = False) -> "StepPart":
        return cls(step.structure, step.kernels_at if len(step.traces) > 1 else None, is_prefill, step.first_length)

    def kernels_at(self, batch: int, length: int) -> tuple[Kernel, ...]:
        kernels = self.by_length(length) if self.by_length else self.graph.kernels
        tokens = length if self.is_prefill and self.by_length else 1
        return tuple(randomly_routed(kernel, batch, tokens) for kernel in kernels) if self.experts else kernels

    def at(self, batch: int, length: int) -> Graph:
        return replace(self.graph, kernels=self.kernels_at(batch, length))

    @cached_property
    def experts(self) -> int:
        """The matrices of all its grouped matmuls."""
        kernels = (self.graph.kernels[node.kernel] for node in self.graph.nodes)
        return sum(kernel.experts.matrices for kernel in kernels if kernel.experts)

    @cached_property
    def exchanged_bytes(self) -> Affine:
        """The bytes of all-reduces that would move as much as the part's collectives."""
        return total(each.size_bytes.times(MOVED_SHARES[each.operation]) for each in self.graph.collectives)


class PartCall(NamedTuple):
    """A part within a step. Sizes are means, and so need not be whole."""

    part: StepPart
    batch: float
    length: float = 1
    share: float = 1.0  # of the part's work, where a long prompt takes several steps
    library: str = "pytorch"  # whose kernels run, as `Timing.kernel_library` names them

    @property
    def exchanged_bytes(self) -> float:
        """As those of all-reduces. A traced prefill lists them at its first length."""
        tokens = self.length / self.part.first_length if self.part.is_prefill and self.part.by_length else 1
        return self.part.exchanged_bytes.per_sample * self.batch * tokens
