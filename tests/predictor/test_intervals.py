import numpy as np
import pytest

from gpucast.factors import Factors
from gpucast.gnn.setting import Setting
from gpucast.hardware.catalogue import find_device
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.predictor.intervals import STEP, WEIGHTS, Reasons, Uncertainty, agreeing_with_parts, origins_of, ranges
from gpucast.training.intervals import fit_intervals
from gpucast.workload import Workload

ORIGINS = origins_of(STEP)
PLAIN, UNMEASURED = (Uncertainty(Reasons(unmeasured_device=each)) for each in (0, 1))


def log_ends(intervals, uncertainties):
    return np.log(ranges(intervals, np.ones(len(uncertainties)), uncertainties))


def test_the_fit_finds_the_90_percent_points_of_two_known_spreads():
    random = np.random.default_rng(0)
    errors = np.concatenate([random.normal(0, 0.05, 3000), random.normal(0, 0.2, 3000)])
    fitted = fit_intervals(Factors(WEIGHTS), [PLAIN] * 3000 + [UNMEASURED] * 3000, errors, np.ones(6000), ORIGINS)
    # The priors pull each a little their way.
    assert log_ends(fitted, [PLAIN, UNMEASURED])[:, 1] == pytest.approx([1.645 * 0.05, 1.645 * 0.2], rel=0.15)


def test_a_fit_leaves_other_reasons_and_other_outputs_alone():
    fitted = fit_intervals(Factors(WEIGHTS), [PLAIN] * 100, np.linspace(-0.01, 0.01, 100), np.ones(100), ORIGINS)
    assert fitted.value_of(*ORIGINS)["always"] < WEIGHTS["always"].prior / 2
    assert fitted.value_of(*ORIGINS)["unmeasured_device"] == pytest.approx(WEIGHTS["unmeasured_device"].prior)
    assert fitted.value_of(*origins_of("token_ms")) == Factors(WEIGHTS).value_of(*origins_of("token_ms"))


def test_a_split_model_on_an_unknown_cluster_may_be_much_slower_but_not_much_quicker():
    predictor, device = load_checkpoint(), find_device("h100")
    settings = [Setting(device, Workload(mode="train", gpus=gpus, tensor_parallel=8)) for gpus in (8, 16)]
    uncertainties = [predictor.uncertainty(each, host_share=0, communication_share=0.25) for each in settings]
    (low, high), (cluster_low, cluster_high) = log_ends(predictor.intervals, uncertainties)
    assert (-low, -cluster_low) == pytest.approx((high, high))
    assert cluster_high > 1.2 * high


def test_a_whole_agrees_with_any_parts_and_stays_where_it_already_does():
    random = np.random.default_rng(0)
    first, second = random.lognormal(0, 2, (2, 500, 1))
    values = first + second, first, second
    whole, *parts = (each * np.exp(random.uniform(0, 1, (500, 1)) * [-1, 1]) for each in values)
    low, high = (agreed := agreeing_with_parts(whole, *parts)).T
    for one, other in (parts, parts[::-1]):
        assert (one[:, 1] + other[:, 0] <= high).all()
        assert (one[:, 0] + other[:, 1] >= low).all()
    assert (sum(parts)[:, 0] <= low).all()
    assert (high <= sum(parts)[:, 1]).all()
    assert ((low <= values[0][:, 0]) & (values[0][:, 0] <= high)).all()
    assert (agreeing_with_parts(agreed, *parts) == agreed).all()
    assert (agreed == whole).all(1).any()
