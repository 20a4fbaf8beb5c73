"""The times are made up: those of the head's priors, changed by a known amount."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from toy_language_rows import WIDTHS, generation_row

from gpucast.predictor.checkpoint import load_checkpoint, save_checkpoint
from gpucast.serving.head import GenerationHead
from gpucast.training.generation_head import answer_generations, generation_cases, with_generation


@pytest.fixture(scope="module")
def untaught():
    return replace(load_checkpoint(), generation=GenerationHead())


def token_ms(predictor, rows):
    return np.array([each.token_ms for each in answer_generations(predictor, generation_cases(predictor, rows))])


def runs(version="", source="", system=""):
    rows = [generation_row(width, "A100", batch) for width, batch in product(WIDTHS, (1, 4, 16))]
    return [
        replace(row, source=source, system=system, generation=replace(row.generation, engine_version=version))
        for row in rows
    ]


def taught(predictor, *groups):
    """Each group is some runs, and how many times as long they took as the priors say."""
    rows = [
        replace(row, token_ms=factor * ms, first_token_ms=None)
        for own, factor in groups
        for row, ms in zip(own, token_ms(predictor, own), strict=True)
    ]
    return with_generation(predictor, generation_cases(predictor, rows))


def slowdown(fitted, untaught, rows):
    return np.median(token_ms(fitted, rows) / token_ms(untaught, rows))


def test_an_old_engines_runs_do_not_slow_todays_answer(untaught):
    fitted = taught(untaught, (runs("0.6.3"), 3), (runs("0.11.1"), 1))
    assert slowdown(fitted, untaught, runs("0.6.3")) == pytest.approx(3, rel=0.05)
    assert slowdown(fitted, untaught, runs()) == pytest.approx(1, rel=0.05)
    assert slowdown(fitted, untaught, runs("0.10.0")) < 3**0.5  # never measured, and nearer the newer one
    assert fitted.generation.newest_release("vllm") == "0.11"


def test_a_slow_host_keeps_its_own_terms_and_a_user_gets_the_typical_one(untaught):
    hosts = {"one": 1, "two": 1, "three": 1, "four": 1, "slow": 2.5}
    fitted = taught(untaught, *((runs("0.11", "lab", name), factor) for name, factor in hosts.items()))
    assert slowdown(fitted, untaught, runs("0.11", "lab", "slow")) == pytest.approx(2.5, rel=0.05)
    assert slowdown(fitted, untaught, runs()) == pytest.approx(1, rel=0.2)
    known, unknown = (
        answer_generations(fitted, generation_cases(fitted, rows[:1]))[0].outputs["token_range_ms"]
        for rows in (runs("0.11", "lab", "one"), runs())
    )
    assert known[1] / known[0] < unknown[1] / unknown[0]


def test_a_checkpoint_keeps_the_head(untaught, tmp_path):
    save_checkpoint(fitted := taught(untaught, (runs("0.11"), 1.5)), tmp_path)
    assert token_ms(load_checkpoint(tmp_path), runs()).tolist() == token_ms(fitted, runs()).tolist()
    assert slowdown(fitted, untaught, runs()) == pytest.approx(1.5, rel=0.05)
