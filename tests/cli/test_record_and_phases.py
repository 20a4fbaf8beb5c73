import json
import signal
import subprocess
import sys

import pytest
from recordings import Page, cpu_spent_s, made_up, rows_of, write_job
from waiting import wait_for_text

ODD_NAME = '<script>alert("x")<\\script> [red]$\\frac$\x1b[2J'


def test_an_unchanged_script_is_recorded_and_its_exit_code_kept(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = "import sys, time\nwhile time.process_time() < 0.5: sum(range(5000))\nsys.exit(int(sys.argv[2]))"
    before_s = cpu_spent_s()
    assert cli("record", "--", sys.executable, "-c", job, "--out", 3)[0] == 3
    spent_s = cpu_spent_s() - before_s
    [row] = json.loads(cli("phases", "run.jsonl", "--json", "--html", "run.html", "--trace", "run.json")[1])
    assert row["path"] == "run"
    assert 0.45 < row["cpu_seconds"] < spent_s + 0.05


def test_a_script_that_records_too_is_counted_once(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = write_job(tmp_path, 'with phase("a"): burn(0.6)\nwith record("out.jsonl"), phase("b"): burn(0.6)')
    before_s = cpu_spent_s()
    assert cli("record", "-o", "out.jsonl", "--", *job)[0] == 0
    spent_s = cpu_spent_s() - before_s
    a_s, b_s = (row["cpu_seconds"] for row in rows_of(tmp_path / "out.jsonl").values())
    assert min(a_s, b_s) > 0.599
    assert a_s + b_s < spent_s + 0.05


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_signal_reaches_the_job(tmp_path):
    job = write_job(tmp_path, 'with phase("stuck"): threading.Event().wait()')
    command = [sys.executable, "-m", "gpucast", "record", "--", *job]
    with subprocess.Popen(command, cwd=tmp_path) as recorder:
        wait_for_text(tmp_path / "run.jsonl", '"stuck"')
        recorder.terminate()
    assert recorder.returncode == 128 + signal.SIGTERM
    assert rows_of(tmp_path / "run.jsonl")["stuck"]["open"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_fills_up_is_one_message_and_the_job_and_its_recording_survive(tmp_path):
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); import gpucast.__main__"
    job = "import os, time\nwhile os.path.getsize('run\\x1b.jsonl') < 2000: time.sleep(0.01)\nexit(3)"
    flags = ["record", "-o", "run\x1b.jsonl", "--interval", "0.01", "--", sys.executable, "-c", job]
    done = subprocess.run([sys.executable, "-B", "-c", limited, *flags], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3
    [message] = done.stderr.splitlines()
    assert "cannot record to" in message
    assert "\x1b" not in message
    assert rows_of(tmp_path / "run\x1b.jsonl")["run"]["open"]


def test_a_missing_command_is_named(cli, tmp_path):
    code, _, error = cli("record", "-o", tmp_path / "run.jsonl", "--", "no-such-program")
    assert (code, error) == (2, "Cannot run no-such-program: there is no such program, or it is not executable.\n")
    assert not (tmp_path / "run.jsonl").exists()


def test_names_stay_text_in_the_table_and_the_page(cli, tmp_path):
    path = made_up(tmp_path / "run.jsonl", [(ODD_NAME, 0, 1, 1)], rates={ODD_NAME: {"cpu_s": 1}})
    code, table, _ = cli("phases", path, "--html", tmp_path / "run.html")
    shown = ODD_NAME.replace("\x1b", "\\x1b")
    assert code == 0
    assert shown[:40] in table
    assert "\x1b" not in table
    page = Page((tmp_path / "run.html").read_text(encoding="utf-8"))
    assert shown in page.text
    assert "script" not in page.tags
    assert [source[:5] for source in page.sources] == ["data:"]


def test_a_long_list_of_phases_is_folded_in_the_table_and_whole_in_json(cli, tmp_path):
    path = made_up(tmp_path / "run.jsonl", [(f"item-{i}", i / 100, (i + 1) / 100, 1) for i in range(100)])
    _, run, *rows = (line.replace(" more)", "").split() for line in cli("phases", path)[1].splitlines())
    assert len(rows) == 30
    assert sum(float(row[2]) for row in rows) == pytest.approx(float(run[2]))
    assert len(json.loads(cli("phases", path, "--json")[1])) == 100


def test_the_trace_has_nested_slices_and_counters(cli, tmp_path):
    phases = [("a", 0, 2, 1), ("a/inner", 0.5, 1, 1), ("crossing", 1.5, 3, 1)]
    path = made_up(tmp_path / "run.jsonl", phases, rates={"a": {"cpu_s": 2}}, rank=3)
    cli("phases", path, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(event["name"], event["ts"], event["dur"], event["tid"]) for event in events if event["ph"] == "X"] == [
        ("a", 0, 2_000_000, 1),
        ("inner", 500_000, 500_000, 1),
        ("crossing", 1_500_000, 1_500_000, 2),
    ]
    assert events[0]["args"]["name"].startswith("rank 3")
    assert max(event["args"]["value"] for event in events if event["name"] == "CPU cores") == 2


@pytest.mark.parametrize(
    "flags", [("--html", "run.jsonl"), ("--depth", 0), ("--run", 2), ("--rank", 1), ("--path", "b"), ("--trace", ".")]
)
def test_bad_flags_get_one_message_and_the_recording_stays(cli, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    before = made_up(tmp_path / "run.jsonl", [("a", 0, 1, 1)]).read_bytes()
    code, output, error = cli("phases", "run.jsonl", *flags)
    assert (code, output, error.count("\n")) == (2, "", 1)
    assert (tmp_path / "run.jsonl").read_bytes() == before
