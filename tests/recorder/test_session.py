import asyncio
import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
import sys

import psutil
import pytest
from recordings import cpu_spent_s, rows_of, run_job, write_job
from waiting import wait_for_text, wait_until

import gpucast
from gpucast.recorder import writer
from gpucast.recorder.reader import read_run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's counters, or fork")


@linux_only
def test_each_phase_gets_the_cpu_time_that_it_really_spent(tmp_path):
    done = run_job(
        tmp_path,
        """
        import contextlib, json, resource

        def cpu_s():
            return time.thread_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

        @contextlib.contextmanager
        def counted(name):
            wait_for_a_sample()  # so that no sample covers two of these phases
            with phase(name):
                before = cpu_s()
                yield
                spent[name] = cpu_s() - before

        @phase("overlapping sleep")
        def sleep_until_done():
            finished.wait()

        spent, finished = {"overlapping sleep": 0}, threading.Event()
        with record("run.jsonl"):
            sleeper = threading.Thread(target=sleep_until_done)
            sleeper.start()
            with counted("compute"):
                burn(0.5)
            with counted("write"), open("data.bin", "wb") as file:
                for _ in range(40):
                    file.seek(0), file.write(bytes(2**22)), file.flush(), os.fsync(file.fileno())
            finished.set(), sleeper.join()
            with counted("sleep"):
                time.sleep(0.4)
            with counted("child"):
                subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 1: sum(range(5000))"])
        assert not {"torch", "numpy"} & set(sys.modules)
        print(json.dumps(spent))
        """,
    )
    rows = rows_of(tmp_path / "run.jsonl")
    found = {path: row["cpu_seconds"] for path, row in rows.items()}
    assert found == pytest.approx(json.loads(done.stdout), rel=0.1, abs=0.05)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(mount.mountpoint)]
    if max(mounts, key=lambda mount: len(mount.mountpoint)).fstype != "tmpfs":
        # What limits a real phase depends on the machine, so test_analysis.py checks those rules.
        assert rows["write"]["disk_bytes"] == pytest.approx(40 * 2**22, rel=0.1)


@linux_only
def test_the_time_that_a_starved_job_queues_for_a_core_is_sampled(tmp_path):
    core = {min(os.sched_getaffinity(0))}
    rivals = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(4)]
    try:
        for rival in rivals:
            os.sched_setaffinity(rival.pid, core)
        run_job(
            tmp_path,
            f"""
            with record("run.jsonl"):
                os.sched_setaffinity(0, {core})
                wait_for_a_sample(), burn(0.2), wait_for_a_sample()
            """,
        )
    finally:
        for rival in rivals:
            rival.kill(), rival.wait()
    # Four rivals make it 4, and any other load only adds to that.
    assert read_run([tmp_path / "run.jsonl"]).processes[0].samples["queued_per_cpu"].max() > 1


def test_a_killed_job_opens_with_its_open_phases_marked_and_leaves_no_sampler(tmp_path):
    command = write_job(
        tmp_path,
        """
        with record("run.jsonl"), phase("train"):
            with phase("done"):
                pass
            with phase("stuck"):
                threading.Event().wait()
        """,
    )
    with subprocess.Popen(command, cwd=tmp_path) as job:
        wait_for_text(tmp_path / "run.jsonl", '"stuck"')
        [sampler] = psutil.Process(job.pid).children()
        job.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: sampler.status() == psutil.STATUS_ZOMBIE)
    with (tmp_path / "run.jsonl").open("a") as file:
        file.write('{"end":1,"proc')
    rows = rows_of(tmp_path / "run.jsonl")
    assert {path: row["open"] for path, row in rows.items()} == {
        "train": True,
        "train/done": False,
        "train/stuck": True,
    }
    assert len(read_run([tmp_path / "run.jsonl"]).warnings) == 2

    with gpucast.record(tmp_path / "run.jsonl"), gpucast.phase("again"):
        pass
    assert list(rows_of(tmp_path / "run.jsonl")) == ["again"]
    assert "train/stuck" in rows_of(tmp_path / "run.jsonl", run=1)


def test_an_exception_passes_through_unchanged(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    error, environment = Frozen(), dict(os.environ)
    with pytest.raises(Frozen) as caught, gpucast.record(tmp_path / "run.jsonl"), gpucast.phase("a/b"):
        raise error
    assert caught.value is error
    assert (error.__context__, error.__traceback__.tb_next) == (None, None)
    assert dict(os.environ) == environment
    assert [(path, row["open"]) for path, row in rows_of(tmp_path / "run.jsonl").items()] == [
        ("a", False),
        ("a/b", False),
    ]


@pytest.mark.parametrize("name", ["folder", "notes.txt", "notes.txt/run.jsonl"])
def test_a_path_that_cannot_be_recorded_to_costs_one_warning_and_no_file(tmp_path, caplog, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    with gpucast.record(tmp_path / name), gpucast.phase("a"):
        pass
    assert len(caplog.records) == 1
    assert "The job goes on" in caplog.text
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("broken", ["thread_usage", "start_sampler", "ProcessTree", "os.write"])
def test_a_failure_of_the_recorder_does_not_stop_the_job(tmp_path, caplog, monkeypatch, broken):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    steps = 0
    with monkeypatch.context() as patch:
        patch.setattr(f"{writer.__name__}.{broken}", fail)
        with gpucast.record(tmp_path / "run.jsonl"):
            for _ in range(3):
                with gpucast.phase("step"):
                    steps += 1
    assert steps == 3
    assert len(caplog.records) == 1
    assert "No space left" in caplog.text


def test_phases_outside_a_recording_do_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert gpucast.phase("a")(lambda: 7)() == 7
    assert not list(tmp_path.iterdir())


def test_rapid_phases_all_arrive_and_short_ones_get_their_own_cpu_time(tmp_path, monkeypatch):
    spent = {"busy": 0.0, "idle": 0.0}
    readings = itertools.count()  # each takes 10 microseconds, so that lines soon have to wait and go together
    started_s = writer.now_s()
    monkeypatch.setattr(writer, "now_s", lambda: started_s + 1e-5 * next(readings) + sum(spent.values()))
    monkeypatch.setattr(writer, "thread_usage", lambda: (spent["busy"], 0.0, 0))
    monkeypatch.setattr(writer, "start_sampler", lambda *_: None)
    with gpucast.record(tmp_path / "run.jsonl"):
        for _ in range(10_000):
            with gpucast.phase("empty"):
                pass
        for name in [*spent] * 50:
            with gpucast.phase(name):
                spent[name] += 0.004
    rows = rows_of(tmp_path / "run.jsonl")
    assert rows["empty"]["count"] == 10_000
    assert rows["busy"]["cpu_seconds"] == pytest.approx(0.2)
    assert (rows["busy"]["limit"], rows["idle"]["limit"]) == ("cpu", "wait")


def test_asyncio_tasks_keep_their_own_nesting(tmp_path):
    async def task(name):
        with gpucast.phase(name):
            await asyncio.sleep(0.01)
            with gpucast.phase("inner"):
                await asyncio.sleep(0.01)

    async def both():
        with gpucast.phase("all"):
            await asyncio.gather(task("a"), task("b"))

    with gpucast.record(tmp_path / "run.jsonl"):
        asyncio.run(both())
    assert list(rows_of(tmp_path / "run.jsonl")) == ["all", "all/a", "all/a/inner", "all/b", "all/b/inner"]


def test_recursion_is_cut_off_at_a_depth(tmp_path):
    @gpucast.phase("f")
    def down(levels):
        return levels and down(levels - 1)

    with gpucast.record(tmp_path / "run.jsonl"):
        down(100)
    assert len(rows_of(tmp_path / "run.jsonl")) == 64
    assert not read_run([tmp_path / "run.jsonl"]).warnings


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_join_the_recording(tmp_path, method):
    before_s = cpu_spent_s()
    run_job(
        tmp_path,
        f"""
        import multiprocessing

        def work():
            with phase("work"):
                burn(0.3)

        if __name__ == "__main__":
            with record("run.jsonl"), phase("pool"):
                workers = [multiprocessing.get_context("{method}").Process(target=work) for _ in range(2)]
                [worker.start() for worker in workers], [worker.join() for worker in workers]
        """,
    )
    rows = rows_of(tmp_path / "run.jsonl")
    assert {path: (row["count"], row["open"]) for path, row in rows.items()} == {"pool": (1, False), "work": (2, False)}
    assert 0.599 < rows["work"]["cpu_seconds"] < cpu_spent_s() - before_s + 0.05


def test_ranks_merge_into_one_run_and_each_keeps_its_own_phases(tmp_path):
    command = write_job(
        tmp_path,
        """
        with record("run.jsonl"), phase("load"), phase("rank " + os.environ["RANK"]):
            pass
        """,
    )
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"RANK": str(rank)}) for rank in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert all(json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines())
    assert rows_of(tmp_path / "run.jsonl")["load"]["count"] == 3
    assert list(rows_of(tmp_path / "run.jsonl", rank=1)) == ["load", "load/rank 1"]


@pytest.mark.parametrize("options", [{"rank": -1}, {"rank": "0"}, {"interval": 0}, {"interval": float("nan")}])
def test_bad_options_are_refused_before_the_job_starts(options):
    with pytest.raises(gpucast.GpucastError, match=next(iter(options))):
        gpucast.record("run.jsonl", **options)
