"""Scores of predictions against measurements. Errors and shares are in percent; no rows give NaN."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray


def percentage_errors(predicted: ArrayLike, measured: ArrayLike) -> NDArray[np.float64]:
    """|predicted - measured| / measured, for each row."""
    predicted, measured = np.asarray(predicted, dtype=float), np.asarray(measured, dtype=float)
    if predicted.shape != measured.shape:
        raise ValueError(f"Predictions of shape {predicted.shape} cannot be scored against {measured.shape}.")
    return 100 * np.abs(predicted - measured) / measured


def mape(predicted: ArrayLike, measured: ArrayLike) -> float:
    return _mean(percentage_errors(predicted, measured))


def median_ape(predicted: ArrayLike, measured: ArrayLike) -> float:
    errors = percentage_errors(predicted, measured)
    return float(np.median(errors)) if errors.size else math.nan


def within_10(predicted: ArrayLike, measured: ArrayLike) -> float:
    """The share of rows whose error is at most 10%."""
    return 100 * _mean(percentage_errors(predicted, measured) <= 10)


def kendall_tau(predicted: ArrayLike, measured: ArrayLike) -> float:
    """Rank correlation (tau-b), from -1 to 1; NaN where there is no order to compare."""
    from scipy.stats import kendalltau

    return float(kendalltau(predicted, measured).statistic) if np.size(measured) > 1 else math.nan


def coverage(low: ArrayLike, high: ArrayLike, measured: ArrayLike) -> float:
    """The share of measurements inside their interval."""
    return 100 * _mean(np.less_equal(low, measured) & np.less_equal(measured, high))


def _mean(values: NDArray) -> float:
    return float(values.mean()) if values.size else math.nan
