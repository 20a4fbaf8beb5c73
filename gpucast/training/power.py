"""Fit the factors of power, and its interval, to measured power. The times are the predictor's own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpucast.dataset.measurement import Measurement
from gpucast.factors import TYPICAL, Factors, kind_of
from gpucast.gnn.setting import Setting
from gpucast.predictor.intervals import POWER_OUTPUT, Reasons, Uncertainty, origins_of
from gpucast.predictor.power import GENERATION_KINDS, POWER, Pieces, mean_power_w, power_columns, powers_w, step_pieces
from gpucast.predictor.predictor import Predictor
from gpucast.training import tensors
from gpucast.training.corpus import Corpus
from gpucast.training.factors import fit, student
from gpucast.training.intervals import fit_intervals
from gpucast.training.scoring import timed_rows

# The rows of one source on one GPU share their errors, so together they count as this many independent ones.
_ROWS_PER_SYSTEM = 30
_ERROR_SCALE = 0.05
_ERROR_FREEDOM = 4
_ITERATIONS = 80
_INTERVAL_ROWS = 200


def with_power(predictor: Predictor, corpus: Corpus) -> Predictor:
    """Return the predictor with the power of the corpus's steps, or without any if none of them measured it."""
    measured = corpus.where(lambda row: bool(row.mean_power_w))
    if not measured.rows:
        return replace(predictor, power=Factors(POWER))
    steps = timed_rows(predictor, measured)
    runs = [
        step_pieces(Setting.of(row), step.single, step.whole) for row, step in zip(measured.rows, steps, strict=True)
    ]
    measured_w = np.array([row.mean_power_w for row in measured.rows], float)
    power = _fitted(Factors(POWER), runs, measured_w, {TYPICAL}.union(*(run.origins for run in runs)))

    # Few GPUs have had their power measured, so each row also counts as it would by a fit without its GPU.
    devices, unseen_w = np.array([row.device.name for row in measured.rows]), np.empty(len(runs))
    for name in set(devices):
        own, others = ([runs[index] for index in np.flatnonzero(part)] for part in (devices == name, devices != name))
        free = {TYPICAL}.union(*(run.origins for run in others))
        unseen_w[devices == name] = powers_w(_fitted(Factors(POWER), others, measured_w[devices != name], free), own)
    errors = np.log(np.concatenate([powers_w(power, runs), unseen_w]) / np.tile(measured_w, 2))
    found = [Uncertainty(Reasons(host_bound=step.uncertainty.reasons.host_bound)) for step in steps] * 2
    weights, free_origins = np.tile(_row_weights(runs), 2), origins_of(POWER_OUTPUT)
    intervals = fit_intervals(predictor.intervals, found, errors, weights, free_origins, POWER_OUTPUT, _INTERVAL_ROWS)
    return replace(predictor, power=power, intervals=intervals)


def with_generation_power(power: Factors, rows: Sequence[Measurement], runs: Sequence[Pieces]) -> Factors:
    """Return the factors with the terms of generation fitted anew to these rows, which all measured their power."""
    power = power.without(lambda name: kind_of(name) in GENERATION_KINDS)
    free = {name for run in runs for name in run.origins if kind_of(name) in GENERATION_KINDS}
    return _fitted(power, runs, np.array([row.mean_power_w for row in rows], float), free)


def _fitted(power: Factors, runs: Sequence[Pieces], measured_w: np.ndarray, free: set[str]) -> Factors:
    if not runs:
        return power
    columns = {name: torch.tensor(values) for name, values in power_columns(runs).items()}
    weights, log_measured = torch.tensor(_row_weights(runs)), torch.tensor(np.log(measured_w))

    def loss(values: dict[str, torch.Tensor]) -> torch.Tensor:
        errors = mean_power_w(values, columns, tensors).log() - log_measured
        return weights @ student(errors / _ERROR_SCALE, _ERROR_FREEDOM)

    return fit(power, [run.origins for run in runs], loss, free=free, iterations=_ITERATIONS).factors


def _row_weights(runs: Sequence[Pieces]) -> np.ndarray:
    sizes = Counter(run.origins for run in runs)
    return np.array([1 / (1 + sizes[run.origins] / _ROWS_PER_SYSTEM) for run in runs])
