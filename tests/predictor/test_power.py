"""Power and energy. The rows that are fitted here follow a formula, and are never reported."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_measurements import toy_corpus

import gpucast
from gpucast.dataset.user_measurements import read_measurements
from gpucast.factors import TYPICAL, Factors
from gpucast.gnn.setting import Setting
from gpucast.hardware.catalogue import find_device, list_devices
from gpucast.predictor.checkpoint import load_checkpoint, save_checkpoint
from gpucast.predictor.power import POWER, Pieces, idle_power_w, origins_of, powers_w
from gpucast.training.corpus import Corpus
from gpucast.training.power import with_power
from gpucast.training.scoring import answer_rows
from gpucast.workload import Workload

GPUS = [device for device in list_devices() if not device.is_cpu]
SHARES = st.floats(0, 1)
STEP = {"gpu": "A100", "batch": 64, "size": 64, "mode": "train"}


def power_w(factors, device, busy, usage):
    setting = Setting(device, Workload())
    return powers_w(factors, [Pieces(setting, np.array([busy]), np.array([usage]), origins_of(setting))]).item()


@given(st.sampled_from(GPUS), SHARES, st.tuples(SHARES, SHARES, SHARES), st.lists(st.floats(-3, 3), min_size=7))
def test_power_lies_between_idle_and_the_limit_whatever_was_learned(device, busy, usage, terms):
    factors = Factors(POWER, {TYPICAL: dict(zip(POWER, terms, strict=False))})
    idle_w, found_w = idle_power_w(factors, Setting(device, Workload())), power_w(factors, device, busy, usage)
    assert 0 < idle_w <= found_w <= device.tdp_w
    assert power_w(factors, device, busy / 2, usage) <= found_w * (1 + 1e-9)


def test_far_below_the_limit_the_costs_add_up():
    # An A100 is its design's large board, of 400 W.
    expected_w = 400 * (0.13 + 0.5 * (0.2 + 0.8 * 0.25 + 0.4 * 0.1))
    assert power_w(Factors(POWER), find_device("A100"), 0.5, (0.25, 0, 0.1)) == pytest.approx(expected_w, rel=1e-5)


def test_a_fit_finds_the_power_of_rows_that_give_only_their_energy():
    corpus = toy_corpus().where(lambda row: row.workload.gpus == 1)
    rows = [replace(row, energy_j=0.6 * row.device.tdp_w * row.latency_ms / 1000) for row in corpus.rows]
    assert rows[0].mean_power_w == pytest.approx(0.6 * rows[0].device.tdp_w)
    predictor = with_power(load_checkpoint(), Corpus(rows, corpus.graphs))
    shares = answer_rows(predictor, corpus).outputs["power_w"] / [row.device.tdp_w for row in rows]
    assert np.median(shares) == pytest.approx(0.6, abs=0.03)


def test_energy_is_power_times_time_on_every_gpu():
    p = gpucast.predict("test_resnet", **STEP, gpus=4, samples=2560)
    assert p.energy_j == pytest.approx(4 * p.power_w * p.latency_ms / 1000)
    assert p.energy_per_sample_j == pytest.approx(p.energy_j / 256)
    assert p.epoch_energy_kwh == pytest.approx(4 * p.power_w / 1000 * p.epoch_s / 3600)
    assert p.power_range_w[0] < p.power_w <= p.power_range_w[1] <= 400
    # It is no surer than the time.
    assert p.energy_range_j[1] / p.energy_j > p.latency_range_ms[1] / p.latency_ms
    assert "for each GPU alone" in str(p)


def test_a_gpu_that_waits_for_its_input_idles():
    busy = gpucast.predict("test_resnet", **STEP)
    starved = gpucast.predict("test_resnet", **STEP, input_rate=busy.samples_per_s / 4)
    idle_w = idle_power_w(load_checkpoint().power, Setting(find_device("A100"), Workload()))
    assert starved.energy_j == pytest.approx(busy.energy_j + 3 * busy.latency_ms / 1000 * idle_w)
    assert starved.energy_j == pytest.approx(starved.power_w * starved.latency_ms / 1000)


@pytest.mark.parametrize("load", [{"batch": 8}, {"concurrency": 8, "replicas": 2}, {"request_rate": 0.5}])
def test_a_tokens_energy_is_the_power_over_the_throughput(load):
    p = gpucast.predict_generation("qwen3-0.6b", gpu="L4", **load)
    assert p.energy_per_token_j == pytest.approx(p.power_w * p.replicas / p.tokens_per_s)
    assert p.energy_per_token_range_j[0] < p.energy_per_token_j < p.energy_per_token_range_j[1]
    assert p.power_range_w[1] <= 72


def test_a_service_that_mostly_idles_draws_less_and_spends_more_on_a_token():
    quiet, busy = (gpucast.predict_generation("qwen3-0.6b", gpu="H100", request_rate=rate) for rate in (0.05, 20))
    assert quiet.power_w < busy.power_w
    assert quiet.energy_per_token_j > 10 * busy.energy_per_token_j


def test_a_table_ranks_by_energy_and_a_cpu_has_none(cli):
    table = gpucast.sweep("test_resnet", gpu=["Core-i9-10940X", "H100", "T4", "L4"], batch=[1, 256], rank="energy")
    assert table["energy_per_sample_j"][:6].is_monotonic_increasing
    assert table["power_w"].isna().tolist() == [False] * 6 + [True] * 2
    assert "J/sample" in cli("sweep", "test_resnet", "--gpu", "t4,l4", "--rank", "energy")[1]


def test_a_checkpoint_that_has_learned_no_energy_gives_none(tmp_path, cli):
    save_checkpoint(replace(load_checkpoint(), power=Factors(POWER)), tmp_path)
    answer = json.loads(cli("predict", "test_resnet", "--gpu", "t4", "--checkpoint", tmp_path, "--json")[1])
    assert [value for name, value in answer.items() if "energy" in name or "power" in name] == [None] * 7
    tokens = gpucast.predict_generation("qwen3-0.6b", gpu="L4", checkpoint=tmp_path)
    assert (tokens.power_w, tokens.energy_per_token_j) == (None, None)
    assert "energy" not in str(tokens)
    with pytest.raises(gpucast.GpucastError, match="learned from measured power"):
        gpucast.sweep("test_resnet", gpu=["T4", "L4"], rank="energy", checkpoint=tmp_path)


@pytest.mark.parametrize("cells", ["68200,", ",4810", ",0.0013"])
def test_a_power_in_another_unit_is_refused(tmp_path, cells):
    (path := tmp_path / "runs.csv").write_text(
        f"model,gpu,batch,latency_ms,power_w,energy_j\nresnet50,T4,64,70.5,{cells}"
    )
    with pytest.raises(gpucast.GpucastError, match=r"line 2: .* W for each GPU, and the T4's limit is 70 W"):
        read_measurements(path)
