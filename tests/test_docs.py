"""The docs' Python examples run, their links lead somewhere, and the README's figures are the leaderboard's."""

import re

import pytest
from pages import PAGES, ROOT, blocks, commands_of

from gpucast.leaderboard.results import read_scores
from gpucast.report.leaderboard import headline_markdown

README = (ROOT / "README.md").read_text()


def test_the_demo_runs_the_readmes_commands():
    shown = [line for block in commands_of(ROOT / "README.md") for line, _ in block if line.startswith("gpucast ")]
    assert re.findall(r"\$\(BIN\)/(gpucast .*)", (ROOT / "Makefile").read_text()) == shown != []


@pytest.mark.parametrize("page", ["README.md", "docs/predict.md", "docs/choosing.md"])
def test_python_examples_run(page):
    names = {}
    for block in blocks((ROOT / page).read_text(), "python"):
        exec(block, names)
    assert names["p"].latency_ms > 0 if "p" in names else len(names["table"]) == 6


def test_the_example_of_layouts_runs():
    [block] = blocks((ROOT / "docs/language-models.md").read_text(), "python")
    exec(block, names := {})
    assert names["table"]["latency_ms"].is_monotonic_increasing


def test_the_headline_figures_are_the_leaderboards():
    table = headline_markdown(ROOT / "results")
    assert table in (ROOT / "docs/leaderboard.md").read_text()
    # The README has some of those lines, with the mean over sources alone.
    shown = re.findall(r"(?m)^\|.*%.*", README)
    assert shown and set(shown) <= set(re.sub(r" / [^|]*", " ", table).splitlines())


def test_the_figures_of_single_subsets_are_the_leaderboards():
    scores = read_scores(ROOT / "results")
    rows = re.findall(r"(?m)^\| `(\S+)`(.* \d+\.\d .*)", (ROOT / "docs/leaderboard.md").read_text())
    assert len(rows) > 40
    for name, rest in rows:
        # A row starts with its subset, or else with its split.
        subsets = [name, f"{name}-device-bound"]
        own = scores[scores["subset"].isin(subsets) | (scores["split"] == name)]
        stored = {f"{value:.1f}" for value in own[["mape", "median_ape"]].to_numpy().ravel()}
        assert set(re.findall(r"\d+\.\d\b", rest)) <= stored, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_their_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings].count(anchor) == 1, anchor
