"""These need a CUDA or ROCm GPU, and skip without one."""

import json
import os

import pytest
import torch

from gpucast.hardware.catalogue import find_device
from gpucast.profiling import roofs
from gpucast.profiling.measure import cuda_peak_bytes
from gpucast.profiling.timer import CudaClock
from gpucast.recorder.counters import Gpus

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)
RESNET18_BYTES = 4 * 11_689_512


def test_a_step_is_timed_until_the_gpu_has_finished():
    matrix = torch.randn(4096, 4096, device=GPU)
    torch.mm(matrix, matrix)  # cuBLAS loads its kernels
    step_ms, phases_ms = CudaClock([GPU]).run(lambda mark: ([matrix @ matrix for _ in range(20)], mark("forward")))
    assert torch.cuda.current_stream(GPU).query()
    assert step_ms == pytest.approx(phases_ms["forward"], rel=0.2)


def test_the_peaks_leave_the_first_steps_out():
    torch.empty(2**30, dtype=torch.uint8, device=GPU)
    _, with_first_bytes = cuda_peak_bytes(GPU)
    CudaClock([GPU]).forget_first_steps()
    before = torch.cuda.memory_allocated(GPU)
    torch.empty(2**24, dtype=torch.uint8, device=GPU)
    allocated_bytes, device_bytes = cuda_peak_bytes(GPU)
    assert allocated_bytes == before + 2**24 < device_bytes < with_first_bytes - 2**29


def test_a_crawl_records_times_and_memory_and_survives_a_full_gpu(cli, tmp_path, read_rows):
    out = tmp_path / "runs.jsonl"
    flags = ("--device", "cuda", "--mode", "train", "--max-seconds", 0.5, "--size", 64, "--out", out)
    cases = ("--precision", "fp32,fp16,amp-fp16", "--batch", 8)
    assert cli("crawl", "resnet18", *flags, "--batch", 2**24)[0] == cli("crawl", "resnet18", *flags, *cases)[0] == 0
    full, single, half, scaled = read_rows(out)
    assert full["status"] == "oom"
    assert [row.get("error") for row in (single, half, scaled)] == [None] * 3
    phases_ms = single["forward_ms"] + single["backward_ms"] + single["optimizer_ms"]
    assert phases_ms == pytest.approx(single["latency_ms"], rel=0.2)
    for row, weight_bytes in ((single, RESNET18_BYTES), (half, RESNET18_BYTES / 2), (scaled, RESNET18_BYTES)):
        assert 4 * weight_bytes < row["peak_allocated_bytes"] < row["peak_device_bytes"]


@pytest.mark.skipif(not torch.version.cuda, reason="needs NVML")
def test_the_recorder_sees_this_process_on_its_gpu():
    held = torch.empty(2**28, dtype=torch.uint8, device=GPU)
    assert Gpus().usage({os.getpid()})["gpu_memory_bytes"] > held.nbytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_run_every_strategy(cli, tmp_path, read_rows):
    out = tmp_path / "runs.jsonl"
    flags = ("--device", "cuda", "--mode", "train", "--batch", 8, "--gpus", 2, "--strategy", "ddp,fsdp,dp")
    assert cli("crawl", "resnet18", *flags, "--out", out)[0] == 0
    rows = read_rows(out)
    assert [row["status"] for row in rows] == ["ok"] * 3
    assert rows[0]["all_reduce_bytes"] == RESNET18_BYTES


def test_no_layer_lies_far_above_the_roofs_of_a_gpu(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(roofs, "PROBE_SECONDS", 0.05)
    code, printed, _ = cli("roofs", "--device", "cuda", "--out", tmp_path / "gpu.toml", "--json")
    assert code == 0
    [roof] = json.loads(printed)["roofs"]
    assert 0.5 < max(layer["share_of_roof"] for layer in roof["kernels"]) < 1.1
    assert not find_device(tmp_path / "gpu.toml").is_cpu
