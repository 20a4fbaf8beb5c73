"""Read what a thread and a process tree have used, and ask NVIDIA's management library about their GPUs."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gpucast.recorder.log import now_s

if sys.platform == "linux":
    import resource

    def thread_usage() -> tuple[float, float, int]:
        """The calling thread's CPU seconds, the kernel's part of them, and its disk bytes."""
        cpu_s = time.thread_time()  # exact, where getrusage may be a scheduler tick behind
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return cpu_s, usage.ru_stime, (usage.ru_inblock + usage.ru_oublock) * 512

    def _process_cpu_s(process: psutil.Process) -> float:
        """From the process's CPU clock, as clock_getcpuclockid names it. /proc rounds down to hundredths."""
        try:
            return time.clock_gettime(~process.pid << 3 | 2)
        except OSError:
            return sum(process.cpu_times()[:2])

else:

    def thread_usage() -> tuple[float, float, int]:
        return time.thread_time(), 0.0, 0

    def _process_cpu_s(process: psutil.Process) -> float:
        return sum(process.cpu_times()[:2])


# Running totals, in the order in which `_totals` gives them.
_TOTALS = ("cpu_s", "system_s", "read_bytes", "written_bytes")


class ProcessTree:
    """A process and its descendants, including those that have ended or lost their parent."""

    def __init__(self, root_pid: int, leave_out_pid: int | None = None) -> None:
        self.members = {root_pid: psutil.Process(root_pid)}
        self._root_pid = root_pid
        self._known_pids = {root_pid, leave_out_pid or root_pid}
        self._last: dict[int, tuple[int, tuple[float, ...]]] = {}  # pid -> its parent and its totals
        self._orphaned = [0.0] * len(_TOTALS)
        self._schedules: dict[str, tuple[int, int]] = {}

    def usage(self) -> dict[str, Any]:
        """Totals since the processes began, the memory in use now, and the pids that ended since the last call."""
        self._adopt()
        memory_bytes, ended = 0, []
        for pid, process in list(self.members.items()):
            try:
                with process.oneshot():
                    self._last[pid] = process.ppid(), _totals(process)
                    memory_bytes += process.memory_info().rss
            except psutil.AccessDenied:
                continue
            except psutil.NoSuchProcess:
                self._retire(pid)
                ended.append(pid)
        time_s = round(now_s(), 6)
        columns = zip(self._orphaned, *(totals for _, totals in self._last.values()), strict=True)
        usage = {name: round(sum(column), 4) for name, column in zip(_TOTALS, columns, strict=True)}
        return usage | {"time": time_s, "memory_bytes": memory_bytes, "network_bytes": _network_bytes(), "ended": ended}

    def waits(self) -> dict[str, float]:
        """Return how long threads queued per second of running since the last call, and how many wait for a disk.

        Only Linux tells these. Without them, a phase that other programs starve of CPU would look idle.
        """
        ran_ns = queued_ns = blocked = 0
        schedules = {}
        for pid in self.members:
            with suppress(OSError):
                for thread in os.scandir(f"/proc/{pid}/task"):
                    with suppress(OSError, ValueError):
                        blocked += _read(thread.path + "/stat").rpartition(b") ")[2].startswith(b"D")
                        ran, queued, _ = map(int, _read(thread.path + "/schedstat").split())
                        ran_before, queued_before = self._schedules.get(thread.name, (0, 0))
                        ran_ns += ran - ran_before
                        queued_ns += queued - queued_before
                        schedules[thread.name] = ran, queued
        self._schedules = schedules
        return {"queued_per_cpu": round(queued_ns / ran_ns, 3) if ran_ns > 0 else 0.0, "blocked_threads": blocked}

    def _adopt(self) -> None:
        # Only new pids are looked at: Process.children() would read every process of the machine each time.
        pids = set(psutil.pids())
        strangers = {}
        for pid in pids - self._known_pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                strangers[process] = process.ppid()
        self._known_pids = pids
        while children := [process for process, parent in strangers.items() if parent in self.members]:
            for child in children:
                self.members[child.pid] = child
                del strangers[child]

    def _retire(self, pid: int) -> None:
        del self.members[pid]
        parent, totals = self._last.pop(pid, (None, ()))
        # On Linux a parent's counters take over those of a child that it has waited for.
        inherited = sys.platform == "linux" and parent in self._last and pid != self._root_pid
        if totals and not inherited:
            self._orphaned = [before + more for before, more in zip(self._orphaned, totals, strict=True)]


def _totals(process: psutil.Process) -> tuple[float, ...]:
    times = process.cpu_times()
    cpu_s = _process_cpu_s(process) + times.children_user + times.children_system
    disk_bytes = (0, 0)
    with suppress(AttributeError, psutil.AccessDenied, NotImplementedError):  # macOS has no disk counters
        counters = process.io_counters()
        disk_bytes = counters.read_bytes, counters.write_bytes
    return cpu_s, times.system + times.children_system, *disk_bytes


def _network_bytes() -> int:
    """Return the traffic of all interfaces but loopback, since no system counts traffic by process."""
    interfaces = psutil.net_io_counters(pernic=True).items()
    return sum(
        nic.bytes_sent + nic.bytes_recv
        for name, nic in interfaces
        if name not in ("lo", "lo0") and not name.startswith("Loopback")
    )


def _read(path: str) -> bytes:
    with Path(path).open("rb", buffering=0) as file:
        return file.read(512)


class Gpus:
    """The NVIDIA GPUs and MIG instances that this process may ask about. A machine without the driver has none."""

    def __init__(self) -> None:
        self._handles: list[Any] = []
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            self._handles = list(self._find_handles())

    def usage(self, pids: set[int]) -> dict[str, float]:
        """The share of time in which a kernel ran and the memory in use, each summed over the GPUs that `pids` use.

        A figure that none of them reports is left out. A MIG instance does not report how busy it is.
        """
        ours, unclaimed = [], []
        for handle in self._handles:
            users = {user.pid for user in _ask(self._nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()}
            if users & pids:
                ours.append(handle)
            elif users and not any(map(psutil.pid_exists, users)):
                unclaimed.append(handle)  # in a container NVML gives the host's pids, which name no process here
        usage: dict[str, float] = {}
        for handle in ours or unclaimed:
            if (rates := _ask(self._nvml.nvmlDeviceGetUtilizationRates, handle)) is not None:
                usage["gpus_busy"] = round(usage.get("gpus_busy", 0) + rates.gpu / 100, 3)
            if (memory := _ask(self._nvml.nvmlDeviceGetMemoryInfo, handle)) is not None:
                usage["gpu_memory_bytes"] = usage.get("gpu_memory_bytes", 0) + memory.used
        return usage

    def _find_handles(self) -> Iterator[Any]:
        """Yield the handle of each GPU, or under MIG of each instance, since the whole then needs privileges."""
        nvml = self._nvml
        for index in range(nvml.nvmlDeviceGetCount()):
            if (gpu := _ask(nvml.nvmlDeviceGetHandleByIndex, index)) is not None:
                slots = range(_ask(nvml.nvmlDeviceGetMaxMigDeviceCount, gpu) or 0)
                instances = [_ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, slot) for slot in slots]
                yield from [instance for instance in instances if instance is not None] or [gpu]


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Return NVML's answer, or None if it refuses, as it does for a GPU that another job has."""
    try:
        return query(*arguments)
    except Exception:  # for a driver that is too old, pynvml raises an error that is no NVMLError
        return None
