"""Fit the memory overhead to measurements of device memory."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gpucast.dataset.measurement import Measurement
from gpucast.factors import Factor, Factors
from gpucast.graph.lifetimes import Peak
from gpucast.parallel.rank_memory import parallel_memory
from gpucast.predictor.overhead import MemoryUse, Overhead, convolves
from gpucast.training.corpus import Corpus
from gpucast.training.factors import fit

_MIN_ROWS = 10
_HUBER = 0.01
_FITTED = "context_bytes", "spare_share", "amd_context_bytes", "amd_cache_factor"
_FACTORS = Factors({name: Factor(getattr(Overhead, name), spread=5) for name in _FITTED})


class MemoryCase(NamedTuple):
    row: Measurement
    peak: Peak  # as its graph gives
    convolves: bool

    def error(self, overhead: Overhead) -> float:
        """Return the predicted over the measured device memory, less 1."""
        assert self.row.peak_device_bytes
        return overhead.device_bytes(self.peak, self.row.device, self.convolves) / self.row.peak_device_bytes - 1


def memory_cases(corpus: Corpus) -> list[MemoryCase]:
    """Return the rows that give one GPU's device memory."""
    measured = corpus.where(
        lambda row: bool(row.peak_device_bytes) and row.workload.gpus == 1 and not row.device.is_cpu
    )
    cases = []
    for index, row in enumerate(measured.rows):
        graph = measured.full_graph(index)
        cases.append(MemoryCase(row, parallel_memory(graph, row.workload, row.timing), convolves(graph)))
    return cases


def fit_overhead(cases: Sequence[MemoryCase]) -> Overhead:
    """Find the overhead with the least relative error. Each model on each device counts once."""
    if len(cases) < _MIN_ROWS:
        return Overhead()
    sizes = Counter((case.row.recipe, case.row.device.name) for case in cases)
    rows = [
        (1 / sizes[row.recipe, row.device.name], row.peak_device_bytes, row.device.usable_memory_bytes)
        for row, *_ in cases
    ]
    weights, measured_bytes, usable_bytes = torch.tensor(rows, dtype=torch.float64).T
    uses = [MemoryUse.of(peak, row.device, convolves) for row, peak, convolves in cases]
    use = MemoryUse(*torch.tensor(uses, dtype=torch.float64).T)  # type: ignore[arg-type]

    def loss(values: dict[str, Any]) -> torch.Tensor:
        log_bytes = usable_bytes.clip(max=Overhead(**values).unpressed_bytes(use)).log()
        return weights @ F.smooth_l1_loss(log_bytes, measured_bytes.log(), reduction="none", beta=_HUBER)

    return Overhead(**fit(_FACTORS, [()] * len(cases), loss).factors.value_of())
