"""Every command in a block of the docs runs, with its default workers, on a cold cache and small data.

The commands are read from the pages. A block's commands run in order, in a folder like a checkout.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import pytest
import typer.main
from builtin_rows import write_builtin_rows
from pages import NUMBER, PAGES, ROOT, commands_of, numbers
from toy_measurements import WIDTHS, toy_row

from gpucast.cli.main import build_app
from gpucast.dataset.rows import to_row
from gpucast.profiling import roofs
from gpucast.training import pool, suggest

# The manual's figures are for the pinned libraries. Older ones run other kernels, most of all in mixtures of experts.
TOLERANCE = 0.02 if f"torch=={version('torch').partition('+')[0]}" in (ROOT / "constraints.txt").read_text() else 0.25
CANNOT_RUN = {
    r"make demo": "It installs into .venv. Its commands are the README's, which run here.",
    r"make test.*": "It installs into a virtual environment, and runs these tests.",
    r"gpucast ui": "It serves until it is stopped. tests/ui opens it in a browser.",
    r"python benchmarks/new_gpu\.py.*": "It needs CUDA.",
    r"python benchmarks/.*": "It measures for minutes, on an idle machine or on the public data.",
}
TRAINS = r"(python|gpucast) (train|evaluate)"
QUICK_TRAINING = "epochs=1 calibration_epochs=1 width=16 head_width=16 batch_rows=16 wandb=disabled"
# Each pattern's replacement, in this order. None of them sets the workers.
SHRINK = {
    rf"^(?!.*(--data|--markdown)){TRAINS}.*": r"\g<0> --data public",
    r"--data (public|aiconfigurator)": "--data toy.jsonl",
    r"--data builtin": "--data builtin.jsonl",
    rf"^(?!.*(--checkpoint|--markdown)){TRAINS}.*": rf"\g<0> {QUICK_TRAINING}",
    r"^python train\.py --out.*": r"\g<0> members=1",  # beside the network that sets the intervals
    r"^(?!.*members=)(python|gpucast) train.*": r"\g<0> members=1 refit=false",
    r"^gpucast fetch.*": "gpucast fetch paik",
    r"-- python": f"-- {shlex.quote(sys.executable)}",
    # The CPU stands in for CUDA, and this machine for a Ray cluster, which tests/profiling starts for itself.
    r"--device cuda|--ray auto": "",
    r"^gpucast roofs": "gpucast roofs --device cpu --threads 1",
    r"'resnet\*' 'torchvision:\*'": "'test_resne*' 'torchvision:squeezenet1_[1]'",
    r"--gpus 1,2,4$": "--gpus 1,2",
    r"crawl resnet50": "crawl test_resnet",
    r"crawl --plan plan.toml": "crawl test_resnet --plan plan.toml --mode infer,train --precision fp32",
    r"^(gpucast crawl.*?) --batch \S+": r"\1",
    r"^gpucast crawl.*": r"\g<0> --batch 2,4 --size 64 --max-seconds 0.01 --device cpu --gpu cpu.toml",
}
JOB = """
import time, gpucast

with gpucast.record("run.jsonl"):
    for name in ("load", "step") * 2:
        with gpucast.phase(name):
            time.sleep(0.01)
"""
FILES = {
    "job.py": JOB,
    "config.json": json.dumps({"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16}),
    "plan.toml": 'models = "resnet50"\n',
    "cpu.toml": 'vendor = "CPU"\nsm_count = 1\nfp32_tflops = 0.1\nmemory_gb = 8\nmemory_gbps = 20\n',
}


BLOCKS = {f"{page.relative_to(ROOT)}:{n}": block for page in PAGES for n, block in enumerate(commands_of(page), 1)}


def shrunk(command):
    for pattern, replacement in SHRINK.items():
        command = re.sub(pattern, replacement, command)
    return command


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("configs", "docs/examples"):
        shutil.copytree(ROOT / name, name)
    Path("docs/images").mkdir()
    for name, text in FILES.items():
        Path(name).write_text(text)
    rows = [toy_row(number, gpu) for number in range(len(WIDTHS) - 1) for gpu in ("T4", "L4")]
    rows += [toy_row(2, "T4", 2), toy_row(2, "T4", 16)]
    Path("toy.jsonl").write_text("".join(json.dumps(to_row(row)) + "\n" for row in rows))
    write_builtin_rows(Path("builtin.jsonl"))
    monkeypatch.setattr(suggest, "_MODELS", ("test_resnet", "test_vit"))
    for name, value in {"PROBE_SECONDS": 0.001, "CACHES_PER_BUFFER": 0, "LEAST_BUFFER_BYTES": 2**20}.items():
        monkeypatch.setattr(roofs, name, value)


@pytest.fixture
def run(cli, capsys, monkeypatch):
    def run(command):
        program, *arguments = shlex.split(command)
        if program == "gpucast":
            return cli(*arguments)
        assert program == "python", f"Run {program} here, or say in CANNOT_RUN why it cannot be."
        # As the main module, which the workers then import as they would for a user.
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_commands_runs(name, checkout, run, tmp_path, monkeypatch):
    text = "\n".join(command for command, _ in BLOCKS[name])
    if "runs.jsonl" in text and "gpucast crawl" not in text:
        shutil.copy("toy.jsonl", "runs.jsonl")
    if "run.jsonl" in text:
        exec(JOB, {})
    reasons = []
    for number, (command, shown) in enumerate(BLOCKS[name]):
        if script := re.match(r"python (benchmarks/\S+)", command):
            monkeypatch.syspath_prepend(ROOT / "benchmarks")
            runpy.run_path(str(ROOT / script[1]))  # its imports, at least, are still there
        if reason := next((why for pattern, why in CANNOT_RUN.items() if re.fullmatch(pattern, command)), None):
            reasons.append(f"{command}: {reason}")
            continue
        if command.startswith("gpucast fetch") and not os.environ.get("GPUCAST_MIRROR"):
            reasons.append(f"{command}: It needs the network, or GPUCAST_MIRROR.")
            continue
        monkeypatch.setenv("GPUCAST_CACHE", str(tmp_path / f"cache-{number}"))
        monkeypatch.setattr(pool, "ProcessPoolExecutor", pools := Mock(wraps=ProcessPoolExecutor))
        code, out, error = run(shrunk(command))
        assert code == 0, f"{shrunk(command)}\n{error}"
        if re.match(r"python (evaluate\.py(?!.*--(checkpoint|markdown))|train\.py --out)", command):
            assert pools.called, f"{command} is to go through the pool of workers."
        if command.startswith("gpucast crawl"):
            assert {json.loads(line)["status"] for line in Path("runs.jsonl").read_text().splitlines()} == {"ok"}
        # A recording's figures are those of the machine that made it.
        if shown and "run.jsonl" not in command:
            assert NUMBER.sub("", out).split() == NUMBER.sub("", shown).split()
            # The scheduler turns another processor's rounding into a few percent of a percentile.
            tolerance = max(TOLERANCE, 0.08 * ("--percentile" in command))
            assert numbers(out) == pytest.approx(numbers(shown), rel=tolerance, abs=0.011)
    if len(reasons) == len(BLOCKS[name]):
        pytest.skip(" ".join(reasons))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_in_a_sentence_exists_with_its_flags(page):
    commands = typer.main.get_command(build_app()).commands
    for name, rest in re.findall(r"`gpucast ([a-z]+)([^`]*)`", page.read_text()):
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[a-z][a-z-]*", rest)) <= flags, name
