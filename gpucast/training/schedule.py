"""Fit the schedule and its scaling head to measured runs and to tables of collectives, with the networks frozen."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpucast.dataset.collective import CollectiveTiming
from gpucast.dataset.language_splits import subset_of
from gpucast.dataset.measurement import Measurement
from gpucast.dataset.pairing import single_gpu_ms
from gpucast.factors import Factors, kind_of
from gpucast.gnn.ensemble import Ensemble
from gpucast.hardware.links import find_link, find_network
from gpucast.parallel.collectives import OPERATIONS, Ring, collective_ms, ring_cost, to_columns
from gpucast.parallel.coverage import combination
from gpucast.parallel.head import HEAD_LAYOUT
from gpucast.parallel.rank import RankStep
from gpucast.parallel.schedule import FACTORS, Schedule, rank_kernels, timeline
from gpucast.parallel.work import StepWork, WorkColumns, step_works
from gpucast.predictor.predictor import runs_in_framework
from gpucast.predictor.steps import rank_steps
from gpucast.training import tensors
from gpucast.training.corpus import Corpus
from gpucast.training.factors import fit, student
from gpucast.training.tensors import to_tensors
from gpucast.weights import Weight, initial_weights

ITERATIONS = 240
_ROWS_PER_SOURCE = 400
# Rows share their errors. So those of one model on one cluster count as no more than so many independent ones, and
# those of one source as no more than so many.
_EFFECTIVE_ROWS_OF_MODEL = 6
_EFFECTIVE_ROWS_OF_SOURCE = 60
_EFFECTIVE_ROWS_OF_TABLES = 200
# Errors in log time follow Student's t, under which a run that went wrong pulls little. Each source has a scale of its
# own, so that a noisy one says less. It starts wide, since far-off rows would otherwise have no pull at all.
_ERROR_FREEDOM = 3
_LEAST_ERROR_SCALE = 0.03
_FIRST_ERROR_SCALE = 0.3
_TABLE_ERROR_SCALE = 0.1
_TERM_FREEDOM = 4  # so that one source's fault does not drag the typical value after it
_FIRST_LOOP_SHARE = 0.1  # of a source's shortest step
_MOST_FIRST_LOOP_MS = 30  # from higher up, a source of only long steps would keep a loop of seconds
_SCALES = "error_scales"
_TEST_ONLY_SOURCES = ("neusight",)


class Case(NamedTuple):
    """A measured run with the network's times for it, which all the fits on one network can share."""

    row: Measurement
    step: RankStep
    work: StepWork
    single_ms: float | None  # what its system measured for one replica on one GPU
    parameters: int = 0  # of the whole model


def schedule_cases(ensemble: Ensemble, corpus: Corpus, indices: Iterable[int] | None = None) -> list[Case]:
    """Return a case for each row at `indices`, or for every row. Any one-GPU row of the corpus may give `single_ms`."""
    chosen = corpus if indices is None else corpus.take(indices)
    systems = {(row.source, row.system) for row in chosen.rows}
    alone = [row for row in corpus.rows if row.workload.gpus == 1 and (row.source, row.system) in systems]
    questions = [each._replace(graph=chosen.full_graph(index)) for index, each in enumerate(chosen.questions)]
    steps = rank_steps(ensemble, questions)
    single_ms, parameters = single_gpu_ms(chosen.rows + alone), (graph.parameters for graph in chosen.graphs)
    return list(map(Case, chosen.rows, steps, step_works(steps), single_ms, parameters))


def fit_schedule(
    cases: Sequence[Case],
    tables: Sequence[CollectiveTiming],
    seed: int = 0,
    start: Schedule | None = None,
    iterations: int | None = None,
) -> Schedule:
    """Return the most probable schedule, with terms for each source and each system of the cases.

    Args:
        cases: The measured runs.
        tables: The timings of collectives on idle GPUs.
        seed: It draws the sample of a large source's rows.
        start: An earlier fit to go on from.
        iterations: The most iterations of the optimizer, by default `ITERATIONS`.
    """
    cases, start = list(filter(_teaches, cases)), start or Schedule()
    tables = [row for row in tables if row.is_typical]
    if not cases and not tables:
        return start
    # A vendor's tuned runs come last and move only their own terms, or they would make every answer quicker.
    usual, tuned = ([case for case in cases if case.row.timing.tuned == wanted] for wanted in (False, True))
    fitted = _fitted(start, usual, tables, seed, iterations or ITERATIONS) if usual or tables else start
    if tuned:
        own = {name for case in tuned for name in case.step.origins if kind_of(name) != "framework"}
        own -= {name for case in usual for name in case.step.origins}
        fitted = _fitted(fitted, tuned, [], seed, iterations or ITERATIONS, own)
    measured: dict[str, int] = defaultdict(int)
    for row, step, *_ in cases:
        if name := combination(step.graph, row.device, row.workload):
            measured[name] = max(measured[name], row.workload.gpus)
    return replace(fitted, measured=dict(sorted(measured.items())))


def _fitted(
    start: Schedule,
    cases: Sequence[Case],
    tables: Sequence[CollectiveTiming],
    seed: int,
    iterations: int,
    free: set[str] | None = None,
) -> Schedule:
    """With `free`, only those origins are fitted, and the scaling head stays as it is."""
    sample, row_weights = balanced(cases, seed)
    subsets = sorted({subset_of(case.row) for case in sample})
    scales = {_SCALES: Weight((len(subsets),), math.log(_FIRST_ERROR_SCALE), spread=math.inf)}
    layout, frozen = (scales, to_tensors(dict(start.weights))) if free else (HEAD_LAYOUT | scales, {})
    runs_loss = _runs_loss(sample, row_weights, subsets) if sample else lambda _: torch.zeros(())
    tables_loss = _tables_loss(tables) if tables else lambda _: torch.zeros(())

    def loss(values: dict[str, Tensor]) -> Tensor:
        table = torch.stack([values[name] for name in FACTORS])
        of_runs, typical = (dict(zip(FACTORS, part, strict=True)) for part in (table[:, :-1], table[:, -1]))
        return runs_loss(frozen | values | of_runs) + tables_loss(typical)

    factors, weights = fit(
        _starting_factors(start.factors, sample),
        [*(case.step.origins for case in sample), ()],  # the tables have the typical values
        loss,
        free=free,
        layout=layout,
        weights=initial_weights(layout) | dict(start.weights),
        freedom=_TERM_FREEDOM,
        iterations=iterations,
        dtype=torch.float32,
    )
    return Schedule(factors=factors, weights={name: weights.get(name, own) for name, own in start.weights.items()})


def balanced(cases: Sequence[Case], seed: int) -> tuple[list[Case], np.ndarray]:
    """Return a sample of each source's cases, and how many independent rows each one counts as."""
    by_subset: dict[str, dict[Hashable, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        row = case.row
        by_subset[subset_of(row)][row.system, row.workload.link, row.workload.network, row.recipe].append(case)
    sampler, sample, weights = random.Random(seed), [], []
    for groups in by_subset.values():
        own = [case for group in groups.values() for case in group]
        counts = np.array([len(group) for group in groups.values() for _ in group])
        shares = 1 / (1 + counts / _EFFECTIVE_ROWS_OF_MODEL)
        shares /= 1 + shares.sum() / _EFFECTIVE_ROWS_OF_SOURCE
        # A row is kept with a chance that follows its share, and then stands for those that were not.
        chances = np.minimum(shares / shares.sum() * _ROWS_PER_SOURCE, 1) if len(own) > _ROWS_PER_SOURCE else counts**0
        for case, share, chance in zip(own, shares, chances, strict=True):
            if sampler.random() < chance:
                sample.append(case)
                weights.append(share / chance)
    return sample, np.array(weights)


def _teaches(case: Case) -> bool:
    row = case.row
    if row.source in _TEST_ONLY_SOURCES or row.device.is_cpu or (row.timing.ratios_only and not case.single_ms):
        return False
    return row.latency_ms is not None


def _starting_factors(earlier: Factors, cases: Sequence[Case]) -> Factors:
    """From its prior, the cost of a training loop is too small a part of any step for the gradient to find it."""
    times_ms = defaultdict(list)
    for case in cases:
        for origin in case.step.origins:
            times_ms[origin].append(case.row.latency_ms or 0)
    loops = {
        origin: {
            "step_ms": math.log(1 + min(_FIRST_LOOP_SHARE * min(own), _MOST_FIRST_LOOP_MS) / FACTORS["step_ms"].prior)
        }
        for origin, own in times_ms.items()
        if kind_of(origin) == "source-kernels"
    }
    return replace(earlier, terms=loops | dict(earlier.terms))


def _runs_loss(cases: Sequence[Case], row_weights: np.ndarray, subsets: list[str]) -> Callable[..., Tensor]:
    """Where a system measured a replica on one GPU too, the rank's own work is scaled to that time.

    The schedule then learns the ratio of the two, free of the network's error.
    """
    columns = to_tensors(WorkColumns.of([case.work for case in cases]))
    is_paired = [
        bool(case.single_ms)
        and case.row.workload.accumulate == 1 < case.row.workload.gpus
        and not runs_in_framework(case.row.workload)
        for case in cases
    ]
    table = np.array([(case.row.latency_ms, case.single_ms or 1) for case in cases], float)
    measured, single, paired, weights = to_tensors(np.column_stack([np.log(table), np.array(is_paired), row_weights])).T
    subset = torch.tensor([subsets.index(subset_of(case.row)) for case in cases])

    def loss(c: dict[str, Tensor]) -> Tensor:
        alone = rank_kernels(c, columns.rank, tensors)
        alone_errors = paired * ((alone.pass_ms + alone.update_ms + alone.harness_ms).log() - single)
        errors = timeline(c, c, columns, tensors, (-alone_errors).exp()).latency_ms.log() - measured
        scale = _LEAST_ERROR_SCALE + c[_SCALES].exp()[subset]
        # The network knows nothing of a harness, so the time on one GPU teaches its cost.
        harness = columns.rank["harness"] * student(alone_errors / _TABLE_ERROR_SCALE, _ERROR_FREEDOM)
        return weights @ (student(errors / scale, _ERROR_FREEDOM) + scale.log() + harness)

    return loss


def _tables_loss(rows: Sequence[CollectiveTiming]) -> Callable[..., Tensor]:
    # One row stands for each octave of size, so that the densely sampled tables count no more than the others.
    octaves: dict[Hashable, list[CollectiveTiming]] = defaultdict(list)
    for row in rows:
        octaves[row.operation, row.system, row.gpus, row.size_bytes.bit_length()].append(row)
    sample = [sorted(group, key=lambda row: row.latency_ms)[len(group) // 2] for group in octaves.values()]
    network = find_network(None)
    rings = to_columns([Ring.of(r.device, r.gpus, r.gpus, find_link(r.link, r.device), network) for r in sample])
    rings, operation = to_tensors(rings), torch.tensor([OPERATIONS.index(row.operation) for row in sample])
    size_bytes, measured_ms = torch.tensor([(row.size_bytes, row.latency_ms) for row in sample]).float().T

    def loss(c: dict[str, Tensor]) -> Tensor:
        errors = (collective_ms(c, ring_cost(c, rings, tensors), operation, size_bytes, 1, tensors) / measured_ms).log()
        return _EFFECTIVE_ROWS_OF_TABLES * student(errors / _TABLE_ERROR_SCALE, _ERROR_FREEDOM).mean()

    return loss
