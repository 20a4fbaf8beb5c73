"""The sampler: a small process of its own that watches a process tree and appends what it used.

A thread would have to win the job's interpreter lock for every file that it reads, which would slow the job and skew
the samples. A process also outlives a killed job, and so records when it ended.
"""

import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from gpucast.recorder.counters import Gpus, ProcessTree
from gpucast.recorder.log import append, line, open_log

# Of one core. A large tree costs more to read, and is then sampled less often. The first samples are
# exempt, since a short run needs them all.
_MOST_CPU_SHARE = 0.005
_EXEMPT_SAMPLES = 100
_STOP_TIMEOUT_S = 5.0


def sample_line(process: str, usage: dict[str, Any]) -> str:
    return line({"sample": process, **usage})


def start_sampler(path: Path, process: str, interval_s: float) -> subprocess.Popen[bytes]:
    """Start sampling the calling process and its descendants."""
    if getattr(sys, "frozen", False):
        raise RuntimeError("a frozen program has no interpreter to run the sampler")
    return subprocess.Popen(
        # -P keeps the user's folder from shadowing a module that the sampler imports.
        [sys.executable, "-P", "-m", __name__, str(path), process, str(os.getpid()), str(interval_s)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the job
    )


def stop_sampler(sampler: subprocess.Popen[bytes]) -> bool:
    """Ask for a last sample and wait for it. False if the sampler had failed."""
    try:
        # A byte, because the end of the pipe stays open in every child that the job has forked.
        sampler.communicate(b"x", timeout=_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        sampler.kill()
    return sampler.returncode == 0


def _import_path() -> list[str]:
    given = os.environ.get("PYTHONPATH")
    return [str(Path(__file__).parents[2]), *([given] if given else [])]


def _sample_until_stopped(path: Path, process: str, root_pid: int, interval_s: float) -> None:
    stopped = threading.Event()

    def wait_for_stop() -> None:
        os.read(0, 1)
        stopped.set()

    threading.Thread(target=wait_for_stop, daemon=True).start()
    descriptor = open_log(path)
    root, tree, gpus = psutil.Process(root_pid), ProcessTree(root_pid, leave_out_pid=os.getpid()), Gpus()
    cost_s = 0.0
    for taken in itertools.count():
        last = stopped.is_set() or not root.is_running()
        began_s = time.process_time()
        usage = tree.usage() | tree.waits() | gpus.usage(set(tree.members))
        append(descriptor, sample_line(process, usage))
        if last:
            return
        cost_s += 0.2 * (time.process_time() - began_s - cost_s)
        stopped.wait(max(interval_s, cost_s / _MOST_CPU_SHARE if taken >= _EXEMPT_SAMPLES else 0))


if __name__ == "__main__":
    _sample_until_stopped(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
    os._exit(0)  # the job is waiting, and there is nothing to tidy up
