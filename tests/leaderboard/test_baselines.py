from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from toy_measurements import BATCH, GPUS, WIDTHS, forward_flops, toy_corpus, toy_kernel, toy_row

from gpucast.leaderboard import linear
from gpucast.leaderboard.features import GROUPS, feature_table, weighted
from gpucast.leaderboard.habitat import habitat
from gpucast.leaderboard.methods import find_methods, table_fit
from gpucast.leaderboard.trees import trees
from gpucast.metrics import mape
from gpucast.models.build import build_graph
from gpucast.training.corpus import build_corpus
from gpucast.workload import Timing


@pytest.fixture(scope="module")
def table():
    return feature_table(toy_corpus()).query("gpus == 1")


def answer(fit, train, test, validation=None):
    predict = fit(train, train[:0] if validation is None else validation)
    found = predict(test.drop(columns="latency_ms"))
    return np.asarray(found["latency_ms"] if isinstance(found, pd.DataFrame) else found)


def test_sums_agree_with_a_walk_over_the_graph():
    rows = [toy_row(3, "T4"), toy_row(1, "H100"), toy_row(3, "H100")]
    for row, (_, sums) in zip(rows, feature_table(build_corpus(rows)).iterrows(), strict=True):
        graph = build_graph(row.recipe, row.workload)
        kernels = [graph.kernels[node.kernel] for node in graph.nodes]
        compute_s = np.array([kernel.flops.at(BATCH) for kernel in kernels]) / (row.device.fp32_tflops * 1e12)
        moved = np.array([kernel.read_bytes.at(BATCH) + kernel.written_bytes.at(BATCH) for kernel in kernels])
        roofline_ms = 1000 * np.maximum(compute_s, moved / (row.device.memory_gbps * 1e9)).sum()
        assert sums["roofline_ms"] == pytest.approx(roofline_ms, rel=1e-5)
        assert sum(sums[f"{group}_ms"] for group in GROUPS) == pytest.approx(roofline_ms, rel=1e-5)
        assert (sums["layers"], sums["bytes"]) == (2, pytest.approx(moved.sum()))


@pytest.mark.parametrize(
    ("gpu", "precision", "quantise", "rate"),
    [
        ("H100", "bf16", "plain", "bf16_tflops"),
        ("H100", "tf32", "plain", "tf32_tflops"),
        ("H100", "fp32-strict", "plain", "fp32_tflops"),
        ("T4", "tf32", "plain", "fp32_tflops"),
        ("A100", "bf16", "fp8", "fp16_tflops"),
    ],
)
def test_a_matmul_has_the_roof_of_its_dtype_at_the_clock_that_it_ran(gpu, precision, quantise, rate):
    row = replace(toy_kernel(gpu, precision=precision, quantise=quantise), latency_ms=50.0)
    locked = replace(row, timing=Timing(locked_mhz=row.device.boost_mhz / 2))
    compute_ms = 2 * 4096**3 / getattr(row.device, rate) / 1e9
    assert list(feature_table(build_corpus([row, locked]))["matmul_ms"]) == pytest.approx([compute_ms, 2 * compute_ms])


def test_flops_count_forward_and_backward(table):
    # The first layer needs no gradient for its input, so five products of the six are left.
    assert table["flops"].iloc[0] == 2.5 * forward_flops(WIDTHS[0])


@pytest.mark.parametrize(
    ("fit", "law"),
    [
        (linear.flops_fit, lambda rows: 2 + 3 * rows["compute_ms"]),
        (linear.scaled_roofline, lambda rows: 1.7 * rows["roofline_ms"]),
        (linear.convmeter, lambda rows: 1 + 4 * rows["layer_compute_ms"] + rows["layer_output_bytes"] / 3e7),
    ],
)
def test_a_linear_baseline_recovers_its_own_law_on_each_device(table, fit, law):
    rows = table.assign(latency_ms=law(table) * table["gpu"].map(dict(zip(GPUS, [1, 1.3, 2, 0.8], strict=True))))
    test, validation = rows[rows["family"] == "kin5"], rows[rows["family"] == "kin8"]
    train = rows.drop([*test.index, *validation.index])
    assert mape(answer(fit, train, test, validation), test["latency_ms"]) < 2


def test_a_linear_baseline_meets_an_unseen_gpu_through_its_spec_sheet(table):
    seen = table["gpu"] != "T4"
    assert mape(answer(linear.flops_fit, table[seen], table[~seen]), table["latency_ms"][~seen]) < 0.1


def test_an_outlier_does_not_drag_a_fit(table):
    rows = table.assign(latency_ms=2 * table["roofline_ms"])
    wrong = rows[:1].assign(latency_ms=rows["latency_ms"].iloc[0] / 4)
    assert mape(answer(linear.scaled_roofline, pd.concat([rows, wrong]), rows), rows["latency_ms"]) < 2


def test_habitat_scales_another_gpus_time_and_declines_a_step_that_none_ran(table):
    rows = table.assign(latency_ms=table["roofline_ms"] * table["parameters"] ** 0.1)
    test, validation = rows[rows["gpu"] == GPUS[0]], rows[rows["gpu"] == GPUS[1]]
    train = rows[rows["gpu"].isin(GPUS[2:]) & (rows["family"] != "kin4")]
    expected = test["latency_ms"].where(test["family"] != "kin4")
    np.testing.assert_allclose(answer(habitat, train, test, validation), expected)
    assert np.isnan(answer(habitat, test, test)).all()


def test_trees_learn_what_no_single_factor_can(table):
    rows = table.assign(latency_ms=table["roofline_ms"] * np.where(table["parameters"] > 2e7, 1.5, 4))
    test = rows[rows["family"].isin(["kin3", "kin8"])]
    train = rows.drop(test.index)
    errors = [mape(answer(fit, train, test), test["latency_ms"]) for fit in (trees, linear.scaled_roofline)]
    assert errors[0] < 5 < 25 < errors[1]


def test_dippm_learns_an_unseen_width(table):
    dippm, table = table_fit(*find_methods(["dippm"])), weighted(table)
    test, validation = table[table["family"] == "kin5"], table[table["family"] == "kin8"]
    train = table.drop([*test.index, *validation.index])
    assert mape(answer(dippm, train, test, validation), test["latency_ms"]) < 10
