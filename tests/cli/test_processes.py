"""What only whole processes show: a shared cache, a home that cannot be written, and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import time

from builtin_rows import QUICK, write_builtin_rows
from waiting import HANG_S

PREDICT = ("predict", "resnet18", "--gpu", "t4", "--json")


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", "gpucast", *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job passes on that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_two_processes_share_a_cache_and_a_third_does_without(tmp_path):
    # No folder can be made below a file, even by root.
    (tmp_path / "file").touch()
    nowhere = tmp_path / "file" / "home"
    processes = [start(*PREDICT, GPUCAST_CACHE=tmp_path / "cache") for _ in range(2)]
    processes.append(start(*PREDICT, GPUCAST_CACHE="", XDG_CACHE_HOME="", HOME=nowhere))
    outputs = [process.communicate() for process in processes]
    assert [(process.returncode, error) for process, (_, error) in zip(processes, outputs, strict=True)] == [
        (0, "")
    ] * 3
    assert len({json.loads(out)["latency_ms"] for out, _ in outputs}) == 1
    assert [path.suffix for path in (tmp_path / "cache").rglob("*") if path.is_file()] == [".z"]


def test_ctrl_c_in_training_leaves_no_traceback_and_no_checkpoint(tmp_path):
    data, out = write_builtin_rows(tmp_path / "rows.jsonl", ("resnet10t", "resnet18")), tmp_path / "out"
    process = start("train", "--data", data, "--out", out, *QUICK, "epochs=4000")
    while not list(out.rglob("state.ckpt")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGINT)
    _, error = process.communicate(timeout=HANG_S)
    assert process.returncode == 130
    assert "Traceback" not in error
    assert not (out / "checkpoint.json").exists()
