"""What a prediction that does not fit proposes in its place."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import gpucast

TRAINING = {"mode": "train", "precision": "mixed-bf16"}


def applied(model, question):
    """The changes, once each is seen to fit."""
    refused = gpucast.predict(model, **question)
    assert not refused.fits
    for keywords in refused.fits_with:
        fitting = gpucast.predict(model, **question | keywords)
        assert fitting.fits
        assert f"({fitting.peak_allocated_bytes / 2**30:,.1f} GiB" in refused.warnings[0]
        assert question.get("mode") != "train" or fitting.samples_per_step >= refused.samples_per_step
    return refused.fits_with


@pytest.mark.parametrize("size", [{"batch": 64}, {"global_batch": 64}, {"batch": 32, "global_batch": 64}])
def test_a_smaller_micro_batch_comes_first_and_keeps_the_step(llama, size):
    [keywords] = applied(llama, TRAINING | {"gpu": "H100"} | size)
    assert set(keywords) == {"batch", "accumulate"}
    assert keywords["batch"] * keywords["accumulate"] == 64


def test_replicas_shard_before_anything_is_recomputed(llama):
    [keywords] = applied(llama, TRAINING | {"gpu": "RTX 4080", "gpus": 8})
    assert list(keywords) == ["strategy"]


def test_where_it_takes_more_gpus_a_way_on_the_same_ones_is_named_too(llama):
    more, changed = applied(llama, TRAINING | {"gpu": "RTX 3070", "global_batch": 1})
    assert (more["gpus"], "lora" in more) == (8, False)
    assert ("gpus" in changed, changed["lora"]) == (False, 16)


def test_inference_takes_a_smaller_batch_or_narrower_weights(llama):
    assert [list(keywords) for keywords in applied(llama, {"gpu": "L4", "batch": 64})] == [["batch"]]
    assert applied(llama, {"gpu": "RTX A2000"})[-1] == {"precision": "bf16"}


def test_nothing_is_proposed_where_nothing_helps():
    with torch.device("meta"):
        huge = gpucast.predict(nn.ReLU(), args=(torch.empty(1, 2**36),), gpu="T4")
    assert (huge.fits, huge.fits_with) == (False, [])


def test_a_repeated_question_imports_no_torch(llama):
    question = TRAINING | {"gpu": "RTX 3070"}
    expected = gpucast.predict(llama, **question).fits_with
    code = f"import sys, gpucast; print(gpucast.predict({llama!r}, **{question}).fits_with, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{expected} False\n"
