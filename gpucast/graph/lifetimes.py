"""Peak allocated memory, from the lifetimes of a graph's storages. This module does not import torch."""

from collections.abc import Iterable
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from gpucast.graph.ir import Graph, Role, Storage, per_graph

BLOCK_BYTES = 512  # PyTorch's CUDA allocator rounds every request up to a multiple of this
ROLES: tuple[Role, ...] = get_args(Role)


class Peak(NamedTuple):
    allocated_bytes: int  # as torch.cuda.max_memory_allocated, without the workspaces of cuDNN and cuBLAS
    by_role: dict[Role, int]  # what is live at that moment
    node: int
    # What the margins of device memory depend on.
    trains_on_tokens: bool = False
    trains_adapters: bool = False


class Storages(NamedTuple):
    """Storages as columns. Sizes are floats because a huge batch overflows 64-bit integers; they are exact to 8 PiB."""

    fixed: np.ndarray
    per_sample: np.ndarray
    role: np.ndarray  # an index into ROLES
    born: np.ndarray
    dies: np.ndarray

    @classmethod
    def of(cls, storages: Iterable[Storage]) -> "Storages":
        rows = [(*size, ROLES.index(role), born, dies) for size, role, born, dies in storages]
        table = np.array(rows, dtype=np.float64).reshape(-1, 5).T
        return cls(table[0], table[1], *table[2:].astype(np.int64))

    @classmethod
    def new(
        cls, role: Role, born: ArrayLike, dies: ArrayLike, fixed: ArrayLike, per_sample: ArrayLike = 0
    ) -> "Storages":
        """One storage, or one for each element of the arguments that are arrays."""
        columns = np.broadcast_arrays(*map(np.atleast_1d, (fixed, per_sample, ROLES.index(role), born, dies)))
        return cls(*(column.astype(np.float64 if i < 2 else np.int64) for i, column in enumerate(columns)))

    @classmethod
    def joined(cls, *parts: "Storages") -> "Storages":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def has(self, *roles: Role) -> np.ndarray:
        return np.array([role in roles for role in ROLES])[self.role]

    def where(self, chosen: np.ndarray) -> "Storages":
        return Storages(*(column[chosen] for column in self))

    def times(self, factor: ArrayLike) -> "Storages":
        return self._replace(fixed=self.fixed * factor, per_sample=self.per_sample * factor)

    def with_role(self, role: Role) -> "Storages":
        return self._replace(role=np.full_like(self.role, ROLES.index(role)))

    def merged(self) -> "Storages":
        """Return one storage for all of each role and lifetime, where no size grows with the batch."""
        if self.per_sample.any():
            return self
        keys, group = np.unique(np.stack(self[2:]), axis=1, return_inverse=True)
        sizes = np.bincount(group.ravel(), np.ceil(self.fixed / BLOCK_BYTES) * BLOCK_BYTES)
        return Storages(sizes, np.zeros_like(sizes), *keys)

    def peak(self, batch: int) -> Peak:
        sizes = np.ceil((self.fixed + self.per_sample * batch) / BLOCK_BYTES) * BLOCK_BYTES
        end = int(self.dies.max(initial=0)) + 2
        node = int((np.bincount(self.born, sizes, end) - np.bincount(self.dies + 1, sizes, end)).cumsum().argmax())
        live = (self.born <= node) & (node <= self.dies)
        by_role = np.bincount(self.role[live], sizes[live], len(ROLES))
        return Peak(int(by_role.sum()), dict(zip(ROLES, map(int, by_role), strict=True)), node)


def until_ready(graph: Graph, gradients: Storages) -> Storages:
    """The gradients as temporaries, each until it is complete and can be added to a sum that is kept elsewhere."""
    ready = _ready_nodes(graph)
    added = ready[np.searchsorted(ready, gradients.born).clip(max=len(ready) - 1)]
    return gradients.with_role("temporary")._replace(dies=np.maximum(gradients.born, added))


@per_graph
def _ready_nodes(graph: Graph) -> np.ndarray:
    return np.array([gradient.node for gradient in graph.gradients] + [len(graph.nodes) - 1])


class Lifetimes:
    """A graph's storages on one GPU, in a step after the first: the optimizer's state already exists.

    `forward_only` stops a training graph before its backward pass, which leaves a forward pass that keeps what autograd
    saves. `resident_gradients` is for a loop that accumulates gradients or never clears them: they are live throughout,
    and each new one only until it has been added.
    """

    def __init__(self, graph: Graph, *, forward_only: bool = False, resident_gradients: bool = False) -> None:
        held = Storages.of(graph.storages)
        if forward_only:
            nodes = sum(graph.kernels[node.kernel].phase == "forward" for node in graph.nodes)
            held = held._replace(dies=held.dies.clip(max=nodes - 1)).where((held.born < nodes) & ~held.has("optimizer"))
        if resident_gradients:
            is_gradient = held.has("gradient")
            new = until_ready(graph, held.where(is_gradient))
            held = Storages.joined(held._replace(born=held.born * ~is_gradient), new)
        self._storages = held

    def peak(self, batch: int) -> Peak:
        return self._storages.peak(batch)
