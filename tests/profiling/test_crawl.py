import getpass
import json
import socket
import subprocess
import sys
from pathlib import Path

import profiling_models
import psutil
import pytest

from gpucast.dataset.load import load_measurements
from gpucast.profiling.bench import anonymous

MODELS = profiling_models.__file__


def test_each_failure_becomes_a_row_and_the_crawl_goes_on(cli, tmp_path, spec, read_rows):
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


def test_the_same_command_resumes_after_a_kill(cli, tmp_path, spec, read_rows, wait_for_text):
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
    worker.wait(timeout=60)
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
    flags = ("--gpu", spec, "--out", out, "--max-seconds", 0.05, "--batch", 8, "--mode", "train")
    assert cli("crawl", f"{MODELS}:with_spare_layer", "--gpus", "1,2", *flags)[0] == 0
    alone, pair = read_rows(out)
    assert [(row["gpus"], row["status"]) for row in (alone, pair)] == [(1, "ok"), (2, "ok")]
    assert (alone["gpu"], alone["system"]) == (pair["gpu"], pair["system"])
    assert "all_reduce_ms" not in alone
    assert pair["all_reduce_bytes"] == 4 * (64 * 10 + 10 + 2 * 2 + 2)
    assert min(pair[key] for key in ("all_reduce_ms", "forward_ms", "backward_ms", "optimizer_ms")) > 0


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
