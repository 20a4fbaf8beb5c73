"""Fit the schedule to measured runs of language models, with the one-GPU network and the collectives frozen."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from gpucast.dataset.language_splits import EXTRA_SUBSETS, subset_of
from gpucast.dataset.measurement import Measurement
from gpucast.gnn.intervals import DIVIDED
from gpucast.gnn.predictor import Predictor
from gpucast.gnn.scope import style
from gpucast.gnn.steps import Question, TimedStep, finished_step, rank_steps
from gpucast.parallel.backing import combination
from gpucast.parallel.learned import CONSTANTS, Schedule, term_keys
from gpucast.parallel.plan import Plan, PlanColumns, plan_of
from gpucast.parallel.rank import RankStep
from gpucast.parallel.schedule import link_constants, scheduled_steps, timeline
from gpucast.training import tensors
from gpucast.training.corpus import Corpus
from gpucast.training.intervals import fit_intervals
from gpucast.training.scoring import Answers
from gpucast.training.tensors import to_tensors

_ITERATIONS = 200
_INTERVAL_ITERATIONS = 60  # for the fits that leave a source out, of which only the errors are wanted
_ROWS_PER_SOURCE = 400
# The rows of one source share their errors, so together they count as no more than this many independent ones.
_EFFECTIVE_ROWS = 60
# Errors in log time follow Student's t, under which a run that went wrong pulls little. Each system has a scale of its
# own, so that a noisy cluster says less. It starts wide, since far-off rows would otherwise have no pull at all.
_ERROR_FREEDOM = 3
_LEAST_ERROR_SCALE = 0.03
_FIRST_ERROR_SCALE = 0.3
# So do the terms, or one framework's fault would drag the typical constant after it.
_TERM_FREEDOM = 4
_MOST_SPREADS = 8  # which keeps the line search from overflowing
_SYSTEM_SHARE = 0.5  # of a framework's spread, by which its clusters and versions differ


class Case(NamedTuple):
    row: Measurement
    question: Question
    step: RankStep
    plan: Plan
    alone: Plan  # of one replica on one GPU


@dataclass(frozen=True)
class Cases:
    """Measured runs with the network's times for them, which all the fits on one network can share."""

    cases: list[Case]

    def __len__(self) -> int:
        return len(self.cases)

    def take(self, positions: Iterable[int]) -> "Cases":
        return Cases([self.cases[position] for position in positions])


def schedule_cases(predictor: Predictor, corpus: Corpus, indices: Iterable[int] | None = None) -> Cases:
    """For the rows at `indices`, or for all of them."""
    chosen = corpus if indices is None else corpus.take(indices)
    questions = chosen.questions
    asked = questions + [each.on_one_gpu() for each in questions]
    steps = rank_steps(predictor.ensemble, asked, [True] * len(asked))
    plans = list(map(plan_of, steps))
    return Cases(list(map(Case, chosen.rows, questions, steps, plans, plans[len(questions) :])))


def with_schedule(predictor: Predictor, cases: Cases) -> Predictor:
    """The predictor with its schedule, and the intervals of language models, fitted to the timed ones of `cases`."""
    timed = [case for case in cases.cases if case.row.latency_ms is not None]
    if not timed:
        return predictor
    sample = _balanced(timed, predictor.config.seed)
    measured: dict[str, int] = defaultdict(int)
    styles = defaultdict(set)
    for row, *_ in timed:
        styles[row.device.name].add(style(row.workload))
        name = combination(row.device, row.workload)
        measured[name] = max(measured[name], row.workload.gpus)
    schedule = replace(fit_schedule(predictor, sample, _ITERATIONS), measured=dict(sorted(measured.items())))
    parameters = max(predictor.scope.max_parameters, *(case.question.encoded.parameters for case in timed))
    shortest_ms, longest_ms = predictor.scope.latency_range_ms
    longest_ms = max(longest_ms, *(case.row.latency_ms or 0 for case in timed))
    scope = replace(
        predictor.scope,
        max_parameters=parameters,
        latency_range_ms=[shortest_ms, longest_ms],
        language_runs={name: sorted(own) for name, own in sorted(styles.items())},
    )
    return _with_intervals(replace(predictor, schedule=schedule, scope=scope), sample)


def answer_cases(predictor: Predictor, cases: Cases) -> Answers:
    """What `answer_rows` gives for the same rows. No measured time is read."""
    return Answers.of(_timed(predictor, cases.cases))


def fit_schedule(predictor: Predictor, cases: Sequence[Case], iterations: int) -> Schedule:
    """The most probable constants, where each source departs from the typical ones, and each system from its source."""
    origins = [term_keys(case.row.source, case.row.system) for case in cases]
    keys = sorted({key for own in origins for key in own})
    shares = dict.fromkeys(keys, _SYSTEM_SHARE) | {source: 1.0 for source, _ in origins}
    prior, spread, framework_spread = torch.tensor(list(CONSTANTS.values())).T
    # In units of their priors' spreads. The first row holds the typical constants.
    spreads = torch.stack([spread, *(shares[key] * framework_spread for key in keys)])
    applies = torch.tensor([[1.0, *(key in own for key in keys)] for own in origins])
    weights = torch.zeros_like(spreads)
    # From its prior, a cost of the loop is too small a part of any step for the gradient to find it.
    weights[1:, list(CONSTANTS).index("step_ms")] = 1
    weights.requires_grad_()

    links, plans = link_constants(predictor.scaling), to_tensors(PlanColumns.of([case.plan for case in cases]))
    measured = torch.tensor([case.row.latency_ms for case in cases]).float().log()
    row_weights = torch.tensor(_row_weights(cases)).float()
    system = torch.tensor([keys.index(own) for _, own in origins])
    log_scales = torch.full((len(keys),), math.log(_FIRST_ERROR_SCALE), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, log_scales], max_iter=iterations, history_size=30, line_search_fn="strong_wolfe"
    )

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        values = (prior.log() + applies @ (weights.clamp(-_MOST_SPREADS, _MOST_SPREADS) * spreads)).exp().T
        errors = timeline(links, dict(zip(CONSTANTS, values, strict=True)), plans, tensors).latency_ms.log() - measured
        scale = _LEAST_ERROR_SCALE + log_scales.exp()[system]
        total = row_weights @ (_student(errors / scale, _ERROR_FREEDOM) + scale.log())
        total = total + weights[0].square().sum() / 2 + _student(weights[1:], _TERM_FREEDOM).sum()
        total.backward()
        return total

    optimizer.step(loss)
    factors = (weights.detach().clamp(-_MOST_SPREADS, _MOST_SPREADS) * spreads).exp()
    factors[0] *= prior
    typical, *terms = (
        {name: float(f"{value:.5g}") for name, value in zip(CONSTANTS, row, strict=True)} for row in factors.tolist()
    )
    return Schedule(constants=typical, terms=dict(zip(keys, terms, strict=True)))


def _student(deviations: torch.Tensor, freedom: float) -> torch.Tensor:
    """The negative logarithm of the density of Student's t, but for a constant."""
    return (freedom + 1) / 2 * torch.log1p(deviations**2 / freedom)


def _balanced(cases: Sequence[Case], seed: int) -> list[Case]:
    by_source = defaultdict(list)
    for case in cases:
        by_source[subset_of(case.row)].append(case)
    sampler = random.Random(seed)
    return [case for own in by_source.values() for case in sampler.sample(own, min(len(own), _ROWS_PER_SOURCE))]


def _row_weights(cases: Sequence[Case]) -> np.ndarray:
    counts = Counter(subset_of(case.row) for case in cases)
    return np.array([1 / (1 + counts[subset_of(case.row)] / _EFFECTIVE_ROWS) for case in cases])


def _timed(predictor: Predictor, cases: Sequence[Case]) -> list[TimedStep]:
    if not cases:
        return []
    plans, origins = [case.plan for case in cases], [(case.step.source, case.step.system) for case in cases]
    wholes = scheduled_steps(predictor.scaling, predictor.schedule, plans + [c.alone for c in cases], origins * 2)
    return [
        finished_step(predictor, case.question, case.step, replace(whole, single_gpu_ms=alone.latency_ms))
        for case, whole, alone in zip(cases, wholes, wholes[len(cases) :], strict=False)
    ]


def _with_intervals(predictor: Predictor, cases: Sequence[Case]) -> Predictor:
    """Each row counts once as it was fitted, and once as a user's would: from a fit that has not seen its source."""
    scored = [case for case in cases if subset_of(case.row) not in EXTRA_SUBSETS]
    steps, asked = _timed(predictor, scored), list(scored)
    sources = sorted({case.row.source for case in cases})
    for source in sources if len(sources) > 1 else ():
        others = fit_schedule(predictor, [case for case in cases if case.row.source != source], _INTERVAL_ITERATIONS)
        stranger = replace(predictor, schedule=replace(others, measured=predictor.schedule.measured))
        asked += (own := [case for case in scored if case.row.source == source])
        steps += _timed(stranger, own)
    errors = np.log([step.whole.latency_ms / case.row.latency_ms for step, case in zip(steps, asked, strict=True)])  # type: ignore[operator]
    uncertainty = [step.uncertainty for step in steps]
    intervals = fit_intervals(predictor.intervals, uncertainty, errors, _row_weights(asked), DIVIDED)
    return replace(predictor, intervals=intervals)
