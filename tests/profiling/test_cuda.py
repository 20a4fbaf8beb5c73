"""These need a CUDA or ROCm GPU, and skip without one."""

import json

import pytest
import torch

from gpucast.hardware.catalogue import find_device
from gpucast.profiling.memory import cuda_peak_bytes
from gpucast.profiling.timer import CudaClock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda", 0)
RESNET18_BYTES = 4 * 11_689_512


def test_a_step_is_timed_until_the_gpu_has_finished():
    matrix = torch.randn(4096, 4096, device=GPU)
    step_ms, phases_ms = CudaClock([GPU]).run(lambda mark: ([matrix @ matrix for _ in range(20)], mark("forward")))
    assert torch.cuda.current_stream(GPU).query()
    assert step_ms == pytest.approx(phases_ms["forward"], rel=0.2)


def test_the_peak_leaves_the_warm_up_out():
    torch.empty(2**28, dtype=torch.uint8, device=GPU)
    CudaClock([GPU]).warmed_up()
    before = torch.cuda.memory_allocated(GPU)
    torch.empty(2**24, dtype=torch.uint8, device=GPU)
    allocated_bytes, device_bytes = cuda_peak_bytes(GPU)
    assert allocated_bytes == before + 2**24 < device_bytes


def test_a_crawl_records_times_and_memory_and_survives_a_full_gpu(cli, tmp_path, read_rows):
    out = tmp_path / "runs.jsonl"
    assert cli("crawl", "resnet18", "--device", "cuda", "--mode", "train", "--batch", "1000000,8", "--out", out)[0] == 0
    full, fine = read_rows(out)
    assert (full["status"], fine["status"]) == ("oom", "ok")
    phases_ms = fine["forward_ms"] + fine["backward_ms"] + fine["optimizer_ms"]
    assert phases_ms == pytest.approx(fine["latency_ms"], rel=0.2)
    assert 4 * RESNET18_BYTES < fine["peak_allocated_bytes"] < fine["peak_device_bytes"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_run_every_strategy(cli, tmp_path, read_rows):
    out = tmp_path / "runs.jsonl"
    flags = ("--device", "cuda", "--mode", "train", "--batch", 8, "--gpus", 2, "--strategy", "ddp,fsdp,dp")
    assert cli("crawl", "resnet18", *flags, "--out", out)[0] == 0
    rows = read_rows(out)
    assert [row["status"] for row in rows] == ["ok"] * 3
    assert rows[0]["all_reduce_bytes"] == RESNET18_BYTES


def test_no_kernel_lies_above_the_roofs_of_a_gpu(cli, tmp_path):
    code, printed, _ = cli("roofs", "--device", "cuda", "--out", tmp_path / "gpu.toml", "--json")
    assert (code, json.loads(printed)["warnings"]) == (0, [])
    assert not find_device(tmp_path / "gpu.toml").is_cpu
