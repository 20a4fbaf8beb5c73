"""Peak allocated memory, from the lifetimes of a graph's storages. This module does not import torch."""

from collections.abc import Mapping
from typing import NamedTuple, get_args

import numpy as np

from gpucast.graph.ir import Graph, Role

BLOCK_BYTES = 512  # PyTorch's CUDA allocator rounds every request up to a multiple of this
ROLES: tuple[Role, ...] = get_args(Role)


class Peak(NamedTuple):
    allocated_bytes: int  # as torch.cuda.max_memory_allocated, without the workspaces of cuDNN and cuBLAS
    by_role: dict[Role, int]  # what is live at that moment
    node: int


class Lifetimes:
    """A graph's storages as arrays, for a step after the first: the optimizer's state already exists.

    `divisors` shares a role out over that many GPUs. `forward_only` stops a training graph before its backward pass,
    which leaves a forward pass that keeps what autograd saves. `resident_gradients` is for a loop that accumulates
    gradients or never clears them: they are live throughout, and each new one only until it has been added.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        divisors: Mapping[Role, float] | None = None,
        forward_only: bool = False,
        resident_gradients: bool = False,
    ) -> None:
        self._nodes = len(graph.nodes)
        if forward_only:
            self._nodes = sum(graph.kernels[node.kernel].phase == "forward" for node in graph.nodes)
        ready = np.array([gradient.node for gradient in graph.gradients] + [self._nodes - 1])
        rows = []
        for size, role, born, dies in graph.storages:
            if born >= self._nodes or (forward_only and role == "optimizer"):
                continue
            if role == "gradient" and resident_gradients:
                added = max(born, ready[min(int(np.searchsorted(ready, born)), len(ready) - 1)])
                rows.append((*size, ROLES.index("temporary"), born, added))
                born = 0
            rows.append((*size, ROLES.index(role), born, min(dies, self._nodes - 1)))
        # Sizes are floats because a huge batch overflows 64-bit integers. They are exact up to 8 PiB.
        table = np.array(rows, dtype=np.float64).reshape(-1, 5).T
        self._role, self._born, self._dies = table[2:].astype(np.int64)
        shares = np.array([(divisors or {}).get(role, 1) for role in ROLES])[self._role]
        self._fixed, self._per_sample = table[:2] / shares

    def peak(self, batch: int) -> Peak:
        sizes = np.ceil((self._fixed + self._per_sample * batch) / BLOCK_BYTES) * BLOCK_BYTES
        changes = np.bincount(self._born, sizes, self._nodes + 1) - np.bincount(self._dies + 1, sizes, self._nodes + 1)
        node = int(changes.cumsum()[: self._nodes].argmax())
        live = (self._born <= node) & (node <= self._dies)
        by_role = np.bincount(self._role[live], sizes[live], len(ROLES))
        return Peak(int(by_role.sum()), dict(zip(ROLES, map(int, by_role), strict=True)), node)
