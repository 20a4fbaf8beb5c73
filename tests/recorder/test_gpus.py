"""The real pynvml runs here, over a stand-in for the driver's C functions."""

import json
import os
import sys
from dataclasses import dataclass, field

import pynvml
import pytest
from recordings import made_up

from gpucast.recorder.counters import Gpus
from gpucast.recorder.reader import read_run

NO_SUCH_PID = 2**22 + 1


@dataclass
class Gpu:
    pids: list
    percent_busy: int | None = None
    used_bytes: int = 0
    forbidden: bool = False
    instances: list = field(default_factory=list)  # None for a slot that is empty or another job's


class Driver:
    """Each method is named as in NVML, takes a GPU where that takes a handle, and returns its code."""

    def __init__(self, gpus):
        self.gpus, self.handles = gpus, []

    def function(self, name):
        method = getattr(self, name.removeprefix("nvmlDeviceGet").partition("_")[0], None)
        if method is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return lambda *arguments: method(*map(self._plain, arguments)) or pynvml.NVML_SUCCESS

    def _plain(self, argument):
        found = (gpu for handle, gpu in self.handles if handle is argument)
        return next(found, getattr(argument, "_obj", argument))

    def Count(self, count):
        count.value = len(self.gpus)

    def HandleByIndex(self, index, handle):
        self.handles.append((handle, self.gpus[index.value]))
        return pynvml.NVML_ERROR_NO_PERMISSION if self.gpus[index.value].forbidden else None

    def MaxMigDeviceCount(self, gpu, count):
        count.value = len(gpu.instances) or 7

    def MigDeviceHandleByIndex(self, gpu, index, handle):
        instance = gpu.instances[index.value] if gpu.instances else None
        self.handles.append((handle, instance))
        return None if instance else pynvml.NVML_ERROR_NOT_FOUND

    def ComputeRunningProcesses(self, gpu, count, processes):
        if gpu.instances:
            return pynvml.NVML_ERROR_NO_PERMISSION
        count.value = len(gpu.pids)
        for process, pid in zip(processes or (), gpu.pids, strict=False):
            process.pid = pid
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if gpu.pids and processes is None else None

    def UtilizationRates(self, gpu, rates):
        rates.gpu = gpu.percent_busy or 0
        return pynvml.NVML_ERROR_NOT_SUPPORTED if gpu.percent_busy is None else None

    def MemoryInfo(self, gpu, memory):
        memory.used = gpu.used_bytes


def usage_on(monkeypatch, gpus):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", Driver(gpus).function)
    return Gpus().usage({7})


OURS = Gpu([7], 90, 10)
DIVIDED = Gpu([], instances=[None, Gpu([7], used_bytes=5), Gpu([os.getpid()], used_bytes=50)])


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (
            [OURS, Gpu([7], 50, 20), Gpu([NO_SUCH_PID], 99, 40), Gpu([], 0, 1)],
            {"gpus_busy": 1.4, "gpu_memory_bytes": 30},
        ),
        ([Gpu([NO_SUCH_PID], 80, 40)], {"gpus_busy": 0.8, "gpu_memory_bytes": 40}),
        ([Gpu([os.getpid()], 80, 40)], {}),
        ([Gpu([], forbidden=True), OURS], {"gpus_busy": 0.9, "gpu_memory_bytes": 10}),
        ([DIVIDED], {"gpu_memory_bytes": 5}),
        ([DIVIDED, OURS], {"gpus_busy": 0.9, "gpu_memory_bytes": 15}),
    ],
    ids=["ours", "in a container", "someone else's", "one forbidden", "MIG", "MIG beside a whole GPU"],
)
def test_only_the_jobs_gpus_count(monkeypatch, gpus, expected):
    assert usage_on(monkeypatch, gpus) == expected


def test_a_driver_that_is_too_old_does_not_stop_the_sampler(monkeypatch):
    monkeypatch.delattr(Driver, "ComputeRunningProcesses")
    assert usage_on(monkeypatch, [OURS]) == {}


def test_without_nvml_there_are_no_gpus(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Gpus().usage({7}) == {}


def test_a_recording_without_gpu_time_says_that_its_limits_may_be_wrong(tmp_path):
    path = made_up(tmp_path / "run.jsonl", [("step", 0, 1, 1)])
    assert read_run([path]).warnings == []
    sample = json.loads(path.read_text().splitlines()[-1])
    del sample["gpus_busy"]
    with path.open("a") as file:
        file.write(json.dumps(sample | {"gpu_memory_bytes": 5}))
    [warning] = read_run([path]).warnings
    assert "MIG" in warning
