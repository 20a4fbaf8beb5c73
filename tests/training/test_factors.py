import math

import numpy as np
import pytest
import torch

from gpucast.factors import Factor, Factors
from gpucast.training.factors import fit, student
from gpucast.weights import Weight, layer

TABLE = {
    "cost": Factor(2, 0.5, {"source": 0.3, "calibration": 0.4}),
    "idle": Factor(5, 1, priors={"family/eager": 7}),
}


def normal_errors(measured, spread=0.1):
    return lambda values: student((values["cost"].log() - torch.tensor(measured).log()) / spread).sum()


def test_a_value_is_its_prior_times_the_terms_of_its_origins():
    factors = Factors(TABLE, {"typical": {"cost": math.log(1.5)}, "source/a": {"cost": math.log(2)}})
    values = factors.values([(), ("source/a",), ("source/unknown", "family/eager")])
    assert values["cost"] == pytest.approx([3, 6, 3])
    assert values["idle"] == pytest.approx([5, 5, 7])
    assert factors.value_of("source/a") == pytest.approx({"cost": 6, "idle": 5})


def test_values_that_are_set_for_one_origin_leave_the_others():
    factors = Factors(TABLE).with_values({"cost": 3}, "typical").with_values({"idle": 1}, "family/eager", "source/a")
    assert factors.value_of("family/eager", "source/a") == pytest.approx({"cost": 3, "idle": 1})
    assert factors.value_of("family/eager") == pytest.approx({"cost": 3, "idle": 7})


@pytest.mark.parametrize("term", [{"later": 0.1}, {"cost": math.nan}, {"cost": 1e9}])
def test_a_term_that_cannot_be_used_is_refused(term):
    with pytest.raises(ValueError, match="cannot use"):
        Factors(TABLE, {"typical": term})


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_is_the_posterior_mean_of_a_linear_model(seed):
    random = np.random.default_rng(seed)
    sources, measured = random.integers(3, size=20), random.lognormal(1, 0.5, 20)
    design = np.column_stack([np.ones(20), np.eye(3)[sources]])
    precision = design.T @ design / 0.1**2 + np.diag(np.array([0.5, 0.3, 0.3, 0.3]) ** -2)
    expected = np.linalg.solve(precision, design.T @ np.log(measured / 2) / 0.1**2)
    fitted = fit(Factors(TABLE), [(f"source/{each}",) for each in sources], normal_errors(measured)).factors
    found = [fitted.terms[name]["cost"] for name in ("typical", "source/0", "source/1", "source/2")]
    assert found == pytest.approx(expected, abs=1e-3)
    assert fitted.value_of()["idle"] == pytest.approx(5)


def test_a_calibration_moves_only_its_own_questions():
    before = Factors(TABLE, {"typical": {"cost": 0.2}})
    own = ("calibration/L4",)
    after = fit(before, [own] * 50, normal_errors([6.0] * 50), free=own).factors
    assert after.value_of(*own)["cost"] == pytest.approx(6, rel=0.01)
    assert after.value_of("calibration/T4") == before.value_of()


def test_heavy_tails_keep_one_sources_fault_from_the_typical_value():
    origins = [(f"source/{each}",) for each in range(4) for _ in range(10)]
    loss = normal_errors([2.0] * 30 + [60.0] * 10)
    normal, heavy = (fit(Factors(TABLE), origins, loss, freedom=each).factors.value_of() for each in (math.inf, 4))
    assert normal["cost"] > 4
    assert heavy["cost"] == pytest.approx(2, rel=0.15)


def test_a_dense_layer_is_fitted_beside_the_factors():
    inputs = torch.randn(100, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    measured = 3 * (inputs @ torch.tensor([0.5, -0.25], dtype=torch.float64)).exp()

    def loss(values):
        errors = values["cost"].log() + inputs @ values["context.weight"][0] - measured.log()
        return student(errors / 0.01).sum() + (values["unbound"] - 40).square().sum()

    layout = layer("context", 2, 1, bias=False) | {"unbound": Weight((1,), spread=math.inf)}
    factors, weights = fit(Factors(TABLE), [()] * 100, loss, layout=layout)
    assert factors.value_of()["cost"] == pytest.approx(3, rel=1e-3)
    assert weights["context.weight"][0] == pytest.approx([0.5, -0.25], abs=1e-3)
    assert weights["unbound"] == pytest.approx([40], abs=1e-2)
