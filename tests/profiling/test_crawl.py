import errno
import getpass
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import profiling_models
import psutil
import pytest
from waiting import HANG_S, wait_for_text

from gpucast.dataset.load import load_measurements
from gpucast.errors import GpucastError
from gpucast.models.recipe import Recipe
from gpucast.profiling.bench import Bench, anonymous
from gpucast.profiling.case import Case, Limits
from gpucast.profiling.target import Target
from gpucast.profiling.worker import WorkerFailure, Workers
from gpucast.workload import Workload

MODELS = profiling_models.__file__


def test_each_failure_becomes_a_row_and_the_crawl_goes_on(cli, tmp_path, spec, read_rows, monkeypatch, jump_at):
    monkeypatch.setenv("TEST_HANGING", str(tmp_path / "hanging"))
    jump_at(tmp_path / "hanging", 3)
    out = tmp_path / "runs.jsonl"
    flags = ("--gpu", spec, "--out", out, "--max-seconds", 0.01, "--timeout", 2, "--json")
    code, printed, progress = cli("crawl", f"{MODELS}:by_batch", "--batch", "3,2,4,1,5", *flags)
    assert code == 0
    rows = read_rows(out)
    assert [row["status"] for row in rows] == ["error", "oom", "crash", "ok", "timeout"]
    assert [row["latency_ms"] is None for row in rows] == [True, True, True, False, True]
    assert rows[0]["error"] == "ValueError: no weights in ~"
    assert json.loads(printed)["statuses"] == dict.fromkeys(("error", "oom", "crash", "ok", "timeout"), 1)
    assert "[4/5]" in progress
    assert " left)" in progress
    assert [row.workload.batch for row in load_measurements([str(out)]) if row.latency_ms] == [1]
    assert not {socket.gethostname(), getpass.getuser()} & set(map(str, rows[3].values()))


def test_the_same_command_resumes_after_a_kill(cli, tmp_path, spec, read_rows):
    plan, out = tmp_path / "plan.json", tmp_path / "runs.jsonl"
    model = {"models": f"{MODELS}:held", "config": {"folder": str(tmp_path), "free_builds": 2}}
    plan.write_text(json.dumps(model | {"batch": [1, 2, 3, 4], "gpu": str(spec), "max_seconds": 0.01}))
    arguments = ["crawl", "--plan", plan, "--out", out]
    (tmp_path / "hold").touch()
    with subprocess.Popen([sys.executable, "-m", "gpucast", *arguments]) as first:
        try:
            worker = psutil.Process(int(wait_for_text(tmp_path / "holding-here").split()[0]))
            code, _, error = cli(*arguments)
            assert code == 2
            assert "Another crawl is writing" in error
        finally:
            first.kill()
    worker.wait(timeout=HANG_S)
    kept = out.read_text()
    out.write_text(kept + kept[:100])
    (tmp_path / "hold").unlink()

    code, printed, _ = cli(*arguments)
    assert (code, printed) == (0, f"{out}: 2 ok; 2 were there already\n")
    assert out.read_text().startswith(kept)
    assert [row["batch"] for row in read_rows(out)] == [1, 2, 3, 4]
    assert len((tmp_path / "builds").read_text()) == 5  # only the interrupted case ran twice


def test_two_ranks_train_together_and_time_their_all_reduce(cli, tmp_path, spec, read_rows):
    out = tmp_path / "runs.jsonl"
    flags = ("--gpu", spec, "--out", out, "--max-seconds", 0.05, "--mode", "train")
    assert cli("crawl", f"{MODELS}:with_spare_layer", "--gpus", "1,2", *flags)[0] == 0
    alone, pair = read_rows(out)
    assert [(row["gpus"], row["batch"], row["status"]) for row in (alone, pair)] == [(1, 8, "ok"), (2, 8, "ok")]
    assert (alone["gpu"], alone["system"]) == (pair["gpu"], pair["system"])
    assert "all_reduce_ms" not in alone
    assert pair["all_reduce_bytes"] == 4 * (64 * 10 + 10 + 2 * 2 + 2)
    assert min(pair[key] for key in ("all_reduce_ms", "forward_ms", "backward_ms", "optimizer_ms")) > 0


def test_fsdp_takes_channels_last_and_a_gradient_scaler_in_case_after_case(cli, tmp_path, spec, read_rows):
    out = tmp_path / "runs.jsonl"
    flags = ("--gpu", spec, "--out", out, "--max-seconds", 0.01, "--batch", "2,3", "--mode", "train")
    sharded = ("--gpus", 2, "--strategy", "fsdp", "--channels-last", "--precision", "amp-fp16")
    assert cli("crawl", f"{MODELS}:convolutions", *flags, *sharded)[0] == 0
    rows = read_rows(out)
    assert [(row["status"], row.get("error"), row["grad_scaler"]) for row in rows] == [("ok", None, True)] * 2
    assert rows[0]["all_reduce_bytes"] == 4 * (4 * 3 * 9 + 4 + 4 * 4 * 9 + 4)


def test_total_seconds_stops_a_case_that_hangs_and_leaves_it_to_the_next_crawl(cli, tmp_path, spec, read_rows, jump_at):
    out = tmp_path / "runs\x1b[2J.jsonl"
    jump_at(tmp_path / "holding-here", 401)  # once the second case has begun to hang
    plan = tmp_path / "plan.json"
    model = {"models": f"{MODELS}:held", "config": {"folder": str(tmp_path), "free_builds": 1}, "total_seconds": 400}
    plan.write_text(json.dumps(model | {"batch": [1, 2, 3], "gpu": str(spec), "max_seconds": 0.01}))
    (tmp_path / "hold").touch()
    code, printed, error = cli("crawl", "--plan", plan, "--out", out)
    assert (code, [row["batch"] for row in read_rows(out)]) == (0, [1])
    assert "total_seconds ran out before 2 of the cases" in error
    assert not psutil.pid_exists(int((tmp_path / "holding-here").read_text().split()[0]))
    assert "\x1b" not in printed + error


def test_a_full_disk_is_one_message_and_no_row(cli, tmp_path, spec, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    out = tmp_path / "runs.jsonl"
    for command in (("crawl", f"{MODELS}:net", "--batch", 1, "--gpu", spec, "--out", out), ("roofs",)):
        code, _, error = cli(*command)
        assert code == 2
        assert error.splitlines()[-1] == "Cannot write a temporary file: No space left on device. Is the disk full?"
    assert not out.read_text()


def test_a_case_is_not_blamed_for_a_disk_that_its_worker_finds_full(monkeypatch):
    def call(*_, **__):
        raise WorkerFailure("error", f"OSError: [Errno 28] {os.strerror(errno.ENOSPC)}")

    monkeypatch.setattr(Workers, "call", call)
    with closing(Bench(Target(kind="cpu"))) as bench, pytest.raises(GpucastError, match="A disk is full"):
        bench.measure(Case(Recipe(model="resnet18"), Workload()), Limits())


@pytest.mark.parametrize("flag", ["--batch", "--seq-len", "--global-batch"])
def test_a_number_with_a_thousands_separator_is_not_two_cases(cli, tmp_path, flag):
    code, _, error = cli("crawl", "transformers:bert", flag, "1,024", "--out", tmp_path / "runs.jsonl")
    assert code == 2
    assert f"{flag} 1,024" in error


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--device", "cuda"), "is a CPU, but the device is cuda"), (("--threads", 2), "describes 1 cores")],
)
def test_a_spec_must_describe_what_is_measured(cli, tmp_path, spec, flags, words):
    code, _, error = cli("crawl", f"{MODELS}:net", "--batch", 1, "--gpu", spec, "--out", tmp_path / "x.jsonl", *flags)
    assert code == 2
    assert words in error


def test_messages_lose_the_names_of_host_and_user(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/ann"))
    message = "node7 cannot open\n/home/ann/a.py or /scratch/ann/b"
    assert anonymous(message) == "HOST cannot open ~/a.py or /scratch/USER/b"


def test_an_attention_library_that_the_device_lacks_is_refused_before_any_case(cli, tmp_path, spec):
    out = tmp_path / "runs.jsonl"
    code, _, message = cli("crawl", "test_vit", "--attention", "flash2", "--gpu", spec, "--out", out)
    assert code != 0 and "flash2 does not run on the" in message
    assert not out.exists() or not out.read_text()
