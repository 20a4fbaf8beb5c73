"""The README's examples run and print what it shows, and its figures are the committed leaderboard's."""

import re
import shlex
from pathlib import Path

import pytest

from gpucast.report.leaderboard import headline_markdown

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "gpucast/pretrained/README.md", *sorted((ROOT / "docs").glob("*.md"))]
NUMBER = re.compile(r"\d[\d,]*\.?\d*")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def numbers(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


@pytest.mark.parametrize("block", blocks(README, "console"), ids=lambda block: block.split()[2])
def test_a_command_prints_what_the_readme_shows(cli, block):
    command, _, shown = block.partition("\n")
    code, out, _ = cli(*shlex.split(command.removeprefix("$ gpucast ")))
    assert code == 0
    assert NUMBER.sub("", out).split() == NUMBER.sub("", shown).split()
    assert numbers(out) == pytest.approx(numbers(shown), rel=0.02)


def test_the_demo_is_the_readmes_first_command():
    command = blocks(README, "console")[0].partition("\n")[0]
    assert command.replace("$ ", "$(BIN)/") in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", ["README.md", "docs/predict.md", "docs/sweep.md"])
def test_python_examples_run(page):
    names = {}
    for block in blocks((ROOT / page).read_text(), "python"):
        exec(block, names)
    assert names["p"].latency_ms > 0 if "p" in names else len(names["table"]) == 6


def test_the_headline_figures_are_the_leaderboards():
    assert headline_markdown(ROOT / "results") in README


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
