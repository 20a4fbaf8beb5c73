"""One device, or one group of them, with the workers that measure on it."""

import errno
import getpass
import math
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from gpucast.errors import GpucastError
from gpucast.hardware.device import Device
from gpucast.models.names import split_name
from gpucast.profiling.case import Case, CaseResult, Limits
from gpucast.profiling.roofs import describe_device
from gpucast.profiling.target import Inventory, Target
from gpucast.profiling.worker import START_TIMEOUT_S, WorkerFailure, Workers
from gpucast.schema import cache_key

MOST_ERROR_CHARACTERS = 500
# glibc raises these two as a process frees large blocks, which would make a CPU time depend on the cases before it.
# They start here at the values that a long-running job ends with.
_SETTLED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}


class Bench:
    """Workers are kept from case to case, because importing torch takes longer than most cases."""

    def __init__(self, target: Target, deadline_s: float = math.inf) -> None:
        self._target = target
        self._deadline_s = deadline_s
        self._workers: Workers | None = None
        self._processes = 0
        self._user_setting: object = None

    def take_inventory(self, gpus: int) -> Inventory:
        found = self._workers_for(1).call(
            "gpucast.profiling.inventory:take_inventory", self._target, gpus, timeout_s=START_TIMEOUT_S
        )
        self._target = found.target
        return found

    def describe_device(self, found: Inventory) -> Device:
        return describe_device(found, self._deadline_s)

    def measure(self, case: Case, limits: Limits) -> CaseResult:
        """The outcome of `case`, whatever happens to the workers. `take_inventory` must have been called."""
        # A user's module may keep its model, as the last case cast or wrapped it, and may have changed anything else.
        setting = (case.recipe, case.workload.numerics, cache_key(case.workload, "graph", "mesh"))
        if self._user_setting not in (None, setting):
            self.close()
        self._user_setting = setting if split_name(case.recipe.model)[0] == "factory" else None
        workers = self._workers_for(case.processes)
        try:
            # Imports and the meeting of the ranks are not held against the case's time limit.
            workers.call(
                "gpucast.profiling.measure:prepare", case, self._target, workers.rendezvous, timeout_s=START_TIMEOUT_S
            )
            return workers.call(
                "gpucast.profiling.measure:measure", case, self._target, limits.max_seconds, timeout_s=limits.timeout
            )
        except WorkerFailure as failure:
            if os.strerror(errno.ENOSPC) in failure.message:  # a row would blame the case, and a resumed crawl skip it
                raise GpucastError(f"A disk is full. Make room, and the same command resumes. {failure}") from failure
            if self._target.kind == "cuda":  # after a failed kernel, every later call in that process fails
                self.close()
            return CaseResult(status=failure.status, error=anonymous(failure.message)[:MOST_ERROR_CHARACTERS])

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def _workers_for(self, processes: int) -> Workers:
        if not (self._workers and self._workers.alive and self._processes == processes):
            self.close()
            # All ranks are on this machine, so their sockets need not be open to any other.
            loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "")
            sockets = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} if loopback else {}
            malloc = {name: os.environ.get(name, value) for name, value in _SETTLED_MALLOC.items()}
            self._workers, self._processes = Workers(processes, sockets | malloc, self._deadline_s), processes
        return self._workers


def anonymous(message: str) -> str:
    """A message on one line, without this machine's name or its user's. Crawls get shared."""
    names = {socket.gethostname(): "HOST"}
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        names = {str(Path.home()): "~"} | names | {getpass.getuser(): "USER"}
    for name, stand_in in names.items():
        if len(name) > 1:
            message = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", stand_in, message)
    return " ".join(message.split())
