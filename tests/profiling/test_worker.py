import os
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from waiting import HANG_S

from gpucast.profiling.worker import WorkerFailure, Workers


def test_one_process_serves_many_calls_whatever_they_print_or_raise():
    with closing(Workers()) as workers:
        first = workers.call("os:getpid", timeout_s=HANG_S)
        assert workers.call("os:write", 1, b"chatter\n", timeout_s=HANG_S) == 8
        with pytest.raises(WorkerFailure, match="ValueError: invalid literal") as caught:
            workers.call("builtins:int", "x", timeout_s=HANG_S)
        assert caught.value.status == "error"
        assert workers.call("os:getpid", timeout_s=HANG_S) == first != os.getpid()
    assert not psutil.pid_exists(first)


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (("os:_exit", 7), "crash", "exit code 7"),
        (("sys:exit", "last words"), "crash", "last words"),
        (("signal:raise_signal", signal.SIGKILL), "crash", "signal 9"),
        (("builtins:bytearray", 2**60), "oom", "MemoryError"),
        (("time:sleep", 2 * HANG_S), "timeout", "within 0.2 s"),
    ],
)
def test_a_failure_is_named_and_ends_the_process(call, status, words):
    with closing(Workers()) as workers:
        pid = workers.call("os:getpid", timeout_s=HANG_S)
        with pytest.raises(WorkerFailure, match=words) as caught:
            workers.call(*call, timeout_s=0.2 if status == "timeout" else HANG_S)
        assert caught.value.status == status
        assert not workers.alive
        assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "oom"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "oom"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom"),
        ("CUDA error: out of memory", "oom"),
        (
            "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 6291456 bytes",
            "oom",
        ),
        ("Failed to CUDA host alloc 4096 bytes", "oom"),
        ("HIP error: hipErrorOutOfMemory", "oom"),
        ("miopenStatusAllocFailed", "oom"),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", "error"),
        ("CUDA error: an illegal memory access was encountered", "error"),
    ],
)
def test_each_library_has_its_own_words_for_a_full_memory(message, status):
    with closing(Workers()) as workers, pytest.raises(WorkerFailure) as caught:
        workers.call("builtins:exec", f"raise RuntimeError({message!r})", {}, timeout_s=HANG_S)
    assert caught.value.status == status


def test_the_rendezvous_lasts_as_long_as_the_processes():
    with closing(Workers(2)) as workers:
        workers.rendezvous.touch()
    assert not workers.rendezvous.parent.exists()


def test_a_worker_that_fills_the_host_is_stopped(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=1))
    with closing(Workers()) as workers, pytest.raises(WorkerFailure) as caught:
        workers.call("time:sleep", 2 * HANG_S, timeout_s=HANG_S)
    assert caught.value.status == "oom"


def test_a_kill_that_the_system_counts_is_out_of_memory(monkeypatch):
    monkeypatch.setattr("gpucast.profiling.worker._out_of_memory_kills", iter([3, 4]).__next__)
    with closing(Workers()) as workers, pytest.raises(WorkerFailure) as caught:
        workers.call("signal:raise_signal", signal.SIGKILL, timeout_s=HANG_S)
    assert caught.value.status == "oom"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the worker needs the interpreter's lock to end itself")
def test_a_hung_worker_dies_with_its_killed_parent(tmp_path):
    fifo = tmp_path / "hanging"
    os.mkfifo(fifo)
    # PyDLL keeps the interpreter's lock during the call, as a hung extension might.
    hang = f"import ctypes, os; print(os.getpid(), file=open({str(fifo)!r}, 'w')); ctypes.PyDLL(None).pause()"
    script = (
        f"from gpucast.profiling.worker import Workers; Workers().call('builtins:exec', {hang!r}, timeout_s={HANG_S})"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        worker = psutil.Process(int(fifo.read_text()))
        parent.kill()
    worker.wait(timeout=HANG_S)
    assert not worker.is_running()
