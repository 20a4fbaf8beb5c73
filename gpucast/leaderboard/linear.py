"""The baselines that are linear in a few sums: a FLOPs fit, the roofline, and a ConvMeter-style model.

Their authors fit one set of coefficients per device and set-up. Each term here is divided by the device's nominal
rate, which changes nothing in such a fit, and lets a set-up without rows take the coefficients of a wider group.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from gpucast.leaderboard.features import Predict, balanced_weights, best_on

Terms = Callable[[pd.DataFrame], np.ndarray]

# Ever narrower groups. Each is drawn towards the one around it, as if by a few rows.
_LEVELS = (("is_cpu", "mode"), ("precision", "compile"), ("gpu",), ("source", "system", "channels_last"))
_PRIOR_ROWS = (1.0, 0.1, 10.0)
_REWEIGHTINGS = 5
_LEAST_ERROR = 0.02


def roofline(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    """Each kernel at its compute or memory roof, whichever is slower. Nothing is fitted."""
    return lambda test: test["roofline_ms"]


def scaled_roofline(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    return _fit(lambda rows: rows[["roofline_ms"]].to_numpy(), train, validation)


def flops_fit(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    return _fit(lambda rows: np.column_stack([rows["compute_ms"], np.ones(len(rows))]), train, validation)


def convmeter(train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    """After Beringer et al. (ICPP 2024). Forward and backward have the same terms, so a step's fit holds their sum."""

    def terms(rows: pd.DataFrame) -> np.ndarray:
        bytes_per_ms = rows["memory_gbps"] * 1e6
        updates = (rows["mode"] == "train") & (rows["optimizer"] != "none")
        passes = [rows["layer_input_bytes"] / bytes_per_ms, rows["layer_output_bytes"] / bytes_per_ms]
        update = [updates * rows["layers"], updates * rows["parameters"] / bytes_per_ms]
        return np.column_stack([rows["layer_compute_ms"], *passes, *update, np.ones(len(rows))])

    return _fit(terms, train, validation)


def _fit(terms: Terms, train: pd.DataFrame, validation: pd.DataFrame) -> Predict:
    train = train[~train["is_operator"]]
    shares = terms(train) / train["latency_ms"].to_numpy()[:, None]
    weights = balanced_weights(train)
    members = {(): np.arange(len(train))}
    for depth in range(len(_LEVELS)):
        members |= _groups(train, depth + 1)
    lengths = np.cumsum([0, *map(len, _LEVELS)]).tolist()

    @cache
    def coefficients(group: tuple, prior_rows: float) -> np.ndarray:
        if not group:
            return _least_relative_error(shares, weights, np.zeros(shares.shape[1]), 0.0)
        wider = coefficients(group[: lengths[lengths.index(len(group)) - 1]], prior_rows)
        if group not in members:
            return wider
        return _least_relative_error(shares[members[group]], weights[members[group]], wider, prior_rows)

    def predict(prior_rows: float, test: pd.DataFrame) -> np.ndarray:
        values, step_ms = terms(test), np.empty(len(test))
        for group, rows in _groups(test, len(_LEVELS)).items():
            step_ms[rows] = values[rows] @ coefficients(group, prior_rows)
        return step_ms

    return best_on(validation, [partial(predict, prior_rows) for prior_rows in _PRIOR_ROWS])


def _groups(rows: pd.DataFrame, depth: int) -> dict[tuple, np.ndarray]:
    return rows.groupby([name for level in _LEVELS[:depth] for name in level]).indices


def _least_relative_error(shares: np.ndarray, weights: np.ndarray, prior: np.ndarray, prior_rows: float) -> np.ndarray:
    """Non-negative c that minimises the mean of |shares @ c - 1|, by reweighted least squares."""
    scale = shares.mean(0) + 1e-30
    scaled, pull = shares / scale, np.sqrt(prior_rows + 1e-9)
    factors = np.ones(len(shares))
    for _ in range(_REWEIGHTINGS):
        roots = np.sqrt(weights * factors / (weights * factors).mean())
        system = np.vstack([scaled * roots[:, None], pull * np.eye(len(scale))])
        fitted = nnls(system, np.concatenate([roots, pull * prior * scale]), maxiter=1000)[0]
        factors = 1 / np.maximum(np.abs(scaled @ fitted - 1), _LEAST_ERROR)
    return fitted / scale
