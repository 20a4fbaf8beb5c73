"""Fit the memory overhead to measurements of device memory, and its margins to runs that ran out of memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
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
_MARGINS = "margin_share", "adapter_margin_share"
_HIGH_END = 0.95  # the share of the steps that lie below the end of a 90% interval
_MARGIN_IN_DEVIATIONS = 1.645  # of a normal distribution, for that share
_MISREPORTED = 0.01  # the share of the runs whose verdict had some other cause, such as a setting that is not stated
_PEAK_ERROR = 0.05  # the usual one of a predicted peak, which sets how much a peak says beside a verdict
_EFFECTIVE_RUNS = 60  # of one source, whose runs share their errors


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
    return _cases(
        corpus.where(lambda row: bool(row.peak_device_bytes) and row.workload.gpus == 1 and not row.device.is_cpu)
    )


def margin_cases(corpus: Corpus) -> list[MemoryCase]:
    """Return the rows that give a peak of any kind, or ran out of memory, on any number of GPUs."""
    return _cases(
        corpus.where(
            lambda row: (
                (row.status == "oom" or bool(_shown_bytes(row, 0) or row.peak_allocated_bytes))
                and not row.device.is_cpu
            )
        )
    )


def _cases(measured: Corpus) -> list[MemoryCase]:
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


def with_margins(overhead: Overhead, cases: Sequence[MemoryCase]) -> Overhead:
    """Fit the upper end of the interval of device memory to the training of language models. Sources count about alike.

    What a run truly needs is taken to be normal about `needed_bytes`, with the margin as its 95th percentile. Whether
    it ran says on which side of the GPU's memory that fell, and an allocated peak says by how much. Reserved peaks then
    give the 95th percentile of what the allocator caches besides, and leave the margin alone: a cache is given back.
    """
    if len(cases) < _MIN_ROWS:
        return overhead
    sizes = Counter(case.row.source for case in cases)
    rows = [
        (
            min(_EFFECTIVE_RUNS / sizes[row.source], 1),
            row.status == "oom",
            overhead.needed_bytes(peak, row.device),
            row.device.usable_memory_bytes,
            _shown_bytes(row, overhead.context_bytes_on(row.device)),
            row.peak_allocated_bytes or 0,
        )
        for row, peak, _ in cases
    ]
    weights, failed, needed_bytes, usable_bytes, shown_bytes, allocated_bytes = torch.tensor(
        rows, dtype=torch.float64
    ).T
    uses = [MemoryUse.of(peak, row.device, convolves) for row, peak, convolves in cases]
    use = MemoryUse(*torch.tensor(uses, dtype=torch.float64).T)  # type: ignore[arg-type]
    shown_bytes = shown_bytes.minimum(usable_bytes)

    def above(measured_bytes: torch.Tensor, end_bytes: Any) -> torch.Tensor:
        excess = (measured_bytes.clip(min=1) / end_bytes).log()
        return (
            (measured_bytes > 0)
            * torch.maximum(_HIGH_END * excess, (_HIGH_END - 1) * excess)
            / (1 - _HIGH_END)
            / _PEAK_ERROR
        )

    def margin_loss(values: dict[str, Any]) -> torch.Tensor:
        margin_bytes = replace(overhead, **values).margin_of(use)
        lack = (needed_bytes - usable_bytes) / margin_bytes * _MARGIN_IN_DEVIATIONS
        verdicts = -(_MISREPORTED + torch.special.ndtr(lack * (2 * failed - 1))).log()
        # The margin's fixed bytes are for the context and the libraries' buffers, which no allocated peak shows.
        return weights @ (verdicts + above(allocated_bytes, use.allocated_bytes + margin_bytes - overhead.margin_bytes))

    def cache_loss(values: dict[str, Any]) -> torch.Tensor:
        return weights @ above(
            shown_bytes, usable_bytes.clip(max=replace(overhead, **values).most_unpressed_bytes(use))
        )

    for names, loss in ((_MARGINS, margin_loss), (("language_cache_margin_share",), cache_loss)):
        factors = Factors({name: Factor(getattr(Overhead, name), spread=1) for name in names})
        overhead = replace(overhead, **fit(factors, [()] * len(cases), loss).factors.value_of())
    return overhead


def _shown_bytes(row: Measurement, context_bytes: float) -> float:
    """Return what `nvidia-smi` showed or would have, and 0 if the run does not say."""
    return row.peak_device_bytes or (row.peak_reserved_bytes + context_bytes if row.peak_reserved_bytes else 0)
