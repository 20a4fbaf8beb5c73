from types import SimpleNamespace

import pynvml
import pytest
import torch

from gpucast.profiling import energy


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs of 100 and 300 W, on a clock that only a step moves."""
    now = SimpleNamespace(seconds=5.0, steps=0)
    watts = {"GPU-a": 100, "GPU-b": 300}

    def run(step):
        now.seconds, now.steps = now.seconds + 0.3, now.steps + 1

    monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="ab"[device.index]))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", watts.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda own_w: 1000 * own_w * now.seconds)
    now.clock = SimpleNamespace(run=run)
    return now


@pytest.mark.parametrize(("indices", "expected_w"), [([1], 300), ([0, 1], 200)])
def test_the_power_is_the_mean_of_the_devices_own_counters(machine, indices, expected_w):
    devices = [torch.device("cuda", index) for index in indices]
    assert energy.mean_power_w(None, machine.clock, devices, 300) == pytest.approx(expected_w)


def test_a_gpu_without_a_counter_has_no_power_and_still_keeps_step_with_other_ranks(machine, monkeypatch):
    def refuse(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", refuse)
    assert energy.mean_power_w(None, machine.clock, [torch.device("cuda", 0)], 300) is None
    assert machine.steps == 7
