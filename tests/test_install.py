"""The package as a user gets it: built, installed elsewhere, and run beside the user's own files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OWN_MODEL = """
import torch
from dataset import WIDTH

def build():
    return torch.nn.Linear(WIDTH, 10), (torch.zeros(2, WIDTH),)
"""
OFFLINE_MAIN = """
import sys

def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments

sys.addaudithook(refuse)
import gpucast.cli.main
print(gpucast.__file__, file=sys.stderr)
try:
    gpucast.cli.main.main()
finally:
    assert not {"lightning", "wandb"} & set(sys.modules)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done


def wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the working tree, less whatever .gitignore would keep out of a clone."""
    shutil.copytree(ROOT / "gpucast", folder / "gpucast")
    for name in (".gitignore", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--no-verify", "-m", "copy")):
        run("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_predicts_offline_beside_the_users_dataset_py(source, tmp_path):
    site, project = tmp_path / "site", tmp_path / "project"
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation")
    run(*pip, "--target", site, source(tmp_path / "source"))
    project.mkdir()
    (project / "dataset.py").write_text("WIDTH = 7\n")
    (project / "model.py").write_text(OWN_MODEL)
    question = ("predict", "model.py:build", "--gpu", "h100", "--json")
    done = run(sys.executable, "-c", OFFLINE_MAIN, *question, cwd=project, env=os.environ | {"PYTHONPATH": str(site)})
    assert str(site) in done.stderr
    assert json.loads(done.stdout)["flops"] == 2 * 2 * 7 * 10
    assert (site / "gpucast/dataset/builtin.jsonl").is_file()
