import json
import tomllib
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucast import GpucastError
from gpucast.hardware.catalogue import device_from_spec, find_device, list_devices
from gpucast.hardware.spec import spec_text

FIRST_VERSION = Path(__file__).parents[1] / "compat" / "device-spec-v1.toml"
SHORT = {"fp32_tflops": 82.6, "fp16_tflops": 165.2, "memory_gb": 24, "memory_gbps": 1008}


@pytest.fixture
def read(tmp_path):
    def read_json(spec):
        (tmp_path / "mine.json").write_text(json.dumps(spec))
        return find_device(str(tmp_path / "mine.json"))

    return read_json


def test_every_device_survives_a_spec_file(tmp_path):
    odd = replace(list_devices()[0], name='A "new" \\ \U0001f680 card\x7f\x9b\u202e')
    for device in (*list_devices(), odd):
        (tmp_path / "spec.toml").write_text(spec_text(device), encoding="utf-8")
        assert find_device(tmp_path / "spec.toml") == device
    assert spec_text(odd).replace("\n", "").isprintable()


def test_the_first_version_still_opens():
    device = find_device(FIRST_VERSION)
    assert (device.name, device.sm_count, device.fp16_tflops, device.nvlink_bridge) == ("Example", 100, 256, True)
    assert (device.fp8_tflops, device.fp4_tflops, device.achieved_bf16_tflops) == (512, 0, 0)


def test_a_catalogue_name_with_other_figures_is_another_device(read):
    h100 = asdict(find_device("H100"))
    slower, cooler = read(h100 | {"memory_gbps": 1000}), read(h100 | {"tdp_w": 400})
    assert len({slower.name, cooler.name, "H100-SXM"}) == 3
    assert (slower.given_name, slower.memory_gbps, slower.achieved_bf16_tflops) == ("H100-SXM", 1000, 0)
    assert read(asdict(slower)) == slower
    assert slower.name == "H100-SXM (edited dc39)"  # checkpoints store it


def test_a_catalogue_name_with_the_same_figures_is_that_device(read):
    h100 = find_device("H100")
    first_keys = tomllib.loads(FIRST_VERSION.read_text())
    assert read({key: value for key, value in asdict(h100).items() if key in first_keys} | {"source": "me"}) == h100
    measured = read(asdict(h100) | {"achieved_bf16_tflops": 700, "achieved_source": "me"})
    assert measured == replace(h100, achieved_bf16_tflops=700, achieved_source="me")


def test_derived_figures_come_near_the_real_card(read):
    device, real = read(SHORT | {"Compute Capability": 8.9, "boost_mhz": 2520}), find_device("RTX 4090")
    assert (device.name, device.architecture, device.sm_count) == ("mine", "Ada", real.sm_count)
    assert (device.tf32_tflops, device.bf16_tflops) == (real.tf32_tflops, real.bf16_tflops)
    assert device.l2_mb == pytest.approx(real.l2_mb, rel=0.2)
    assert device.tdp_w == pytest.approx(real.tdp_w, rel=0.2)


@pytest.mark.parametrize("older", [{"architecture": "volta"}, {"bf16_tflops": 0}, {"fp16_tflops": 0}])
def test_an_older_gpu_gets_no_newer_paths(read, older):
    device = read(SHORT | older)
    assert device.tf32_tflops == device.bf16_tflops == 0


def test_the_usable_memory_can_be_given(read):
    assert read(SHORT | {"name": None, "usable_memory_share": 0.5}).usable_memory_bytes == 12 * 2**30


def test_a_cpu_needs_three_figures(read):
    device = read({"vendor": "cpu", "fp32_tflops": 0.8, "memory_gb": 16, "memory_gbps": 50})
    assert device.is_cpu
    assert (device.fp16_tflops, device.sm_count) == (0, 8)


@given(st.floats(0.001, 5000), st.just(0) | st.floats(0.001, 100_000), st.sampled_from(["NVIDIA", "AMD", "CPU"]))
def test_derived_figures_are_valid_figures(fp32_tflops, fp16_tflops, vendor):
    spec = SHORT | {"name": "x", "vendor": vendor, "fp32_tflops": fp32_tflops, "fp16_tflops": fp16_tflops}
    device = device_from_spec(spec, "spec")
    assert device_from_spec({key: getattr(device, key) for key in device.__slots__}, "spec") == device


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"memory_gbps": None}, "memory_gbps is missing"),
        ({"fp16_tflops": None}, "fp16_tflops is missing"),
        ({"memory_gb": -24}, "memory_gb must be a number from 0.1 to 100,000 GB, not -24"),
        ({"fp32_tflops": 0}, "fp32_tflops must be a number from"),
        ({"fp32_tflops": float("nan")}, "fp32_tflops must be a number from"),
        ({"fp32_tflops": 82_600}, "to 5,000 TFLOP/s"),
        ({"boost_mhz": 2.52}, "from 100 to 20,000 MHz"),
        ({"fp16_tflops": 1e-300}, "fp16_tflops must be a number from 0.001"),
        ({"nvlink_gbps": 1e-300}, "nvlink_gbps must be a number from"),
        ({"memory_gbps": 10**400}, "memory_gbps must be"),
        ({"name": ["a"]}, "name must be text"),
        ({"name": " "}, "name is empty"),
        ({"aliases": "a"}, "aliases must be a list"),
        ({"nvlink_bridge": 7}, "nvlink_bridge must be true or false"),
        ({"memory_gb": "24 GB"}, "must be a number from"),
        ({"memory_gb": True}, "must be a number from"),
        ({"sm_count": 1.5}, "whole number"),
        ({"memory_gpbs": 1}, "Did you mean memory_gbps"),
        ({"Memory_GB": 1}, "given twice"),
        ({"vendor": "Acme"}, "vendor must be"),
        ({"compute_capability": "sm_89"}, "must read like"),
        ({"version": 2}, "Upgrade gpucast"),
    ],
)
def test_a_bad_figure_is_named(read, change, message):
    with pytest.raises(GpucastError, match=f"mine.json.*{message}"):
        read(SHORT | change)
