import json
import sys
from contextlib import closing

import profiling_models
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from waiting import HANG_S

from gpucast.hardware.catalogue import find_device
from gpucast.profiling import probes, processor, roofs
from gpucast.profiling.target import Inventory, Target
from gpucast.profiling.worker import Workers


def test_roofs_writes_a_spec_and_a_plot_and_a_crawl_takes_the_same_device(cli, tmp_path, monkeypatch, read_rows):
    monkeypatch.setattr(roofs, "PROBE_SECONDS", 0.001)
    monkeypatch.setattr(roofs, "CACHES_PER_BUFFER", 0)
    monkeypatch.setattr(roofs, "LEAST_BUFFER_BYTES", 2**20)
    code, printed, _ = cli("roofs", "--device", "cpu", "--threads", 1, "--out", tmp_path / "cpu.toml", "--json")
    assert code == 0
    found = json.loads(printed)["roofs"]
    assert [roof["scope"] for roof in found] == ["one thread", "one socket", "all sockets"]
    assert {(kernel["name"], kernel["layout"]) for kernel in found[0]["kernels"]} >= {
        (name, layout)
        for name in ("convolution", "linear", "pooling", "GELU", "layer norm")
        for layout in ("nchw", "nhwc")
    }
    for kernel in found[0]["kernels"]:
        roof_tflops = min(found[0]["compute_tflops"]["fp32"], found[0]["memory_gbps"] * kernel["flops_per_byte"] / 1e3)
        assert kernel["share_of_roof"] == pytest.approx(kernel["tflops"] / roof_tflops)
    device = find_device(tmp_path / "cpu.toml")
    assert (device.is_cpu, device.sm_count) == (True, 1)
    assert device.fp32_tflops == pytest.approx(found[-1]["compute_tflops"]["fp32"], rel=1e-3)
    assert device.achieved_fp32_tflops == device.fp32_tflops
    assert (tmp_path / "cpu.png").read_bytes().startswith(b"\x89PNG")

    flags = ("--device", "cpu", "--threads", 1, "--batch", 1, "--max-seconds", 0.01, "--out", tmp_path / "runs.jsonl")
    assert cli("crawl", f"{profiling_models.__file__}:net", *flags)[0] == 0
    (row,) = read_rows(tmp_path / "runs.jsonl")
    assert (row["gpu"], row["gpu_fp32_tflops"], row["env_threads"]) == (device.name, device.fp32_tflops, "1")


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_layers_do_the_work_that_is_counted(layout):
    for name, flops, traffic_bytes, call in probes._layers(torch.device("cpu"), layout, 2**20):
        with FlopCounterMode(display=False) as counter:
            output = call()
        if name in ("convolution", "linear"):
            assert flops == counter.get_total_flops()
        else:
            assert traffic_bytes == 2**20 + output.nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_thread_is_bound_to_a_core_of_its_own():
    cores = tuple(processor.usable_cores()[-2:])
    code = (
        "[__import__('torch').ones(2**20).sum(), os := __import__('os'),"
        " {tuple(os.sched_getaffinity(int(thread))) for thread in os.listdir('/proc/self/task')}][-1]"
    )
    with closing(Workers(environment=roofs.pinned_to(cores))) as workers:
        assert workers.call("builtins:eval", code, {}, timeout_s=HANG_S) >= {(core,) for core in cores}


def test_a_gpu_of_the_catalogue_is_found_by_its_driver_name():
    found = Inventory(target=Target(kind="cuda"), name="NVIDIA GeForce RTX 4090", figures={}, environment={})
    assert roofs.describe_device(found) == find_device("rtx4090")


@pytest.mark.parametrize("flags", [("--out", "cpu.txt"), ("--plot", "cpu.bmp"), ("--device", "tpu"), ("--threads", 0)])
def test_bad_flags_are_refused_before_measuring(cli, flags):
    code, _, error = cli("roofs", *flags)
    assert code == 2
    assert str(flags[1]) in error
    assert "Measuring" not in error
