"""One trace for every batch: trace at a large prime, and whatever it divides grows with the batch."""

from collections.abc import Sequence
from typing import NamedTuple

from gpucast.graph.ir import Affine

PROBE_BATCH = 10007


class NotAffine(BaseException):
    """The model has to be traced at its real batch. No Exception, so that the model's own handlers let it pass."""


class Scale(NamedTuple):
    probing: bool  # whether the trace runs at PROBE_BATCH; otherwise every size is fixed

    def carries(self, count: int) -> bool:
        return self.probing and count > 0 and count % PROBE_BATCH == 0

    def affine(self, count: int) -> Affine:
        if not self.carries(count):
            return Affine(count)
        if self.carries(count // PROBE_BATCH):
            raise NotAffine
        return Affine(0, count // PROBE_BATCH)

    def per_sample(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int | None]:
        """`shape` at a batch of one, and the dimension that grows."""
        for dim, size in enumerate(shape):
            if self.carries(size):
                return (*shape[:dim], size // PROBE_BATCH, *shape[dim + 1 :]), dim
        return shape, None

    def check_kept(self, before: Sequence[int], after: Sequence[int]) -> None:
        """Refuse a slice, pad or concatenation that turns a multiple of the batch into something else."""
        if any(map(self.carries, before)) and not any(map(self.carries, after)):
            raise NotAffine
