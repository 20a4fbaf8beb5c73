import math
from pathlib import Path

import numpy as np
import pytest

import gpucast
from gpucast.dataset.rows import from_row, to_row
from gpucast.predictor.checkpoint import load_checkpoint
from gpucast.workload import Workload

ROW = {"model": "resnet18", "gpu": "T4", "latency_ms": 3.0}


@pytest.mark.parametrize(
    ("host", "speed", "given"),
    [("typical", 1, False), (1, 1, True), ("Fast", 2, True), ("slow", 0.5, True), (np.float32(1.5), 1.5, True)],
)
def test_a_host_is_a_name_or_a_factor(host, speed, given):
    workload = Workload(host=host)
    assert (workload.host_speed, workload.host_is_given) == (speed, given)


@pytest.mark.parametrize("host", [0, -1, 1e-300, 101, math.inf, math.nan, True, None, "", "node7", "1,5", [2]])
def test_any_other_host_is_refused(host):
    with pytest.raises(gpucast.GpucastError, match="host must be typical, fast, slow or a factor"):
        Workload(host=host)


def test_a_row_keeps_its_host_and_one_without_is_typical():
    assert not from_row(ROW).workload.host_is_given
    measured = from_row(ROW | {"host": 1.5})
    assert measured.workload == Workload(host="1.50") == from_row(to_row(measured)).workload


def test_a_known_host_narrows_the_interval():
    assumed, known = (gpucast.predict("resnet18", gpu="H100", host=host) for host in ("typical", 1))
    assert known.latency_ms == pytest.approx(assumed.latency_ms, rel=1e-3)
    assert assumed.latency_range_ms[0] < known.latency_range_ms[0] < known.latency_range_ms[1]
    assert known.latency_range_ms[1] < assumed.latency_range_ms[1]


def test_the_host_is_warned_of_exactly_where_it_is_the_limit():
    table = gpucast.sweep("resnet18", gpu="H100", batch=[1, 512], host=["typical", 1.25])
    assert list(table["limit"] == "launch") == list(table["batch"] == 1)
    for row in table.itertuples():
        found = [warning for warning in row.warnings if "`host`" in warning]
        assert len(found) == (row.limit == "launch")
        assert all(("hosts differ" if row.host == "typical" else "1.25 times") in warning for warning in found)


def test_the_warning_knows_a_calibrated_host():
    folder = Path(__file__).parents[1] / "compat" / "calibrated-v1"
    [gpu] = load_checkpoint(folder).calibrations
    prediction = gpucast.predict("resnet18", gpu=gpu, size=32, checkpoint=folder)
    assert prediction.limit == "launch"
    assert "the host that was calibrated" in prediction.warnings[-1]
