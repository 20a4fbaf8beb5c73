"""Released names, flags and JSON keys. tests/compat/interface.json may gain entries, and never loses one."""

import dataclasses
import inspect
import json
import re
import tomllib
from pathlib import Path

import pytest
import typer.main

import gpucast
from gpucast.cli.main import build_app

COMPAT = Path(__file__).parent / "compat"
RELEASED = json.loads((COMPAT / "interface.json").read_text())


def keywords(name):
    value = getattr(gpucast, name)
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return [] if name == "GpucastError" else list(inspect.signature(value).parameters)


def flags():
    commands = typer.main.get_command(build_app()).commands
    return {
        name: [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        for name, command in commands.items()
    }


def test_python_names_and_keywords():
    assert sorted(gpucast.__all__) == sorted(RELEASED["python"])
    for name, released in RELEASED["python"].items():
        assert set(released.split()) <= set(keywords(name)), name


def test_commands_and_flags():
    current = flags()
    for name, released in RELEASED["flags"].items():
        assert set(released.split()) <= set(current[name]), name


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_keys(cli, monkeypatch, command):
    monkeypatch.chdir(COMPAT)
    code, out, error = cli(*command.split(), "--json")
    assert code == 0, error
    answer = json.loads(out)
    assert set(RELEASED["json"][command].split()) <= set(answer[0] if isinstance(answer, list) else answer)


def test_the_version_is_the_changelogs_newest_release(cli):
    newest = re.search(r"^## (\d\S+)", (COMPAT.parents[1] / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert tomllib.loads((COMPAT.parents[1] / "pyproject.toml").read_text())["project"]["version"] == newest
    assert cli("--version")[:2] == (0, f"gpucast {newest}\n")
