"""Recordings for tests: written by real jobs, or made up with a known truth."""

import json
import os
import subprocess
import sys
import textwrap
from html.parser import HTMLParser

from waiting import HANG_S

from gpucast.recorder.analysis import phase_rows, phase_tree
from gpucast.recorder.reader import read_run

PRELUDE = """
import os, subprocess, sys, threading, time
import gpucast
from gpucast import phase, record
from gpucast.recorder import sampler

sampler._STOP_TIMEOUT_S = None

def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(5000))

def wait_for_a_sample():
    def samples():
        with open("run.jsonl") as file:
            return file.read().count('{"sample"')

    enough = samples() + 2  # the first may have been read before this call
    while samples() < enough:
        time.sleep(0.02)
"""


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_job(folder, code):
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(code))
    return [sys.executable, "job.py"]


def run_job(folder, code, **options):
    done = subprocess.run(
        write_job(folder, code), cwd=folder, capture_output=True, text=True, timeout=HANG_S, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def cpu_spent_s():
    """The CPU time of this process and of the children that it has waited for, rounded down to the clock's ticks."""
    return sum(os.times()[:4])


def rows_of(*paths, rank=None, run=None):
    return {row["path"]: row for row in phase_rows(phase_tree(read_run(paths, run), rank))}


def made_up(path, phases, *, rates=None, rank=None, pid=1, ancestors=(), start=1000.0, interval=0.1):
    """Append one process. `phases` are (path, start, end, thread), parents first; `rates` maps a path to what it
    uses per second, by the name of the sample's field. The threads themselves use nothing."""
    name, end = f"{pid}@{start}", max(phase[2] for phase in phases)
    header = {"gpucast_recording": 1, "process": name, "time": start, "host": "h", "pid": pid}
    lines = [header | {"ancestors": list(ancestors), "rank": rank, "sampled": True}]
    events, latest = [], {}
    for number, (text, begin_s, end_s, thread) in enumerate([("", 0, end, 1), *phases]):
        parent, _, leaf = text.rpartition("/")
        latest[text] = number
        common = {"process": name, "thread": thread, "used": [0, 0, 0]}
        opening = {"begin": number, "name": leaf, "parent": latest[parent] if parent else None}
        events.append(((begin_s, 1, number), common | opening | {"time": start + begin_s}))
        events.append(((end_s, 0, -number), common | {"end": number, "time": start + end_s}))
    lines += [event for _, event in sorted(events, key=lambda pair: pair[0])]

    def used(field, until):
        spent = ((text, min(until, end_s) - begin_s) for text, begin_s, end_s, _ in phases if begin_s < until)
        return sum((rates or {}).get(text, {}).get(field, 0) * seconds for text, seconds in spent)

    for tick in range(round(end / interval) + 1):
        now = tick * interval
        totals = ("cpu_s", "system_s", "read_bytes", "written_bytes", "network_bytes")
        gauges = ("gpus_busy", "blocked_threads", "queued_per_cpu", "memory_bytes")
        sample = {field: used(field, now) for field in totals}
        sample |= {field: max(0, used(field, now) - used(field, now - interval)) / interval for field in gauges}
        lines.append({"sample": name, "time": start + now, "ended": [], **sample})
    with path.open("a") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return path
