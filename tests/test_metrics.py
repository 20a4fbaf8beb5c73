import math

import pytest

from gpucast import metrics

PREDICTED = [105, 40, 30, 10]
MEASURED = [100, 50, 20, 10]  # errors of 5, 20, 50 and 0%


def test_errors_are_relative_to_the_measurement():
    assert metrics.mape(PREDICTED, MEASURED) == pytest.approx(18.75)
    assert metrics.median_ape(PREDICTED, MEASURED) == pytest.approx(12.5)
    assert metrics.within_10(PREDICTED, MEASURED) == 50


def test_kendall_tau_counts_swapped_pairs():
    assert metrics.kendall_tau([1, 2, 4, 3], [1, 2, 3, 4]) == pytest.approx((5 - 1) / 6)


def test_coverage_includes_the_ends():
    assert metrics.coverage([1, 1, 1, 1], [2, 2, 2, 2], [1, 2, 3, 0.5]) == 50


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("score", [metrics.mape, metrics.median_ape, metrics.within_10, metrics.kendall_tau])
def test_no_rows_give_no_score(score):
    assert math.isnan(score([], []))


def test_a_missing_prediction_is_not_passed_over():
    assert math.isnan(metrics.mape([1, math.nan], [1, 1]))
    with pytest.raises(ValueError, match="shape"):
        metrics.mape([[1], [2]], [1, 2])
