import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucast import GpucastError
from gpucast.dataset.families import split_keys
from gpucast.profiling.case import CASE_KEYWORDS
from gpucast.profiling.plan import make_plan
from gpucast.profiling.target import Target

ROOT = Path(__file__).parents[2]
MINE = {"models": "mine:net", "batch": 1}


def test_the_sample_plan_opens_and_a_flag_overrides_every_group():
    sample = ROOT / "tests/compat/crawl-plan-v1.toml"
    plan = make_plan({}, sample)
    assert [(one.recipe.model, one.workload.mode, one.workload.batch) for one in plan.cases] == [
        ("resnet18", "infer", 1),
        ("resnet18", "infer", 32),
        ("torchvision:vgg11", "train", 8),
        ("torchvision:vgg11_bn", "train", 8),
    ]
    assert (plan.target, plan.limits.timeout) == (Target(kind="cuda", index=1), 120)
    assert [one.workload.batch for one in make_plan({"batch": "4"}, sample).cases] == [4, 4, 4]


def test_the_built_in_plan_is_wide_enough():
    cases = make_plan({}, ROOT / "benchmarks/builtin.toml").cases
    assert len(cases) >= 300
    assert len({split_keys(case.recipe)[1] for case in cases}) >= 25
    assert {case.workload.mode for case in cases} == {"infer", "train"}


@given(st.lists(st.integers(1, 64), min_size=1, max_size=5), st.lists(st.integers(1, 16), min_size=1, max_size=3))
def test_every_combination_is_one_case_on_one_node(batches, gpus):
    cases = make_plan(MINE | {"batch": " , ".join(map(str, batches)), "gpus": gpus}).cases
    pairs = [(case.workload.batch, case.workload.gpus) for case in cases]
    assert sorted(pairs) == sorted({(batch, count) for batch in batches for count in gpus})
    assert all(case.workload.nodes == 1 for case in cases)


def test_an_option_without_effect_adds_no_case():
    assert len(make_plan(MINE | {"mode": "infer,train", "optimizer": "sgd,adam", "strategy": "ddp,fsdp"}).cases) == 3
    cases = make_plan({"models": ["resnet18", "transformers:bert"], "seq_len": "16,32"}).cases
    assert [case.recipe.seq_len for case in cases] == [None, 16, 32]


@pytest.mark.parametrize("keyword", CASE_KEYWORDS, ids=lambda keyword: keyword.name)
def test_every_keyword_of_the_schema_is_a_key_whose_wrong_type_is_named(keyword):
    with pytest.raises(GpucastError, match=f"{keyword.name}(?!')"):
        make_plan({"models": "mine:net", keyword.name: {"a": 1}})


def test_a_keyword_that_is_added_to_the_schema_becomes_a_flag_and_an_axis():
    code = """
import dataclasses, gpucast.workload as module
from gpucast.schema import keyword
fields = [("dropout", float, keyword(0.1, "Help.", affects="graph"))]
module.Workload = dataclasses.make_dataclass("Workload", fields, bases=(module.Workload,), frozen=True, kw_only=True)
import gpucast.profiling.plan as plan, gpucast.cli.commands.crawl as crawl, typer
make_plan = plan.make_plan
plan.make_plan = lambda *given: exit(print([case.workload.dropout for case in make_plan(*given).cases]))
typer.run(crawl.command)
"""
    flags = ["mine:net", "--batch", "1", "--dropout", "0.2,0.5"]
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True, check=False)
    assert done.stdout == "[0.2, 0.5]\n", done.stderr


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("batch: 1,024", "batch"),
        ("batch: [1,024]", "batch"),
        ("batch: [4,096]", "batch"),
        ("batch: &a [*a]", "batch"),
        ("config: &a {layers: *a}", "config"),
        ("group: &a [*a]", "group"),
        ("config: {1: 2, a: 3}", "config"),
        ("batch: true", "batch"),
        ("compile: 2", "compile"),
        ("gpu: true", "gpu"),
        ("threads: two", "threads"),
        ("total_seconds: 10 min", "total_seconds"),
        ("version: true", "version"),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused_by_its_key(tmp_path, line, key):
    (tmp_path / "plan.yaml").write_text(f"models: transformers:bert\n{line}\n")
    with pytest.raises(GpucastError) as caught:
        make_plan({}, tmp_path / "plan.yaml")
    assert key in str(caught.value).replace(str(tmp_path), "")


def test_numbers_in_quotes_are_numbers():
    plan = make_plan(MINE | {"batch": ["8"], "max_seconds": "0.5", "threads": "2"})
    assert (plan.cases[0].workload.batch, plan.limits.max_seconds, plan.target.threads) == (8, 0.5, 2)


def test_a_batch_and_a_global_batch_set_the_passes():
    cases = make_plan({"models": "mine:net", "mode": "train", "batch": 4, "global_batch": 64, "gpus": "1,4"}).cases
    assert [case.workload.accumulate for case in cases] == [16, 4]


def test_a_global_batch_is_shared_out():
    cases = make_plan({"models": "mine:net", "global_batch": 64, "gpus": "1,4"}).cases
    assert [case.workload.batch for case in cases] == [64, 16]


def test_a_home_folder_is_not_recorded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.py").touch()
    assert make_plan(MINE | {"models": f"{tmp_path}/mine.py:net"}).cases[0].recipe.model == "~/mine.py:net"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"models": []}, "Name the models"),
        ({"models": "resnet5O"}, "Did you mean resnet50"),
        ({"models": "nothing*"}, "No model matches"),
        ({"models": "absent.py:net"}, "no file absent.py"),
        ({"models": "plan.toml"}, "after --plan"),
        ({"batch": "1,,2"}, "empty value"),
        ({"batch": "1,024"}, "Write 1024"),
        ({"batch": "1.5"}, "whole number"),
        ({"batch": [[1]]}, "whole number"),
        ({"global_batch": 8, "accumulate": 2}, "leave accumulate out"),
        ({"weights": "nf4"}, "cannot run weights nf4"),
        ({"fused_kernels": True}, "cannot run fused_kernels"),
        ({"mode": "train", "optimizer": "adamw-8bit"}, "needs bitsandbytes"),
        ({"gpus": 2, "pipeline_parallel": 2}, "cannot run a pipeline"),
        ({"gpus": 2, "tensor_parallel": 2, "sequence_parallel": True}, "cannot run sequence_parallel"),
        ({"gpus": 2, "mode": "train", "strategy": "zero1", "precision": "mixed-bf16"}, "mixed-bf16 under zero1"),
        ({"output_tokens": 8}, "with Hugging Face models, and mine:net is none"),
        ({"output_tokens": 8, "mode": "train"}, "leave out mode"),
        ({"output_tokens": 8, "precision": "fp32"}, "in bf16 or fp16"),
        ({"batch": None, "global_batch": 8, "gpus": 3}, "does not divide"),
        ({"mode": "eval"}, "Unknown mode"),
        ({"seq_len": 8}, "None of these models takes seq_len"),
        ({"device": "tpu"}, "Unknown device"),
        ({"timeout": float("nan")}, "timeout must be a number"),
        ({"gpus": 2, "strategy": "pipeline"}, "cannot run a pipeline"),
        ({"gpus": 4, "gpus_per_node": 2}, "one node"),
        ({"batch": list(range(1, 1001)), "size": list(range(1, 1001))}, "more than 200,000 cases"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(flags, words):
    with pytest.raises(GpucastError, match=words):
        make_plan(MINE | flags)


@pytest.mark.parametrize(
    ("text", "words"),
    [("version = 2", "Upgrade gpucast"), ("bacth = 1", "Did you mean batch"), ("[group]\nbatch = 1", "list of tables")],
)
def test_a_bad_plan_file_is_named(tmp_path, text, words):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(GpucastError, match=rf"plan\.toml.*{words}"):
        make_plan({}, tmp_path / "plan.toml")
